//! What operators and tests ask of a store, and do to it.

use std::time::Duration;

use async_trait::async_trait;

use super::Stored;
use crate::{Address, Lane, MessageId, Result, Timestamp};

#[async_trait]
pub trait Inspection: Send + Sync {
    /// Counts for every queue that is known or holds anything, by name. It reads every row.
    async fn depths(&self) -> Result<Vec<Depth>>;

    /// The addresses that messages are waiting for at the front of a lane or under a parked key.
    async fn awaited(&self) -> Result<Vec<Address>>;

    /// What is to come in these slots and open lanes, seen at one instant.
    async fn outlook(&self, lanes: &[Lane]) -> Result<Outlook>;

    /// Up to `limit` entries of a shelf with a position above `after`, in order. Large payloads are left out
    /// unless `limit` is 1.
    async fn list(&self, shelf: Shelf, filter: &Filter, after: i64, limit: usize) -> Result<Vec<Entry>>;

    async fn count(&self, shelf: Shelf, filter: &Filter) -> Result<Tally>;

    /// Removes and records up to `limit` entries, leaving claimed messages. A dead letter lets go of its key.
    /// Whoever waits for a message that was not yet dead is told.
    ///
    /// An instance would wait for ever for its timers and for the answers to its calls, so those are left too,
    /// unless the filter names their type.
    async fn purge(&self, shelf: Shelf, filter: &Filter, limit: usize) -> Result<usize>;

    /// Puts up to `limit` dead letters back with fresh attempts and no expiry, oldest first: at the front
    /// of a key that they hold, and otherwise at the back of the queue.
    async fn replay(&self, filter: &Filter, limit: usize) -> Result<usize>;

    /// The latest records of messages that were cancelled, expired or purged, newest first.
    async fn removals(&self, filter: &Filter, limit: usize) -> Result<Vec<Removal>>;

    async fn set_paused(&self, queue: &str, paused: bool) -> Result<()>;

    async fn subscriptions(&self) -> Result<Vec<Subscription>>;

    /// Stops all further copies, or those of one type, for good. Returns whether there is such a subscription.
    async fn retire(&self, subscription: &str, name: Option<&str>) -> Result<bool>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Depth {
    pub queue: String,
    pub paused: bool,
    /// Due and not claimed. A keyed message is ready until it commits, even while its key is blocked.
    pub ready: u64,
    pub claimed: u64,
    /// Timers, and messages that wait for a retry.
    pub scheduled: u64,
    pub dead: u64,
    /// Keys that wait for an operator or for a handler.
    pub blocked_keys: u64,
    pub oldest_ready: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outlook {
    /// Something is running, or could run now.
    pub busy: bool,
    /// Something waits for a retry.
    pub retrying: bool,
    /// How long until the store's next timer, or the next hold in these slots, is due.
    pub next: Option<Duration>,
}

/// Where a message can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shelf {
    Queued,
    Timers,
    Dead,
}

#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub queue: Option<String>,
    pub name: Option<String>,
    pub id: Option<MessageId>,
    /// Sent, dead-lettered or removed at this time or later.
    pub since: Option<Timestamp>,
    /// At this position or before: it keeps a bulk command from chasing what arrives meanwhile.
    pub through: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub count: u64,
    pub last_position: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub position: i64,
    /// For a dead letter, `due` is when it died, and `held` says that it holds its key.
    pub message: Stored,
    pub claimed: bool,
}

/// How long a removal stays on record.
pub const REMOVAL_RETENTION: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Removal {
    pub at: Timestamp,
    /// `cancelled`, `expired`, `purged`, `withdrawn`, `resent`, `late` or `not-found`.
    pub reason: String,
    pub id: MessageId,
    pub queue: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subscription {
    /// `app/name`.
    pub name: String,
    pub queue: String,
    /// The types that it takes, the latest declaration last; once it is retired, all that it ever took.
    pub types: Vec<String>,
    pub retired: bool,
}
