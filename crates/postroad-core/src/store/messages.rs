//! Writing: sends, and the commits that end steps.

use std::any::Any;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Changes, Era, EventWork, Lease, Passage};
use crate::groups::{Membership, Score};
use crate::ledger::Line;
use crate::{CorrelationId, Lane, Letter, MessageId, NodeId, Result, Timestamp, limits};

/// A sqlx connection, which a store downcasts to its own kind.
pub type AnyConnection = dyn Any + Send;

#[async_trait]
pub trait Messages: Send + Sync {
    /// Stores all the letters in order, or none: by itself, or as part of the transaction `within`.
    async fn send(&self, letters: &[Letter], within: Option<&mut AnyConnection>) -> Result<Vec<Sent>>;

    /// Removes and records the timers with these ids that have not fired, and forgets that the ids were
    /// seen. Returns how many there were.
    async fn cancel(&self, ids: &[MessageId], within: Option<&mut AnyConnection>) -> Result<usize>;

    /// Opens a transaction for a step.
    async fn begin(&self) -> Result<Box<dyn Transaction>>;

    /// Commits steps that opened no transaction.
    ///
    /// Writes nothing, and fails with `CLAIM_LOST`, unless `node` still holds every message; or with
    /// `MEMBERSHIP_LOST`, unless it still holds every lease.
    async fn commit(&self, node: NodeId, steps: &[Effects]) -> Result<Committed>;

    /// The same commit, as one SQL statement and its parameter for another driver to run.
    fn statement(&self, _node: NodeId, _step: &Effects) -> Result<(String, String)> {
        Err(no_statements())
    }

    /// Hands back messages that `node` holds, at no cost to them. `true` marks one that may have run.
    async fn release(&self, node: NodeId, held: &[(Receipt, bool)]) -> Result<()>;

    /// The replies that exist to these requests.
    async fn replies(&self, requests: &[MessageId]) -> Result<Vec<Reply>>;
}

pub fn no_statements() -> crate::Error {
    crate::faults::WRONG_DATABASE.error("only a PostgreSQL store gives statements for another driver")
}

/// A step's open transaction. Dropping it rolls it back, even in the middle of a statement.
#[async_trait]
pub trait Transaction: EventWork {
    /// As [`Messages::commit`], together with all that was done on the connection.
    async fn commit(self: Box<Self>, node: NodeId, steps: &[Effects]) -> Result<Committed>;

    /// Fails if the connection was lost.
    async fn rollback(self: Box<Self>) -> Result<()>;
}

/// What a commit has added to the queues.
#[derive(Debug, Default)]
pub struct Committed {
    /// One for each letter.
    pub sent: Vec<Sent>,
    /// Messages that were parked on a correlation have gone back to their queues.
    pub unparked: bool,
}

/// What became of one message that was sent or published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sent {
    pub id: MessageId,
    /// It was not stored: its id was seen within the window, its group has its message already, or it is unique and
    /// a twin waits. Then `id` is the twin's.
    pub duplicate: bool,
    /// How many copies were stored: one for a send, and one for each subscription for a publish.
    pub copies: usize,
}

impl Sent {
    #[doc(hidden)]
    pub fn new(id: MessageId, duplicate: bool, copies: usize) -> Self {
        Self { id, duplicate, copies }
    }
}

/// Names a stored message that a node holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub lane: Lane,
    pub seq: i64,
    /// After a failover `seq` may be another message's.
    pub id: MessageId,
    /// Absent for a message that is held by a claim.
    pub keyed: Option<Keyed>,
    pub hint: Hint,
}

/// Where a store found a message, to find it again quickly. It may be missing or out of date, so it tells no two
/// messages apart, and all are equal.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub struct Hint(pub i64);

impl PartialEq for Hint {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keyed {
    pub key: Lane,
    /// Its tenant's lane of the key's slot.
    pub home: Lane,
    /// The lease on the key's slot.
    pub lease: Lease,
    /// The [era](super::Page::era) in which it was found to be its key's next. In another, the steps before it may
    /// have been undone, and the fence refuses it unless it is plainly first.
    pub era: Option<Era>,
}

impl Receipt {
    /// The lane that it was sent to.
    pub fn home(&self) -> Lane {
        self.keyed.map_or(self.lane, |keyed| keyed.home)
    }
}

/// All that one step writes.
#[derive(Clone, Debug, Default)]
pub struct Effects {
    pub outcomes: Vec<(Receipt, Outcome)>,
    pub letters: Vec<Letter>,
    pub cancels: Vec<MessageId>,
    pub replies: Vec<Reply>,
    /// Only in a transaction that [`super::Instances::open`] began.
    pub changes: Option<Box<Changes>>,
    /// The named lease that an agent writes under.
    pub lease: Option<Lease>,
    /// Each with how long it is kept.
    pub history: Vec<(Passage, Duration)>,
    /// The ends of its messages that are members of groups.
    pub scores: Vec<(Membership, Score)>,
    /// How many events its transaction has appended.
    pub appended: usize,
}

impl Effects {
    /// Whether it writes nothing but the ends of its own messages.
    pub fn is_bare(&self) -> bool {
        self.letters.is_empty()
            && self.cancels.is_empty()
            && self.replies.is_empty()
            && self.changes.is_none()
            && self.history.is_empty()
            && self.scores.is_empty()
    }

    /// The leases that must still be held for it to commit.
    pub fn leases(&self) -> impl Iterator<Item = Lease> {
        self.outcomes.iter().filter_map(|(receipt, _)| Some(receipt.keyed?.lease)).chain(self.lease)
    }

    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        let replies = self.replies.iter().map(|reply| reply.body.as_ref().map_or(0, Vec::len));
        self.letters.iter().map(Letter::size).chain(replies).sum()
    }
}

/// What becomes of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// Removed, and recorded with this reason.
    Removed(&'static str),
    /// Leaves its queue and its key's order until one of these correlations has an owner, or `until`.
    /// The step that parks a message has [`Effects::changes`].
    Parked {
        awaits: Vec<CorrelationId>,
        until: Timestamp,
        history: History,
    },
    /// Runs again after `delay`, and is no longer suspect. A keyed message holds its key meanwhile.
    Retry {
        delay: Duration,
        history: History,
    },
    /// Has not begun, and waits for `delay` or until its line is [recalled](super::Permits::recall). A keyed message
    /// holds its key meanwhile.
    PutOff {
        delay: Duration,
        line: Line,
    },
    /// Becomes a dead letter.
    Dead {
        hold_key: bool,
        history: History,
    },
    /// Stays held, and is about to run alone for this many times in a row.
    Alone(u32),
}

/// The failures of a message so far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub attempts: u32,
    /// A JSON array of [`Attempt`]s.
    pub errors: Option<String>,
}

impl History {
    pub fn errors(&self) -> Vec<Attempt> {
        self.errors.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// How often the present attempt has been cut short at no cost.
    pub fn interruptions(&self) -> u32 {
        self.errors()
            .iter()
            .rev()
            .take_while(|error| error.attempt == self.attempts.saturating_add(1))
            .count() as u32
    }

    /// What its last error has in common with others of its kind: the fault, and the first line with each word
    /// that has a digit masked. Also returns the hash of that.
    pub fn cause(&self) -> (i64, String) {
        const CHARACTERS: usize = 160;
        let last = self.errors().pop();
        let line = last.as_ref().and_then(|last| last.error.lines().next()).unwrap_or_default();
        let is_gap = |c: char| !(c.is_alphanumeric() || matches!(c, '-' | '_'));
        let mut cause = format!("{} ", last.as_ref().map_or(0, |last| last.fault));
        for part in line.split_inclusive(is_gap) {
            let word = part.trim_end_matches(is_gap);
            // A status code tells errors apart, where an id or an amount would only scatter them.
            let is_status = matches!(word.as_bytes(), [b'4' | b'5', b'0'..=b'2', b'0'..=b'9'])
                && ["status ", "status: ", "HTTP ", "code "].iter().any(|before| cause.ends_with(before));
            let varies = !is_status && word.contains(|c: char| c.is_ascii_digit());
            cause.extend([if varies { "#" } else { word }, &part[word.len()..]]);
        }
        let cause = String::from_iter(cause.chars().take(CHARACTERS));
        (crate::hash(&[&cause]), cause)
    }

    /// Whether it has been a dead letter.
    pub fn has_died(&self) -> bool {
        self.first_death().is_some()
    }

    pub fn first_death(&self) -> Option<Timestamp> {
        self.errors().iter().find(|error| error.fatal).map(|error| error.at)
    }

    /// This history, with its last error as the one that made a dead letter.
    pub fn died(self) -> Self {
        let mut errors = self.errors();
        errors.last_mut().into_iter().for_each(|last| last.fatal = true);
        Self { errors: serde_json::to_string(&errors).ok(), ..self }
    }

    /// This history with one more error, and no attempt spent.
    pub fn interrupted(&self, at: Timestamp, fault: u32, error: &str) -> Self {
        Self { attempts: self.attempts, ..self.failed(at, fault, error) }
    }

    /// This history with one more attempt spent. `error` has been through [`limits::error_text`].
    pub fn failed(&self, at: Timestamp, fault: u32, error: &str) -> Self {
        let attempts = self.attempts.saturating_add(1).min(i32::MAX as u32);
        let mut errors = self.errors();
        if errors.len() >= limits::ERRORS_KEPT {
            // One that made a dead letter stays, since that it has died is known by it.
            errors.remove(errors[1..].iter().position(|error| !error.fatal).map_or(1, |place| place + 1));
        }
        errors.push(Attempt { attempt: attempts, at, fault, error: error.to_owned(), fatal: false });
        Self { attempts, errors: serde_json::to_string(&errors).ok() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub attempt: u32,
    pub at: Timestamp,
    pub fault: u32,
    pub error: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fatal: bool,
}

/// How long a reply waits for its caller.
pub const REPLY_RETENTION: Duration = Duration::from_secs(3600);

/// A handler's answer as JSON, or why there will be none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub request: MessageId,
    pub body: Result<Vec<u8>, String>,
    /// In seconds, if the sender has said. A store does not give it back.
    pub keep: Option<u32>,
}

impl Reply {
    /// How long it is kept. A request whose id was given can be repeated for as long as that id is seen.
    pub fn retention(&self) -> Duration {
        let usual = if self.request.is_derived() { REPLY_RETENTION * 24 } else { REPLY_RETENTION };
        self.keep.map_or(usual, |seconds| Duration::from_secs(seconds.into()))
    }
}
