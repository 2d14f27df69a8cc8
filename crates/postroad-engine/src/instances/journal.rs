//! What has happened to an instance, in order. A workflow is replayed from it; for a saga it is only history.
//!
//! The end of a journal is in its instance's row, and moves to a page when it grows. So a short instance is one
//! row, and a step of a long one writes no more than that of a short one. These are stored formats.

use postroad_core::store::{InstanceKind, Record, Store};
use postroad_core::{Error, Lookup, MessageId, Timestamp, faults};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::content::Content;

/// Small enough that PostgreSQL keeps a usual row whole and uncompressed.
const TAIL_BYTES: usize = 1_200;
/// How many pages of history a saga keeps.
const HISTORY_PAGES: u32 = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Entry {
    /// Something came to a workflow. The acts that follow are what its code then did.
    Event(Timestamp, Event),
    Act(Act),
    /// For people only, with the message that it is about.
    Note(Timestamp, String, Option<MessageId>),
}

/// A call or a sleep is known by its number: they count together, from 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Event {
    Started(Content),
    Received(Content),
    Replied { number: u32, reply: Box<RawValue> },
    Failed { number: u32, why: String, ran: bool },
    Woke { number: u32 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Act {
    Call(Content),
    Undo(Content),
    Send(Content),
    Publish(Content),
    /// Until this time.
    Sleep(Timestamp),
    /// Takes the first message of this type that has been received.
    Take(String),
    Record(Box<RawValue>),
    Changed(String),
    Correlate(Lookup),
    Uncorrelate(Lookup),
    NoReturn,
}

impl Event {
    /// What the code reads of it.
    pub fn json(&self) -> Option<&RawValue> {
        match self {
            Self::Started(content) | Self::Received(content) => content.json(),
            Self::Replied { reply, .. } => Some(reply),
            Self::Failed { .. } | Self::Woke { .. } => None,
        }
    }
}

impl Entry {
    /// What the code reads of it in a replay.
    pub fn json(&self) -> Option<&RawValue> {
        match self {
            Self::Event(_, event) => event.json(),
            Self::Act(Act::Record(json)) => Some(json),
            Self::Act(_) | Self::Note(..) => None,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Journal {
    /// How many pages have been written, and how many entries and bytes there have been in all.
    pages: u32,
    pub entries: usize,
    pub bytes: usize,
    /// How many messages have come that no `Take` has taken.
    pub unread: usize,
    tail: Vec<Box<RawValue>>,
}

fn page_number(kind: InstanceKind, page: u32) -> u32 {
    if kind == InstanceKind::Workflow { page } else { page % HISTORY_PAGES }
}

impl Journal {
    pub fn push(&mut self, entry: &Entry) {
        match entry {
            Entry::Event(_, Event::Received(_)) => self.unread += 1,
            Entry::Act(Act::Take(_)) => self.unread = self.unread.saturating_sub(1),
            _ => {}
        }
        if let Ok(entry) = serde_json::value::to_raw_value(entry) {
            (self.entries, self.bytes) = (self.entries + 1, self.bytes + entry.get().len());
            self.tail.push(entry);
        }
    }

    /// The page that is to be written, with its number, if the tail has grown too long.
    pub fn turn_page(&mut self, kind: InstanceKind) -> Option<(u32, String)> {
        if self.tail.iter().map(|entry| entry.get().len()).sum::<usize>() <= TAIL_BYTES {
            return None;
        }
        let page = (page_number(kind, self.pages), serde_json::to_string(&self.tail).ok()?);
        (self.pages, self.tail) = (self.pages.saturating_add(1), Vec::new());
        Some(page)
    }

    /// Every entry that is kept.
    pub async fn read(&self, record: &Record, store: &dyn Store) -> Result<Vec<Entry>, Error> {
        let unreadable = |why: &dyn std::fmt::Display| {
            faults::STATE_UNREADABLE.error(format!("the journal of {} cannot be read: {why}", record.id))
        };
        let stored = if self.pages > 0 { store.pages(record.id).await? } else { Default::default() };
        let kept = if record.kind == InstanceKind::Workflow { u32::MAX } else { HISTORY_PAGES };
        let mut entries = Vec::new();
        for page in self.pages.saturating_sub(kept)..self.pages {
            let page = stored
                .get(&page_number(record.kind, page))
                .ok_or_else(|| unreadable(&"a page is missing"))?;
            entries.extend(serde_json::from_str::<Vec<Entry>>(page).map_err(|error| unreadable(&error))?);
        }
        for entry in &self.tail {
            entries.push(serde_json::from_str(entry.get()).map_err(|error| unreadable(&error))?);
        }
        Ok(entries)
    }
}
