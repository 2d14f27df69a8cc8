//! What a store keeps of each reader: a projection, a catch-up reader, a materialized view or a capture.
//!
//! Both records are stored as JSON, and are written only by compare-and-swap on their versions.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Timestamp;

crate::store::words! {
    /// What a reader is.
    ReaderKind {
        Projection "projection"
        View "view"
        Reader "reader"
        Materialized "materialized"
        Capture "capture"
    }
}

impl ReaderKind {
    /// Whether it follows the log of events.
    pub fn follows(self) -> bool {
        !matches!(self, Self::Materialized | Self::Capture)
    }
}

/// The fields that a newer build has added, which an older one writes back as they were.
type Later = BTreeMap<String, serde_json::Value>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReaderRecord {
    /// 0 until it is stored.
    #[serde(skip)]
    pub version: i64,
    pub kind: ReaderKind,
    pub shards: u32,
    pub inline: bool,
    /// How long one of its batches may take, and how often a materialized view is refreshed.
    pub timeout: Duration,
    pub every: Option<Duration>,
    pub paused: bool,
    /// It takes no event from before this, which is when a reader that began with the present was deployed.
    pub since: Option<Timestamp>,
    /// The one that is live, and the last that was given out.
    pub generation: i64,
    pub generations: i64,
    pub rebuild: Option<Rebuild>,
    /// Generations whose documents and tables are yet to be removed.
    pub litter: Vec<i64>,
    /// An erasure has dropped documents, so it is to be rebuilt once no rebuild is under way.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_gaps: bool,
    #[serde(flatten)]
    later: Later,
}

impl ReaderRecord {
    pub fn new(kind: ReaderKind, shards: u32, timeout: Duration) -> Self {
        Self {
            version: 0,
            kind,
            shards,
            inline: false,
            timeout,
            every: None,
            paused: false,
            since: None,
            generation: 1,
            generations: 1,
            rebuild: None,
            litter: Vec::new(),
            has_gaps: false,
            later: Later::new(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rebuild {
    pub generation: i64,
    pub started: Timestamp,
    /// Its tables are there.
    pub prepared: bool,
    /// How many of its errors an operator has accepted.
    pub accepted: u64,
    /// Why its tables could not be made, or switched to.
    pub obstacle: Option<String>,
    /// The live version has gaps from before it began.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fills_gaps: bool,
}

/// How far one shard of a reader has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkpoint {
    #[serde(skip)]
    pub version: i64,
    pub position: u64,
    /// When its position last changed, or it was created or resumed.
    pub moved: Timestamp,
    pub trouble: Option<Trouble>,
    /// The position of the rebuild, which never passes the live one, and how many errors it has met.
    pub rebuilt: u64,
    pub errors: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<SourcePosition>,
    #[serde(flatten)]
    later: Later,
}

impl Checkpoint {
    pub fn new(now: Timestamp) -> Self {
        Self { moved: now, ..Self::default() }
    }

    /// Notes one more failure, at the event after its position.
    pub fn fail(&mut self, fault: u32, error: String, now: Timestamp) {
        let (since, failures) = self.trouble.as_ref().map_or((now, 0), |known| (known.since, known.failures));
        self.trouble = Some(Trouble { fault, error, since, failures: failures.saturating_add(1) });
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trouble {
    pub fault: u32,
    pub error: String,
    pub since: Timestamp,
    pub failures: u32,
}

/// Where a capture is in its source's log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SourcePosition {
    /// The server's system identifier, and the database.
    pub system: String,
    pub timeline: u64,
    pub slot: String,
    pub tables: Vec<String>,
    /// Every transaction that committed before this has been sent. It is 0 until the slot and its snapshot are whole.
    pub lsn: u64,
    /// A transaction that has been sent in part: where it commits, and how many of its changes that is.
    pub partial: Option<(u64, u64)>,
    /// It must send a snapshot before it has an `lsn`.
    pub owes_snapshot: bool,
    /// The source's log was once seen to end before it, so what is there now is another history.
    pub is_void: bool,
    /// How many bytes of log the slot held when that was last seen.
    pub held: u64,
}

/// A reader with its checkpoints, by shard.
#[derive(Clone, Debug, PartialEq)]
pub struct ReaderState {
    pub name: String,
    pub record: ReaderRecord,
    pub checkpoints: Vec<Checkpoint>,
}

/// The `part` under which a reader's record is stored. A checkpoint's is its shard.
pub const RECORD: i64 = -1;

/// One stored row of a reader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReaderRow {
    pub name: String,
    pub part: i64,
    pub version: i64,
    pub state: String,
}

impl ReaderState {
    /// From rows in the order of their names and parts. A reader that this build cannot read is left out.
    pub fn all(rows: &[ReaderRow]) -> Vec<Self> {
        let one = |rows: &[ReaderRow]| {
            let (first, shards) = rows.split_first()?;
            let record = ReaderRecord { version: first.version, ..serde_json::from_str(&first.state).ok()? };
            let checkpoint = |row: &ReaderRow| {
                Some(Checkpoint { version: row.version, ..serde_json::from_str(&row.state).ok()? })
            };
            let checkpoints = shards.iter().map(checkpoint).collect::<Option<Vec<_>>>()?;
            let is_whole = checkpoints.len() == record.shards as usize && record.shards > 0;
            is_whole.then(|| Self { name: first.name.clone(), record, checkpoints })
        };
        rows.chunk_by(|a, b| a.name == b.name).filter_map(one).collect()
    }

    /// The row that stores the record, or the checkpoint of the shard `part`.
    pub fn row(&self, part: i64) -> ReaderRow {
        let (version, state) = match usize::try_from(part).ok().and_then(|shard| self.checkpoints.get(shard))
        {
            Some(checkpoint) => (checkpoint.version, serde_json::to_string(checkpoint)),
            None => (self.record.version, serde_json::to_string(&self.record)),
        };
        ReaderRow { name: self.name.clone(), part, version, state: state.unwrap_or_default() }
    }

    pub fn rows(&self) -> Vec<ReaderRow> {
        (RECORD..self.checkpoints.len() as i64).map(|part| self.row(part)).collect()
    }

    /// Begins a rebuild, where none is under way.
    pub fn begin_rebuild(&mut self, started: Timestamp) {
        let record = &mut self.record;
        record.generations += 1;
        let fills_gaps = std::mem::take(&mut record.has_gaps);
        record.rebuild =
            Some(Rebuild { generation: record.generations, started, fills_gaps, ..Rebuild::default() });
        self.checkpoints.iter_mut().for_each(|checkpoint| (checkpoint.rebuilt, checkpoint.errors) = (0, 0));
    }

    /// Every shard has passed this.
    pub fn position(&self) -> u64 {
        self.checkpoints.iter().map(|checkpoint| checkpoint.position).min().unwrap_or_default()
    }

    /// How many errors its rebuild has met.
    pub fn errors(&self) -> u64 {
        self.checkpoints.iter().map(|checkpoint| checkpoint.errors).sum()
    }

    /// How many of those nobody has accepted.
    pub fn open_errors(&self) -> u64 {
        self.record.rebuild.as_ref().map_or(0, |rebuild| self.errors().saturating_sub(rebuild.accepted))
    }
}
