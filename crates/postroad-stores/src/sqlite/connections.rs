//! The one connection that writes, and the few that read.

use std::path::PathBuf;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use postroad_core::{Result, Timestamp, after, faults, lock, scope};
use sqlx::sqlite::{SqliteConnectOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, SqliteConnection};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::StoreOptions;
use crate::sql::{failed, timed};

const READERS: usize = 4;
const WAL_BYTES: u64 = 16 << 20;
/// How long writing may stand still for readers to leave a WAL that has outgrown its size.
const WAL_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Connections {
    options: SqliteConnectOptions,
    pub deadline: Duration,
    pub clock_shift: AtomicI64,
    /// A send was made in a transaction that is not ours.
    pub lent: Notify,
    wal: OnceLock<PathBuf>,
    /// The size of the WAL when it last could not be emptied.
    wal_stuck_at: AtomicU64,
    readers: Kind,
    writer: Kind,
    /// The step that has the writer.
    writing_step: Mutex<Option<u64>>,
}

#[derive(Debug)]
struct Kind {
    permits: Arc<Semaphore>,
    idle: Mutex<Vec<Link>>,
}

#[derive(Debug)]
struct Link {
    connection: SqliteConnection,
    state: Arc<State>,
    used: Instant,
}

/// SQLite ends a transaction by itself on some errors, and later statements would then commit one by one.
/// So the connection vetoes every commit but ours, and notes every rollback.
#[derive(Debug, Default)]
struct State {
    may_commit: AtomicBool,
    rolled_back: AtomicBool,
    abandoned: AtomicBool,
}

/// A connection in a transaction.
#[derive(Debug)]
pub(super) struct Checkout {
    connections: Arc<Connections>,
    /// Taken only on drop.
    link: Option<Link>,
    writes: bool,
    ended: bool,
    _permit: OwnedSemaphorePermit,
}

impl Connections {
    pub async fn open(parsed: SqliteConnectOptions, options: &StoreOptions) -> Result<Arc<Self>> {
        let kind = |size| Kind { permits: Arc::new(Semaphore::new(size)), idle: Mutex::default() };
        let connections = Arc::new(Self {
            options: parsed
                .create_if_missing(options.migrate)
                .synchronous(SqliteSynchronous::Full)
                .pragma("fullfsync", "on")
                // An erased key is overwritten in its page, at no cost in writes.
                .pragma("secure_delete", "fast")
                .pragma("journal_size_limit", WAL_BYTES.to_string())
                // Short, and then repeated: SQLite's own waits grow until a busy writer starves us.
                .busy_timeout(Duration::from_millis(10))
                .row_buffer_size(1024)
                .statement_cache_capacity(256),
            deadline: options.deadline,
            clock_shift: AtomicI64::new(0),
            lent: Notify::new(),
            wal: OnceLock::new(),
            wal_stuck_at: AtomicU64::new(0),
            readers: kind(READERS),
            writer: kind(1),
            writing_step: Mutex::default(),
        });
        let pragma = if options.migrate { "pragma journal_mode = wal" } else { "pragma journal_mode" };
        let mode: String = timed(options.deadline, "another process's lock", async {
            loop {
                let mode = async {
                    let mut connection = connections.options.connect().await?;
                    let mode = sqlx::query_scalar(pragma).fetch_all(&mut connection).await?.pop();
                    connection.close().await.map(|()| mode.unwrap_or_default())
                };
                if let Some(mode) = unless_busy(mode.await).await? {
                    return Ok(mode);
                }
            }
        })
        .await?;
        if options.migrate && mode != "wal" {
            return Err(
                faults::STORE_UNSUPPORTED.error(format!("its journal mode stays {mode:?}: use a local disk"))
            );
        }
        Ok(connections)
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::from(
            Timestamp::from(SystemTime::now()).micros().saturating_add(self.clock_shift.load(Relaxed)),
        )
    }

    fn kind(&self, writes: bool) -> &Kind {
        if writes { &self.writer } else { &self.readers }
    }

    pub async fn begin(self: &Arc<Self>, writes: bool) -> Result<Checkout> {
        let step = scope::current();
        if writes && step.is_some() && step == *lock(&self.writing_step) {
            return Err(faults::NESTED_WRITE.error(
                "this step has SQLite's one transaction open, so a second write would wait for ever",
            ));
        }
        timed(self.deadline, "another transaction on the SQLite file", async {
            let permit = self.kind(writes).permits.clone().acquire_owned().await;
            let _permit = permit.map_err(|_| faults::STORE_UNAVAILABLE.error("the store is closed"))?;
            let mut idle = lock(&self.kind(writes).idle).pop();
            let link = loop {
                match idle.take() {
                    Some(link) => break link,
                    None => idle = unless_busy(self.connect().await).await?,
                }
            };
            let mut checkout =
                Checkout { connections: self.clone(), link: Some(link), writes, ended: false, _permit };
            if writes {
                self.bound_wal(checkout.connection()).await?;
            }
            // Immediate, since a transaction that has read cannot wait for the write lock.
            let begin = if writes { "begin immediate" } else { "begin" };
            // Through sqlx, so that a handler's own `begin` makes a savepoint; we end it ourselves.
            while unless_busy(checkout.connection().begin_with(begin).await.map(std::mem::forget))
                .await?
                .is_none()
            {}
            checkout.state().rolled_back.store(false, SeqCst);
            if writes {
                *lock(&self.writing_step) = step;
            }
            Ok(checkout)
        })
        .await
    }

    /// SQLite reuses its WAL only at a moment when nobody reads it, and readers that overlap leave none.
    async fn bound_wal(&self, writer: &mut SqliteConnection) -> Result<()> {
        let wal = self.wal.get_or_init(|| super::beside(self.options.get_filename(), "-wal"));
        let size = wal.metadata().map_or(0, |file| file.len());
        // Behind a reader that stays, writers pause only once for each further `WAL_BYTES`.
        if size <= self.wal_stuck_at.fetch_min(size, Relaxed) + WAL_BYTES {
            return Ok(());
        }
        self.wal_stuck_at.store(size, Relaxed);
        let give_up = after(WAL_PATIENCE);
        while Instant::now() < give_up {
            let checkpoint = sqlx::query_scalar("pragma wal_checkpoint(truncate)").fetch_all(&mut *writer);
            let blocked: Option<Vec<bool>> = unless_busy(checkpoint.await).await?;
            if blocked.is_some_and(|blocked| blocked == [false]) {
                self.wal_stuck_at.store(0, Relaxed);
                return Ok(());
            }
        }
        Ok(())
    }

    async fn connect(&self) -> sqlx::Result<Link> {
        let mut connection = self.options.connect().await?;
        let state = Arc::new(State::default());
        let mut handle = connection.lock_handle().await?;
        let [commit, rollback, progress] = [(); 3].map(|()| state.clone());
        handle.set_commit_hook(move || commit.may_commit.load(SeqCst));
        handle.set_rollback_hook(move || rollback.rolled_back.store(true, SeqCst));
        handle.set_progress_handler(10_000, move || !progress.abandoned.load(Relaxed));
        drop(handle);
        Ok(Link { connection, state, used: Instant::now() })
    }

    /// Closes those that have been idle for this long.
    pub async fn rest(&self, idle: Duration) {
        for kind in [&self.readers, &self.writer] {
            let idle = Vec::from_iter(lock(&kind.idle).extract_if(.., |link| link.used.elapsed() >= idle));
            for link in idle {
                let _ = link.connection.close().await;
            }
        }
    }
}

/// `None`, after a moment, if another connection had the lock.
async fn unless_busy<T>(result: sqlx::Result<T>) -> Result<Option<T>> {
    let code = result.as_ref().err().and_then(|error| error.as_database_error()?.code()?.parse::<u32>().ok());
    if code.is_some_and(|code| code & 0xff == 5) {
        tokio::time::sleep(Duration::from_millis(1)).await;
        return Ok(None);
    }
    result.map(Some).map_err(failed)
}

impl Checkout {
    pub fn connection(&mut self) -> &mut SqliteConnection {
        &mut self.link.as_mut().expect("a checkout has its connection until it is dropped").connection
    }

    fn state(&self) -> Arc<State> {
        self.link.as_ref().map(|link| link.state.clone()).unwrap_or_default()
    }

    /// Fails if the transaction is no longer the one that was begun.
    pub fn check(&self) -> Result<()> {
        if self.state().rolled_back.load(SeqCst) {
            return Err(faults::TRANSACTION_ABORTED.error("SQLite had already rolled the transaction back"));
        }
        Ok(())
    }

    pub async fn commit(mut self) -> Result<()> {
        self.check()?;
        self.state().may_commit.store(true, SeqCst);
        sqlx::raw_sql("commit").execute(self.connection()).await.map_err(failed)?;
        self.state().may_commit.store(false, SeqCst);
        self.ended = true;
        Ok(())
    }

    pub async fn rollback(mut self) {
        // If this fails there was no transaction left, and dropping the connection settles any doubt.
        self.ended = sqlx::raw_sql("rollback").execute(self.connection()).await.is_ok();
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        if self.writes {
            *lock(&self.connections.writing_step) = None;
        }
        match self.link.take() {
            Some(link) if self.ended => {
                lock(&self.connections.kind(self.writes).idle).push(Link { used: Instant::now(), ..link });
            }
            // Its thread interrupts any running statement and closes the connection, which rolls back.
            Some(link) => link.state.abandoned.store(true, Relaxed),
            None => {}
        }
    }
}
