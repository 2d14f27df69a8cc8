//! Single messages: what their steps note of them, and what others order for them.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;

use super::{Payload, Receipt};
use crate::groups::{Halt, Membership};
use crate::ledger::{Line, Terms};
use crate::{Due, MessageId, NodeId, Result};

#[async_trait]
pub trait Tracking: Send + Sync {
    /// Removes up to about `limit` of these messages that no node can have, and marks as many of the others as
    /// [withdrawn](super::Stored::is_withdrawn). Dead letters stay, and so does a queued [parcel](super::PARCEL), which may
    /// have been delivered.
    async fn withdraw(&self, pick: Pick<'_>, limit: usize) -> Result<Withdrawn>;

    /// The groups that are halted, and those of these messages that are withdrawn.
    async fn orders(&self, held: &[MessageId]) -> Result<Orders>;

    /// Gives a message another time, where no node can have it: as a timer, as a keyed retry, or unclaimed and with no
    /// key. Returns how many of its copies that was.
    async fn reschedule(&self, id: MessageId, due: Due) -> Result<usize>;

    /// Writes the notes that are given on a message that `node` holds, and shows it as running.
    async fn write_notes(&self, node: NodeId, held: &[Receipt], notes: &Notes) -> Result<()>;

    /// The notes on a message, wherever it is. With a receipt, only on that copy.
    async fn notes(&self, id: MessageId, held: Option<Receipt>) -> Result<Notes>;

    /// Ends the wait of unique messages, each given with what its twins have in common, so that no later send is
    /// merged into them. It waits for the sends that have been. Returns their payloads, with the latest bodies.
    async fn end_waits(&self, unique: &[(Receipt, MessageId)]) -> Result<Vec<Payload>>;
}

#[derive(Clone, Copy, Debug)]
pub enum Pick<'a> {
    Message(MessageId),
    Members(&'a Membership),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Withdrawn {
    pub removed: usize,
    pub marked: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Orders {
    /// The groups that are halted and have not ended, by name.
    pub halted: BTreeMap<String, Halt>,
    /// The terms in force.
    pub limits: BTreeMap<String, Terms>,
    /// Each with its `seq`.
    pub withdrawn: BTreeSet<(i64, MessageId)>,
}

/// JSON that stays with a message through its retries.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Notes {
    pub progress: Option<String>,
    pub checkpoint: Option<String>,
    /// What it has been put off for. It is never written with them.
    pub line: Option<Line>,
}
