//! `postroad subscriptions`.

use postroad_core::faults;
use postroad_core::store::{Store, Wake};
use postroad_engine::deploys::presence;
use serde_json::json;

use super::console::{Console, Result, Table, say};
use super::text::counted;

#[derive(Debug, clap::Subcommand)]
pub(super) enum Subscriptions {
    /// List subscriptions, and whether a node handles each
    List,
    /// Stop all further copies to a subscription, for good
    Retire {
        /// As listed: APP/NAME
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

impl Subscriptions {
    pub(super) async fn run(self, console: &Console, store: &dyn Store) -> Result {
        match self {
            Self::List => list(console, store).await,
            Self::Retire { name, yes } => retire(console, store, &name, yes).await,
        }
    }
}

async fn list(console: &Console, store: &dyn Store) -> Result {
    let (subscriptions, members) = (store.subscriptions().await?, store.members().await?);
    let mut table = Table::new(console.json, &["SUBSCRIPTION", "QUEUE", "TYPES", "STATE"]);
    for s in subscriptions {
        let (running, handled) = presence(&s, &members);
        let state = match (s.retired, running, handled) {
            (true, ..) => "retired",
            (_, _, true) => "handled",
            (_, true, _) => "orphaned",
            _ => "no-node",
        };
        let data = json!({
            "name": s.name, "queue": s.queue, "types": s.types, "state": state, "retired": s.retired,
            "handled": handled,
        });
        table.row(&data, &[&s.name, &s.queue, &s.types.join(", "), &state])?;
    }
    table.finish("subscriptions")
}

async fn retire(console: &Console, store: &dyn Store, name: &str, yes: bool) -> Result {
    let Some(subscription) = store.subscriptions().await?.into_iter().find(|s| s.name == name) else {
        let message = format!("there is no subscription {name:?}: `postroad subscriptions list` lists them");
        return Err(faults::NOT_FOUND.error(message).into());
    };
    console.confirm(format!("retire subscription {name:?} for good"), yes).await?;
    store.retire(name).await?;
    store.announce(Wake::NODES);
    let queue = subscription.queue;
    let depth = store.depths().await?.into_iter().find(|depth| depth.queue == queue).unwrap_or_default();
    let waiting = depth.ready + depth.claimed + depth.scheduled;
    let data =
        json!({ "name": name, "retired": true, "queue": queue, "waiting": waiting, "dead": depth.dead });
    console.done(format!("retired subscription {name:?}"), data)?;
    if waiting + depth.dead > 0 {
        say(format!(
            "queue {queue:?} still has {} and {}: `postroad queues purge` and `postroad dlq purge` remove them",
            counted(waiting, "message"),
            counted(depth.dead, "dead letter")
        ));
    }
    Ok(())
}
