//! What an app's code says of one reader, and which events are therefore its own.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use postroad_core::events::{StoredEvent, Stream};
use postroad_core::readers::{ReaderKind, ReaderRecord};
use postroad_core::{hash, limits};

use super::handler::Erased;
use crate::Event;

const MOST_SHARDS: u32 = 64;
const LARGEST_BATCH: usize = 100_000;

/// Where a new reader begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Start {
    After(u64),
    Now,
}

#[derive(Clone)]
pub(crate) struct Definition {
    /// `app/name`, as is that of its ancillary store.
    pub name: String,
    pub ancillary: Option<String>,
    pub(super) kind: ReaderKind,
    /// Each is a name, or with `true`, a prefix. With none, it follows all.
    pub(super) streams: Vec<(String, bool)>,
    pub(super) shards: u32,
    pub(super) batch: usize,
    pub(super) timeout: Duration,
    pub(super) inline: bool,
    pub(super) every: Option<Duration>,
    pub tables: Vec<String>,
    pub(super) start: Start,
    pub(super) handlers: Vec<Erased>,
    by_name: BTreeMap<&'static str, usize>,
    found: Vec<String>,
}

/// The projections that applied an event inline, each with its generation then. Its JSON is a stored format.
pub(super) type Marks = BTreeMap<String, i64>;

pub(super) fn mark(marks: Option<&str>, name: &str) -> Option<i64> {
    serde_json::from_str::<Marks>(marks?).ok()?.get(name).copied()
}

/// It is a stored format, since each shard has a checkpoint.
pub(super) fn shard_of(stream: &Stream, shards: u32) -> usize {
    match shards {
        1 => 0,
        _ => {
            (hash(&[stream.tenant.as_deref().unwrap_or(""), &stream.name]) as u64 % u64::from(shards))
                as usize
        }
    }
}

pub(super) fn position(event: &StoredEvent) -> u64 {
    event.position.unwrap_or(0)
}

impl Definition {
    pub(super) fn new(kind: ReaderKind, name: String) -> Self {
        Self {
            name,
            ancillary: None,
            kind,
            streams: Vec::new(),
            shards: 1,
            batch: 5_000,
            timeout: Duration::from_secs(if kind == ReaderKind::Materialized { 600 } else { 30 }),
            inline: false,
            every: None,
            tables: Vec::new(),
            start: Start::After(0),
            handlers: Vec::new(),
            by_name: BTreeMap::new(),
            found: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, handler: Erased) {
        for name in if handler.names.is_empty() { &[""] } else { &handler.names[..] } {
            if self.by_name.insert(name, self.handlers.len()).is_some() {
                let name = if name.is_empty() { "`AnyEvent`".into() } else { format!("{name:?}") };
                self.found.push(format!("has two handlers for {name}"));
            }
        }
        self.handlers.push(handler);
    }

    pub fn of_app(mut self, app: &str) -> Self {
        if self.name.is_empty() || self.name.contains(['/', '#', '@']) {
            self.found.push("needs a name without `/`, `#` and `@`".into());
        }
        self.name = format!("{app}/{}", self.name);
        self.ancillary = self.ancillary.map(|store| format!("{app}/{store}"));
        self
    }

    pub fn mistakes(&self) -> Vec<String> {
        let is_plain = |table: &String| {
            let is_word = table.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            is_word && table.len() <= 63 && table.starts_with(|c: char| !c.is_ascii_digit())
        };
        let is_short = |time: Duration| time < Duration::from_millis(1);
        let checks = [
            (limits::check_name("it", &self.name).is_err(), "needs a shorter name, with no control characters".into()),
            (self.handlers.is_empty(), "has no handler: give it one with `on`".into()),
            (
                self.kind == ReaderKind::Projection && self.tables.is_empty(),
                "must declare each `table` that it writes, for a rebuild to replace. Without one it is a `Reader`".into(),
            ),
            (
                !self.tables.iter().all(is_plain),
                "must name each table by letters, digits and underscores, without its schema".into(),
            ),
            (!(1..=MOST_SHARDS).contains(&self.shards), format!("can have from 1 to {MOST_SHARDS} shards")),
            (!(1..=LARGEST_BATCH).contains(&self.batch), format!("can have a batch of 1 to {LARGEST_BATCH} events")),
            (is_short(self.timeout) || self.every.is_some_and(is_short), "needs times of a millisecond or more".into()),
        ];
        let failed = checks.into_iter().filter(|(fails, _)| *fails).map(|(_, mistake)| mistake);
        self.found.iter().cloned().chain(failed).collect()
    }

    pub(super) fn follows(&self, Stream { name, .. }: &Stream) -> bool {
        let fits = |(text, is_prefix): &(String, bool)| {
            if *is_prefix { name.starts_with(text) } else { name == text }
        };
        self.streams.is_empty() || self.streams.iter().any(fits)
    }

    /// The place of the handler that takes an event's type.
    pub(super) fn handler_of(&self, event: &Event) -> Option<usize> {
        event.names().chain([""]).find_map(|name| self.by_name.get(name)).copied()
    }

    /// Brings a record up to date with the code, but for its shards.
    pub(super) fn describe(&self, record: &mut ReaderRecord) {
        (record.inline, record.timeout, record.every) = (self.inline, self.timeout, self.every);
    }
}

impl fmt::Display for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} {:?}", noun(self.kind), self.name)
    }
}

pub(super) fn noun(kind: ReaderKind) -> &'static str {
    match kind {
        ReaderKind::Projection => "projection",
        ReaderKind::View => "view",
        ReaderKind::Reader => "reader",
        ReaderKind::Materialized => "materialized view",
        ReaderKind::Capture => "capture",
    }
}
