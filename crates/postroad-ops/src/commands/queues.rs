//! `postroad queues`.

use postroad_core::store::{Shelf, Store, Wake};
use serde_json::json;

use super::bulk::{Change, Consent};
use super::console::{Console, Result, Stop, say};
use super::selection::{Narrowing, Selection, check_queue};
use super::text::counted;

#[derive(Debug, clap::Subcommand)]
pub(super) enum Queues {
    /// Stop nodes from starting a queue's messages; it still takes sends
    Pause { name: String },
    /// Let a paused queue go on
    Resume { name: String },
    /// Refuse sends to a queue while it has this many messages of their tenant
    Limit {
        name: String,
        #[arg(required_unless_present = "off", value_parser = clap::value_parser!(u64).range(1..=i64::MAX as u64))]
        messages: Option<u64>,
        /// Take the limit away
        #[arg(long, conflicts_with = "messages")]
        off: bool,
    },
    /// Remove a queue's waiting and scheduled messages for good; claimed ones and dead letters stay
    Purge {
        name: String,
        #[command(flatten)]
        narrowing: Narrowing,
        #[command(flatten)]
        consent: Consent,
    },
}

impl Queues {
    pub(super) async fn run(self, console: &Console, store: &dyn Store) -> Result {
        let (Self::Pause { name }
        | Self::Resume { name }
        | Self::Limit { name, .. }
        | Self::Purge { name, .. }) = &self;
        if console.guest.is_some() && !matches!(self, Self::Purge { .. }) {
            return Err(Stop::Usage("that holds for a queue in all stores at once: leave out --in".into()));
        }
        check_queue(store, Some(name)).await?;
        match self {
            Self::Pause { name } => set_paused(console, store, &name, true).await,
            Self::Resume { name } => set_paused(console, store, &name, false).await,
            Self::Limit { name, messages, .. } => {
                store.set_depth_limit(&name, messages).await?;
                let sentence = match messages {
                    Some(most) => format!("limited queue {name:?} to {}", counted(most, "message")),
                    None => format!("took the limit off queue {name:?}"),
                };
                console.done(sentence, json!({ "queue": name, "limit": messages }))
            }
            Self::Purge { name, narrowing, consent } => {
                let filter = Selection { queue: Some(name.clone()), narrowing }.filter(store).await?;
                // Timers first, since one that fires meanwhile lands past the bound on the queue.
                let targets = vec![(Shelf::Timers, filter.clone()), (Shelf::Queued, filter)];
                Change::Purge.apply(console, store, "message", targets, &consent).await?;
                let depth = store.depths().await?.into_iter().find(|depth| depth.queue == name);
                let depth = depth.unwrap_or_default();
                if depth.claimed > 0 {
                    say(format!(
                        "purging leaves the {} that nodes hold",
                        counted(depth.claimed, "claimed message")
                    ));
                }
                if depth.dead > 0 {
                    say(format!("purging leaves {}: see `postroad dlq`", counted(depth.dead, "dead letter")));
                }
                Ok(())
            }
        }
    }
}

async fn set_paused(console: &Console, store: &dyn Store, queue: &str, paused: bool) -> Result {
    store.set_paused(queue, paused).await?;
    store.announce(Wake::MESSAGES | Wake::HOLDS);
    let past = if paused { "paused" } else { "resumed" };
    console.done(format!("{past} queue {queue:?}"), json!({ "queue": queue, "paused": paused }))
}
