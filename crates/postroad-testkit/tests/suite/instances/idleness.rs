//! What definitions cost while they have nothing to do.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use postroad::{App, Flow, Lookup, Result, Saga, Turn, Workflow};
use postroad_core::{Entropy, Timestamp};
use postroad_stores::memory::{Memory, Network};

use crate::engine::lab::Job;

#[derive(Debug, Default)]
struct Calls(AtomicUsize);

#[async_trait::async_trait]
impl Network for Calls {
    async fn cross(&self) -> Result<(), postroad::Error> {
        self.0.fetch_add(1, Relaxed);
        tokio::task::yield_now().await;
        Ok(())
    }
}

async fn calls_in_ten_idle_minutes(definitions: usize) -> usize {
    let find = |job: &Job, _: &_| Lookup::from(job.n.to_string());
    let app = (0..definitions).fold(App::new("idle"), |app, n| match n % 2 {
        0 => app.saga(Saga::new(format!("s{n}")).start(|_: &mut (), _, _: &mut Turn| Ok(()), find)),
        _ => app.workflow(Workflow::new(format!("w{n}"), async |_: Job, _: Flow| Ok(())).start(find)),
    });
    let calls = Arc::new(Calls::default());
    let store = Memory::new(usize::MAX, Timestamp::default()).through(calls.clone());
    let _node = app.start_on(Arc::new(store), Entropy::seeded(1)).await.unwrap();
    tokio::time::sleep(Duration::from_millis(60_500)).await;
    calls.0.store(0, Relaxed);
    tokio::time::sleep(Duration::from_secs(600)).await;
    calls.0.load(Relaxed)
}

#[tokio::test(start_paused = true)]
async fn a_hundred_idle_definitions_make_no_more_calls_to_the_store_than_one() {
    let (one, hundred) = (calls_in_ten_idle_minutes(1).await, calls_in_ten_idle_minutes(100).await);
    assert!(one > 0 && hundred <= one, "{one} and {hundred}");
}
