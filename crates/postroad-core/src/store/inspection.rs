//! What operators and tests ask of a store, and do to it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Payload, Stored};
use crate::{Address, Lane, MessageId, Result, Timestamp};

#[async_trait]
pub trait Inspection: Send + Sync {
    /// Counts for every queue that is known or holds anything, by name. It reads every row.
    async fn depths(&self) -> Result<Vec<Depth>>;

    /// The addresses that messages are waiting for at the front of a lane or under a parked key.
    async fn awaited(&self) -> Result<Vec<Address>>;

    /// The addresses in these queues that are awaited, and some of those of their retries and due timers.
    async fn pending(&self, queues: &[&str]) -> Result<Vec<Address>>;

    /// What is to come in these slots and open lanes, seen at one instant.
    async fn outlook(&self, lanes: &[Lane]) -> Result<Outlook>;

    /// Up to `limit` entries of a shelf with a position above `after`, in order. Large payloads are left out
    /// unless `limit` is 1.
    async fn list(&self, shelf: Shelf, filter: &Filter, after: i64, limit: usize) -> Result<Vec<Entry>>;

    /// An entry of a list, with its payload. `None` if it has left the shelf since.
    async fn whole(&self, shelf: Shelf, entry: Entry) -> Result<Option<Entry>> {
        if entry.message.payload.is_some() {
            return Ok(Some(entry));
        }
        let it = Filter { id: Some(entry.message.id), through: Some(entry.position), ..Filter::default() };
        Ok(self.list(shelf, &it, entry.position - 1, 1).await?.pop())
    }

    /// Wherever messages with these ids are, seen at one instant and with their payloads. It reads every queued
    /// message, unless all the ids are derived.
    async fn locate(&self, ids: &[MessageId]) -> Result<Vec<(Shelf, Entry)>>;

    /// The `limit` largest groups of dead letters that have one queue, type and cause.
    async fn causes(&self, filter: &Filter, limit: usize) -> Result<Vec<Cause>>;

    /// Replaces the envelope and the body of the dead letter at `position`, if they are still those of `old`.
    async fn rewrite(&self, position: i64, old: &Payload, new: &Payload) -> Result<bool>;

    async fn count(&self, shelf: Shelf, filter: &Filter) -> Result<Tally>;

    /// Removes and records up to `limit` entries, leaving claimed messages. A dead letter lets go of its key.
    /// Whoever waits for a message that was not yet dead is told.
    ///
    /// An instance would wait for ever for its timers and for the answers to its calls, so those are left too,
    /// as are the seals of groups, unless the filter names their type.
    async fn purge(&self, shelf: Shelf, filter: &Filter, limit: usize) -> Result<usize>;

    /// Puts up to `limit` dead letters back with fresh attempts and no expiry, oldest first: at the front
    /// of a key that they hold, and otherwise at the back of the queue.
    async fn replay(&self, filter: &Filter, limit: usize) -> Result<usize> {
        self.replay_paced(filter, limit, Pace::default()).await
    }

    /// As `replay`, with each due at its turn. One whose turn is to come waits as a retry does.
    async fn replay_paced(&self, filter: &Filter, limit: usize, pace: Pace) -> Result<usize>;

    /// The latest records of messages that were cancelled, expired or purged, newest first.
    async fn removals(&self, filter: &Filter, limit: usize) -> Result<Vec<Removal>>;

    async fn set_paused(&self, queue: &str, paused: bool) -> Result<()>;

    async fn control(&self, queue: &str, control: Control) -> Result<()>;

    async fn subscriptions(&self) -> Result<Vec<Subscription>>;

    /// Stops all further copies, or those of one type, for good. Returns whether there is such a subscription.
    async fn retire(&self, subscription: &str, name: Option<&str>) -> Result<bool>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Depth {
    pub queue: String,
    pub paused: bool,
    pub paused_types: BTreeSet<String>,
    /// How long its history is kept, if that is on.
    pub history: Option<Duration>,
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

/// What an operator has set for a queue, and its nodes hear of with every read. It is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Controls {
    pub paused_types: BTreeSet<String>,
    history_ms: Option<u64>,
    /// Those of a newer build.
    #[serde(flatten)]
    others: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Control {
    Pause(String),
    Resume(String),
    /// With how long it is kept.
    History(Option<Duration>),
}

impl Controls {
    pub fn history(&self) -> Option<Duration> {
        self.history_ms.map(Duration::from_millis)
    }

    pub fn apply(&mut self, control: Control) {
        match control {
            Control::Pause(name) => _ = self.paused_types.insert(name),
            Control::Resume(name) => _ = self.paused_types.remove(&name),
            Control::History(keep) => {
                self.history_ms = keep.map(|keep| keep.as_millis().try_into().unwrap_or(u64::MAX))
            }
        }
    }

    /// `None` if nothing is set.
    pub fn encode(&self) -> Option<String> {
        serde_json::to_string(self).ok().filter(|_| *self != Self::default())
    }

    pub fn decode(stored: Option<&str>) -> Self {
        stored.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }
}

/// When each of a run of messages is due. By default, all are at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    pub first: Timestamp,
    pub gap: Duration,
}

impl Pace {
    pub fn turn(self, index: usize) -> Timestamp {
        self.first.plus(self.gap.saturating_mul(index.try_into().unwrap_or(u32::MAX)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause {
    pub queue: String,
    pub name: String,
    /// The two parts of [`History::cause`](super::History::cause).
    pub id: i64,
    pub text: String,
    pub count: u64,
    /// When the first and the last of them died.
    pub first: Timestamp,
    pub last: Timestamp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outlook {
    /// Something is running, or could run now.
    pub busy: bool,
    /// Something waits for a retry or a limit.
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
    /// Not for removals, like the next three.
    pub tenant: Option<String>,
    /// In its key, envelope, errors or body, in either case of ASCII letters.
    pub text: Option<String>,
    /// Its envelope names this id, as that of a conversation, a cause or an instance.
    pub mentions: Option<String>,
    /// Only for dead letters: a [`Cause::id`].
    pub cause: Option<i64>,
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
