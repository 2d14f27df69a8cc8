//! The options that pick messages.

use std::time::Duration;

use postroad_core::store::{Filter, Store};
use postroad_core::{Timestamp, faults};

use super::console::Result;
use super::text::parse_duration;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(super) struct Selection {
    /// Only those of this queue
    #[arg(long, value_name = "NAME")]
    pub(super) queue: Option<String>,
    #[command(flatten)]
    pub(super) narrowing: Narrowing,
}

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(super) struct Narrowing {
    /// Only those of this type
    #[arg(long = "type", value_name = "TYPE")]
    type_name: Option<String>,
    /// Only those from this time on: a duration ago, such as 2h, or a time, such as 2025-01-31T14:30:00Z
    #[arg(long, value_name = "WHEN", value_parser = since)]
    since: Option<Since>,
}

#[derive(Clone, Copy, Debug)]
enum Since {
    Ago(Duration),
    At(Timestamp),
}

fn since(text: &str) -> Result<Since, String> {
    match text.parse::<jiff::Timestamp>() {
        Ok(time) => Ok(Since::At(time.as_microsecond().into())),
        Err(_) => parse_duration(text)
            .map(Since::Ago)
            .map_err(|expected| format!("{expected}, or a time such as 2025-01-31T14:30:00Z")),
    }
}

impl Selection {
    pub(super) async fn filter(self, store: &dyn Store) -> Result<Filter> {
        let since = match self.narrowing.since {
            Some(Since::Ago(ago)) => Some(store.now().await?.minus(ago)),
            Some(Since::At(time)) => Some(time),
            None => None,
        };
        Ok(Filter { queue: self.queue, name: self.narrowing.type_name, since, ..Filter::default() })
    }
}

/// Keeps a mistyped queue from passing for an empty one. It reads every row, so call it sparingly.
pub(super) async fn check_queue(store: &dyn Store, queue: Option<&str>) -> Result {
    let Some(queue) = queue else { return Ok(()) };
    // A queue that no node has declared leaves no other trace once it is purged.
    let removed = Filter { queue: Some(queue.into()), ..Filter::default() };
    if store.depths().await?.iter().any(|depth| depth.queue == queue)
        || !store.removals(&removed, 1).await?.is_empty()
    {
        return Ok(());
    }
    Err(faults::NOT_FOUND.error(format!("there is no queue {queue:?}: `postroad status` lists them")).into())
}
