use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use duroxide::runtime::registry::ActivityRegistry;
use duroxide::runtime::{Runtime, RuntimeOptions};
use duroxide::{ActivityContext, Client, OrchestrationContext, OrchestrationRegistry};
use duroxide_pg::PostgresProvider;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{Peer, Result, Setup, pad, ran};

const CALLS: usize = 3;

pub struct Duroxide {
    store: Arc<PostgresProvider>,
    setup: Setup,
}

pub async fn open(setup: Setup) -> Result<Duroxide> {
    Ok(Duroxide { store: Arc::new(PostgresProvider::new(&setup.url).await?), setup })
}

fn body(n: usize) -> String {
    serde_json::json!([n, pad()]).to_string()
}

fn number(body: &str) -> std::result::Result<usize, String> {
    serde_json::from_str::<(usize, String)>(body).map(|(n, _)| n).map_err(|error| error.to_string())
}

#[async_trait(?Send)]
impl Peer for Duroxide {
    async fn fill(&self, numbers: Range<usize>, _: Option<SystemTime>) -> Result {
        stream::iter(numbers).map(Ok).try_for_each_concurrent(8, |n| self.send(n)).await
    }

    async fn send(&self, n: usize) -> Result {
        Ok(Client::new(self.store.clone()).start_orchestration(n.to_string(), "work", body(n)).await?)
    }

    async fn work(&self) -> Result {
        let task = |_: ActivityContext, input: String| async move {
            ran(number(&input)?).await;
            Ok(String::new())
        };
        let flow = |context: OrchestrationContext, input: String| async move {
            for call in 0..CALLS {
                context.schedule_activity("task", body(number(&input)? * CALLS + call)).await?;
            }
            Ok(String::new())
        };
        let mut options = RuntimeOptions::default();
        // It would write several lines for each call.
        options.observability.log_level = "error".into();
        if let Some(workers) = self.setup.settings.workers {
            (options.orchestration_concurrency, options.worker_concurrency) = (workers, workers);
        }
        if let Some(poll) = self.setup.poll() {
            options.dispatcher_min_poll_interval = poll;
        }
        let tasks = ActivityRegistry::builder().register("task", task).build();
        let flows = OrchestrationRegistry::builder().register("work", flow).build();
        std::mem::forget(Runtime::start_with_options(self.store.clone(), tasks, flows, options).await);
        Ok(())
    }
}
