//! The connections. One goes back to the pool only if it is known to be idle and outside a transaction.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad_core::{Entropy, Error, Result, faults, lock};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::connect::Server;
use super::session::PgSession;
use crate::sql::{Access, FromRow, Param, Session, failed, params, timed};

/// Statistics about a queue's tables are wrong most of the time, so the planner is left no choice.
const OWN_SETTINGS: [&str; 3] = ["enable_seqscan", "enable_bitmapscan", "jit"];
/// It takes no snapshot, so the handler can still choose an isolation level.
const BEGIN_STEP: &str = "begin; set local postroad_step.open = 'on';";
/// A connection that has been idle for longer is tried before use.
const TRUSTED_IDLE: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(super) struct Pool {
    server: Arc<Server>,
    permits: Arc<Semaphore>,
    step_permits: Arc<Semaphore>,
    idle: Mutex<Vec<Link>>,
}

#[derive(Debug)]
struct Link {
    connection: PgConnection,
    /// Sets it apart from the node's other connections.
    nonce: u64,
    /// The node that its session is named for, and whether it has a step's settings or our own.
    dressed: Option<(i64, bool)>,
    name: String,
    generation: u64,
    used: Instant,
}

/// A connection that is out of the pool.
#[derive(Debug)]
pub(super) struct Checkout {
    pool: Arc<Pool>,
    /// Taken only on drop.
    link: Option<Link>,
    pub in_transaction: bool,
    pub in_statement: bool,
    _permits: (OwnedSemaphorePermit, Option<OwnedSemaphorePermit>),
}

impl Pool {
    pub fn new(server: &Arc<Server>, size: usize, for_steps: usize) -> Arc<Self> {
        Arc::new(Self {
            server: server.clone(),
            permits: Arc::new(Semaphore::new(size)),
            step_permits: Arc::new(Semaphore::new(for_steps)),
            idle: Mutex::default(),
        })
    }

    pub async fn session(self: &Arc<Self>, access: Access) -> Result<Box<dyn Session>> {
        let checkout = timed(self.server.deadline, "a connection", self.begin(access)).await?;
        Ok(Box::new(PgSession::own(&self.server, checkout, access)))
    }

    /// Runs one statement in a session of its own.
    pub async fn query<T: FromRow>(self: &Arc<Self>, sql: &str, params: &[Param<'_>]) -> Result<Vec<T>> {
        let mut session = self.session(Access::Statement).await?;
        let rows = session.query(sql, params).await?;
        session.finish(None).await?;
        Ok(rows)
    }

    /// Ends the server sessions whose names begin with one of `prefixes`.
    pub async fn terminate(self: &Arc<Self>, prefixes: Vec<&str>) -> Result<()> {
        let sql = "select pg_terminate_backend(pid) from pg_stat_activity
                   where application_name ^@ any($1) and pid <> pg_backend_pid()";
        self.query::<bool>(sql, params![prefixes]).await.map(drop)
    }

    async fn begin(self: &Arc<Self>, access: Access) -> Result<Checkout> {
        let is_step = access == Access::Step;
        let step_permit = if is_step || access == Access::Instances {
            Some(permit(&self.step_permits).await?)
        } else {
            None
        };
        let permits = (permit(&self.permits).await?, step_permit);
        let (server, node) = (&self.server, self.server.node.load(Relaxed));
        let mut link = self.link(is_step).await?;

        let mut sql = String::new();
        let in_transaction = server.pooled || !matches!(access, Access::Read | Access::Statement);
        let begin = if is_step { BEGIN_STEP } else { "begin isolation level read committed;" };
        if server.pooled || link.dressed != Some((node, is_step)) {
            link.name = format!("postroad:{node}:{:x};", link.nonce);
            // Behind a pooler nothing may outlast the transaction, and sqlx's statements work only inside one.
            let (before, set) = if server.pooled { (begin, "set local") } else { ("", "set") };
            sql = format!("{before}{set} application_name = '{}';", link.name);
            for setting in OWN_SETTINGS {
                sql.push_str(&format!("{set} {setting} = {};", if is_step { "default" } else { "off" }));
            }
            if !server.pooled {
                let isolation = if is_step { "default" } else { "'read committed'" };
                // On its own, or a rollback of the transaction that follows would undo it.
                let sql =
                    format!("{}set default_transaction_isolation = {isolation}", std::mem::take(&mut sql));
                self.exec(&mut link, sql).await?;
                link.dressed = Some((node, is_step));
            }
        }
        if in_transaction && !server.pooled {
            sql.push_str(begin);
        }
        if matches!(access, Access::Write | Access::Instances) {
            sql.push_str("set local lock_timeout = '2s';");
        }
        if !sql.is_empty() {
            self.exec(&mut link, sql).await?;
        }
        Ok(Checkout {
            pool: self.clone(),
            link: Some(link),
            in_transaction,
            in_statement: false,
            _permits: permits,
        })
    }

    async fn exec(&self, link: &mut Link, sql: String) -> Result<()> {
        let result = sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut link.connection).await;
        result.map(drop).map_err(failed).inspect_err(|error| self.note(link, error))
    }

    /// A connection that looks alive: for choice, one that last served the same purpose.
    async fn link(&self, is_step: bool) -> Result<Link> {
        loop {
            let generation = *self.server.generation.borrow();
            let idle = {
                let mut idle = lock(&self.idle);
                idle.retain(|link| link.generation == generation);
                let suited =
                    idle.iter().rposition(|link| link.dressed.is_none_or(|(_, step)| step == is_step));
                // Each permit that is free stands for a connection that is idle or may be opened.
                let must_reuse = idle.len() > self.permits.available_permits();
                suited.or(must_reuse.then_some(0)).map(|at| idle.remove(at))
            };
            let Some(mut link) = idle else {
                let (connection, nonce) = (self.server.connect().await?, Entropy::default().bits());
                let (name, used) = (String::new(), Instant::now());
                return Ok(Link { connection, nonce, dressed: None, name, generation, used });
            };
            if link.used.elapsed() < TRUSTED_IDLE {
                return Ok(link);
            }
            let patience = self.server.deadline.min(Duration::from_secs(4)) / 2;
            if let Err(error) =
                timed(patience, "a ping", async { link.connection.ping().await.map_err(failed) }).await
            {
                self.note(&link, &error);
                continue;
            }
            return Ok(link);
        }
    }

    /// Retires all present connections if this one's error says that they are no good either.
    fn note(&self, link: &Link, error: &Error) {
        if error.is(faults::STORE_UNAVAILABLE) {
            self.server.generation.send_if_modified(|present| {
                let retires = *present == link.generation;
                *present += u64::from(retires);
                retires
            });
        }
    }

    pub async fn close(&self) {
        let idle = std::mem::take(&mut *lock(&self.idle));
        for link in idle {
            let _ = tokio::time::timeout(Duration::from_secs(1), link.connection.close()).await;
        }
    }
}

async fn permit(permits: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit> {
    permits.clone().acquire_owned().await.map_err(|_| faults::STORE_UNAVAILABLE.error("the pool is closed"))
}

impl Checkout {
    pub fn connection(&mut self) -> &mut PgConnection {
        &mut self.link.as_mut().expect("a checkout has its connection until it is dropped").connection
    }

    pub fn note(&self, error: &Error) {
        if let Some(link) = &self.link {
            self.pool.note(link, error);
        }
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        let Some(mut link) = self.link.take() else { return };
        if self.in_transaction || self.in_statement {
            // Closing the socket stops no running statement, and its locks would stay.
            self.pool.server.requests.terminate(link.name);
        } else {
            link.used = Instant::now();
            lock(&self.pool.idle).push(link);
        }
    }
}
