//! A store's clock, its schema, and the work that keeps it tidy.

use std::time::Duration;

use async_trait::async_trait;

use crate::{Result, Timestamp};

#[async_trait]
pub trait Upkeep: Send + Sync {
    fn kind(&self) -> StoreKind;

    /// How often a node should look for work that nobody announced.
    fn poll_interval(&self) -> Duration;

    async fn now(&self) -> Result<Timestamp>;

    /// Sets the store's clock this many microseconds from the real one. For tests.
    async fn shift_clock(&self, micros: i64) -> Result<()>;

    /// Moves up to `limit` due timers into their queues, oldest first, passing over locked ones.
    async fn fire(&self, limit: usize) -> Result<Fired>;

    /// Removes up to `limit` of each kind of record whose time is up. Returns the most of any kind.
    async fn sweep(&self, limit: usize) -> Result<usize>;

    /// Describes a session that has kept the database from reclaiming space for longer than `age`.
    async fn pinned_by(&self, age: Duration) -> Result<Option<String>>;

    /// The migrations that this build has yet to apply. Fails if it cannot use the store at all.
    async fn pending_migrations(&self) -> Result<Vec<i64>>;

    /// Brings the schema up or down to version `to`, by default the latest. Returns the versions before and
    /// after.
    async fn migrate(&self, to: Option<i64>) -> Result<(i64, i64)>;

    /// The SQL that applies the pending migrations, for someone else to run.
    async fn migration_script(&self) -> Result<String>;

    /// Passes on pending announcements, and closes idle connections.
    async fn close(&self);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreKind {
    Memory,
    Sqlite,
    Postgres,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fired {
    pub count: usize,
    /// How late the oldest of them was.
    pub late: Duration,
    /// How long until the next is due.
    pub next: Option<Duration>,
}
