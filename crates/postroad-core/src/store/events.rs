//! Streams, the log that orders their events, readers, and the documents that are made from events.
//!
//! An append locks only its own streams, and leaves its events without a position. Whoever wants to read the log
//! first *places* the committed ones, under a lock that appenders never take.

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;

use super::{AnyConnection, Era};
use crate::events::{Appending, StoredEvent, Stream, Written};
use crate::readers::ReaderRow;
use crate::{MessageId, Result, Timestamp};

#[async_trait]
pub trait Events: Send + Sync {
    /// As [`EventWork::append`]: by itself, or as part of the transaction `within`.
    async fn append(&self, appends: &[Appending], within: Option<&mut AnyConnection>)
    -> Result<Vec<Written>>;

    /// Works in the user's transaction, under a savepoint.
    async fn borrow<'c>(&self, connection: &'c mut AnyConnection) -> Result<Box<dyn Borrowed + 'c>>;

    /// Gives positions to committed events that have none, up to a bound, in an order that keeps each stream's.
    async fn place_events(&self) -> Result<Tip>;

    /// Those of the `limit` positions after this one that are placed and not archived, in order. A page is bounded in bytes too.
    async fn log(&self, after: u64, limit: usize) -> Result<LogPage>;

    /// As [`EventWork::stream`].
    async fn stream(&self, stream: &Stream, after: u64, limit: usize) -> Result<StreamPage>;

    /// The time of the event at a position; if that is archived, of the first in its segment.
    async fn time_of(&self, position: u64) -> Result<Option<Timestamp>>;

    /// The rows of one reader, or of all, by name and part.
    async fn readers(&self, name: Option<&str>) -> Result<Vec<ReaderRow>>;

    /// Up to `limit` documents of a folder, from this key on, by tenant and key. A page is bounded in bytes too.
    async fn documents(&self, folder: &Folder, from: &Key, limit: usize) -> Result<Vec<(Key, String)>>;

    /// With the era in which it was read.
    async fn document(&self, folder: &Folder, key: &Key) -> Result<(Option<String>, Option<Era>)>;

    /// Removes up to `limit` documents of a folder, and returns how many that were.
    async fn clear(&self, folder: &Folder, limit: usize) -> Result<usize>;

    /// The segment that has this position, or with `None`, the latest.
    async fn segment(&self, position: Option<u64>) -> Result<Option<Segment>>;

    /// The part of a segment that has the first archived event of a stream after this version.
    async fn extent(&self, stream: &Stream, after: u64) -> Result<Option<Piece>>;

    /// Records a segment and removes its events, which were read in `era`. It does nothing, and returns `false`, if
    /// they are archived already or the era is another.
    async fn archive(&self, segment: &Segment, extents: &[Extent], era: Option<Era>) -> Result<bool>;

    /// Notes that the segments at one location are now at another, and returns how many they are.
    async fn relocate(&self, from: &str, to: &str) -> Result<usize>;
}

/// What can be done inside a transaction. It sees its own writes. After any error but `VERSION_CONFLICT` the
/// transaction must be given up. A store without locks fails the commit with `CONFLICT` where another would wait.
#[async_trait]
pub trait EventWork: Send {
    fn connection(&mut self) -> &mut AnyConnection;

    async fn era(&mut self) -> Result<Option<Era>> {
        Ok(None)
    }

    /// Appends to all the streams, which stay locked, or fails with `VERSION_CONFLICT` and writes nothing.
    async fn append(&mut self, appends: &[Appending]) -> Result<Vec<Written>>;

    /// Locks streams for an append that follows, and returns the last event of each that has any.
    async fn tails(&mut self, streams: &[MessageId]) -> Result<Vec<Tail>>;

    /// Those of a stream's `limit` events after this version that are not archived, in order. A page is bounded in bytes too.
    async fn stream(&mut self, stream: &Stream, after: u64, limit: usize) -> Result<StreamPage>;

    /// Locks a reader, whether or not it exists, and returns its rows.
    async fn lock_reader(&mut self, name: &str, lock: ReaderLock) -> Result<Vec<ReaderRow>>;

    /// Stores each under the next version. Returns `false` unless each is still at its own, or absent at version 0.
    async fn put_reader(&mut self, rows: &[ReaderRow]) -> Result<bool>;

    async fn remove_reader(&mut self, name: &str) -> Result<()>;

    /// Those of these documents that exist. With `lock`, nobody else writes any of them before this transaction
    /// ends, and each must then be put.
    async fn documents(&mut self, folder: &Folder, keys: &[Key], lock: bool) -> Result<Vec<(Key, String)>>;

    /// Stores documents, and removes those that are `None`.
    async fn put_documents(&mut self, folder: &Folder, documents: &[(Key, Option<String>)]) -> Result<()>;

    /// Works on the copies that a rebuild has of the user's tables. `id` tells one rebuild's from another's.
    async fn shadow(&mut self, act: Shadow, id: i64, tables: &[String]) -> Result<()>;

    /// Refreshes one of the database's own materialized views.
    async fn refresh(&mut self, view: &str) -> Result<()>;
}

/// The user's transaction. Dropping it undoes what was done through it.
#[async_trait]
pub trait Borrowed: EventWork {
    async fn keep(self: Box<Self>) -> Result<()>;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tip {
    /// The last position that has been given.
    pub head: u64,
    /// Events that had committed are still without one.
    pub more: bool,
    /// Differs after any change to a reader's record.
    pub orders: i64,
    /// In another, the same positions may be those of other events.
    pub era: Option<Era>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StreamPage {
    /// The stream's, as the events were read.
    pub version: u64,
    pub events: Vec<StoredEvent>,
    pub era: Option<Era>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogPage {
    pub events: Vec<StoredEvent>,
    pub era: Option<Era>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tail {
    pub stream: MessageId,
    pub marks: Option<String>,
    /// If it is archived, the last position that is.
    pub position: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReaderLock {
    /// Shared, in a transaction that is not the reader's own.
    Inline,
    /// Shared. The transaction is ended if it sits idle for this long. It is a conflict if the store's era is not the given one.
    Batch(Duration, Option<Era>),
    /// It waits only a moment for the others, and is ended alike. It is the first call of its transaction.
    Alone(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shadow {
    /// Makes empty copies.
    Create,
    /// From now on the tables' names mean the copies.
    Enter,
    /// Ends that, and fails if any other table was written meanwhile.
    Leave,
    /// Replaces the rows of the tables with those of the copies.
    Switch,
    Drop,
}

/// A set of documents. Its name is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Folder {
    pub owner: String,
    pub name: String,
}

impl Folder {
    pub fn view(owner: &str, generation: i64) -> Self {
        Self { owner: owner.into(), name: format!("view {generation}") }
    }

    /// The events that a rebuild could not apply.
    pub fn errors(owner: &str, generation: i64) -> Self {
        Self { owner: owner.into(), name: format!("errors {generation}") }
    }

    /// The events that an operator has skipped: for a reader, or with an empty name, for aggregates.
    pub fn skips(owner: &str) -> Self {
        Self { owner: owner.into(), name: "skips".into() }
    }

    pub fn snapshots(aggregate: &str) -> Self {
        Self { owner: aggregate.into(), name: "snapshots".into() }
    }
}

/// A tenant, which is empty for none, and a key.
pub type Key = (String, String);

/// Consecutive events of the log, in one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub first: u64,
    pub last: u64,
    /// The time of its first event.
    pub began: Timestamp,
    pub whole: Piece,
}

/// Where one stream's events are in a segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    pub stream: MessageId,
    /// Of the last of them.
    pub version: u64,
    pub bytes: Range<u64>,
    pub checksum: MessageId,
}

/// Some bytes of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub location: String,
    pub object: String,
    pub bytes: Range<u64>,
    pub checksum: MessageId,
}

/// Folders and buckets, each named by a URL. An error is the reason, in words.
#[async_trait]
pub trait Objects: Send + Sync {
    /// When this returns, the object is durable.
    async fn put(&self, location: &str, object: &str, bytes: Vec<u8>) -> Result<(), String>;

    async fn get(&self, location: &str, object: &str, bytes: Range<u64>) -> Result<Vec<u8>, String>;
}

/// What the error of [`Objects::get`] begins with if the location answers, and lacks the object.
pub const NO_OBJECT: &str = "it is not there";
