//! Events, and the rule by which every store decides what an append writes.

use std::collections::{BTreeMap, BTreeSet};

use crate::store::Era;
use crate::{Error, MessageId, Result, Timestamp, faults};

/// A stream. Its name is scoped by its tenant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    pub tenant: Option<String>,
    pub name: String,
}

impl Stream {
    /// It is a stored format.
    pub fn id(&self) -> MessageId {
        MessageId::derive(&["stream", self.tenant.as_deref().unwrap_or(""), &self.name])
    }
}

/// An event as its appender wrote it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fact {
    /// If it is [derived](MessageId::is_derived), its appender chose it, and a store remembers it for good.
    pub id: MessageId,
    pub name: String,
    /// An encoded [`Meta`](crate::Meta).
    pub meta: Option<String>,
    pub body: Vec<u8>,
}

impl Fact {
    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        128 + self.body.len() + self.meta.as_ref().map_or(0, String::len)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredEvent {
    /// Its place in the store's log, from 1 and without gaps. It has none until it is placed.
    pub position: Option<u64>,
    pub stream: Stream,
    /// Its place in its stream, from 1 and without gaps.
    pub version: u64,
    /// Never before that of an earlier event of its stream.
    pub at: Timestamp,
    /// JSON: the projections that applied it inline, each with its generation.
    pub marks: Option<String>,
    pub fact: Fact,
}

/// Events on their way into one stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Appending {
    pub stream: Stream,
    pub expected: Option<u64>,
    /// The one in which its appender read events. In another it is a `CONFLICT`.
    pub era: Option<Era>,
    pub facts: Vec<Fact>,
    pub marks: Option<String>,
}

/// What an append did to one stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Written {
    /// The stream's version afterwards.
    pub version: u64,
    /// The time of its events.
    pub at: Timestamp,
    /// Which of its facts were stored. The others are duplicates.
    pub stored: Vec<usize>,
}

impl Appending {
    /// The ids that its appender chose.
    pub fn given_ids(&self) -> impl Iterator<Item = MessageId> {
        self.facts.iter().map(|fact| fact.id).filter(|id| id.is_derived())
    }

    /// Each fact that was stored, with its version.
    pub fn stored<'a>(&'a self, written: &'a Written) -> impl Iterator<Item = (u64, &'a Fact)> {
        let first = written.version + 1 - written.stored.len() as u64;
        (first..).zip(written.stored.iter().map(|index| &self.facts[*index]))
    }

    /// The same, as they will be read.
    pub fn events<'a>(&'a self, written: &'a Written) -> impl Iterator<Item = StoredEvent> + 'a {
        self.stored(written).map(|(version, fact)| StoredEvent {
            position: None,
            stream: self.stream.clone(),
            version,
            at: written.at,
            marks: self.marks.clone(),
            fact: fact.clone(),
        })
    }

    fn conflict(&self, expected: u64, version: u64) -> Error {
        let name = &self.stream.name;
        faults::VERSION_CONFLICT
            .error(format!("the stream {name:?} is at version {version}, and {expected} was expected"))
    }
}

/// In another era, the same positions and versions may be those of other events.
pub fn check_era(read: Option<Era>, present: Option<Era>) -> Result<()> {
    let why = "the database has restarted or failed over since the events were read";
    if read.is_none() || read == present { Ok(()) } else { Err(faults::CONFLICT.error(why)) }
}

/// The last event of a stream, or zeros.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub version: u64,
    pub at: Timestamp,
}

/// Decides what each append writes, and moves `heads` on. Events whose ids were `seen` are left out, and an append
/// of nothing but those is a repetition, which no version refuses.
pub fn plan(
    appends: &[Appending],
    heads: &mut BTreeMap<MessageId, Head>,
    mut seen: BTreeSet<MessageId>,
    now: Timestamp,
) -> Result<Vec<Written>> {
    let write = |append: &Appending| {
        let head = heads.entry(append.stream.id()).or_default();
        let is_new = |id: MessageId| !id.is_derived() || seen.insert(id);
        let news = append.facts.iter().map(|fact| fact.id).map(is_new).enumerate();
        let stored = Vec::from_iter(news.filter(|(_, is_new)| *is_new).map(|(index, _)| index));
        let repeats = stored.is_empty() && !append.facts.is_empty();
        if let Some(expected) = append.expected.filter(|expected| *expected != head.version && !repeats) {
            return Err(append.conflict(expected, head.version));
        }
        if !stored.is_empty() {
            *head = Head { version: head.version + stored.len() as u64, at: head.at.max(now) };
        }
        Ok(Written { version: head.version, at: if head.version == 0 { now } else { head.at }, stored })
    };
    appends.iter().map(write).collect()
}
