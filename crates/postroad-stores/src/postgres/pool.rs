//! The connections. One goes back to the pool only if it is known to be idle and outside a transaction.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use postroad_core::{Crowded, Entropy, Error, NodeId, Result, faults};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::time::Instant;

use super::budget::{Grant, Permit, Share};
use super::connect::Server;
use super::session::PgSession;
use crate::sql::{Access, FromRow, Param, Session, failed, params, timed};

/// Statistics about a queue's tables are wrong most of the time, so the planner is left no choice.
const OWN_SETTINGS: [&str; 3] = ["enable_seqscan", "enable_bitmapscan", "jit"];
/// It takes no snapshot, so the handler can still choose an isolation level.
const BEGIN_STEP: &str = "begin; set local postroad_step.open = 'on';";
/// A connection that has been idle for longer is tried before use.
const TRUSTED_IDLE: Duration = Duration::from_secs(3);
/// A connection's buffers grow to its largest statement. In a run of small ones they are cut back no more often than this.
const SHRINKING: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(super) struct Pool {
    server: Arc<Server>,
    share: Arc<Share>,
}

#[derive(Debug)]
pub(super) struct Link {
    connection: PgConnection,
    /// Sets it apart from the node's other connections.
    nonce: u64,
    /// The node that its session is named for, and whether it has a step's settings or our own.
    dressed: Option<(i64, bool)>,
    name: String,
    generation: u64,
    opened: Instant,
    used: Instant,
    shrunk: Instant,
}

/// A connection that is out of the pool.
#[derive(Debug)]
pub(super) struct Checkout {
    pool: Arc<Pool>,
    /// It has the connection.
    permit: Permit,
    pub in_transaction: bool,
    pub in_statement: bool,
}

impl Link {
    pub fn is_of(&self, node: NodeId) -> bool {
        self.dressed.is_some_and(|(named, _)| named == node.0)
    }

    pub fn idle_for(&self) -> Duration {
        self.used.elapsed()
    }

    pub fn age(&self) -> Duration {
        self.opened.elapsed()
    }
}

impl Pool {
    pub fn new(server: &Arc<Server>, share: &Arc<Share>) -> Arc<Self> {
        Arc::new(Self { server: server.clone(), share: share.clone() })
    }

    pub async fn session(self: &Arc<Self>, access: Access) -> Result<Box<dyn Session>> {
        Ok(self.open(access).await?)
    }

    pub async fn open(self: &Arc<Self>, access: Access) -> Result<Box<PgSession<'static>>> {
        let grant = self.grant(matches!(access, Access::Step | Access::Instances)).await?;
        let checkout = timed(self.server.deadline, "a connection", self.begin(grant, access)).await?;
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

    /// Runs one statement that cannot be in a transaction.
    pub async fn outside(self: &Arc<Self>, sql: &str, deadline: Duration) -> Result<()> {
        let grant = self.grant(false).await?;
        let (permit, mut link) = timed(self.server.deadline, "a connection", self.link(grant)).await?;
        if !self.server.pooled {
            self.dress(&mut link, false).await?;
        }
        let mut checkout = Checkout::new(self, permit, link, false);
        checkout.in_statement = true;
        let statement =
            sqlx::raw_sql(AssertSqlSafe(self.server.translate(sql))).execute(checkout.connection());
        timed(deadline, "a statement", async { statement.await.map_err(failed) }).await?;
        checkout.in_statement = false;
        Ok(())
    }

    async fn grant(&self, for_step: bool) -> Result<Grant> {
        let granted =
            timed(self.server.deadline, "a connection", async { Ok(self.share.acquire(for_step).await) });
        granted.await.map_err(|error| error.because(Crowded))
    }

    async fn begin(self: &Arc<Self>, grant: Grant, access: Access) -> Result<Checkout> {
        let (server, is_step) = (&self.server, access == Access::Step);
        let (permit, mut link) = self.link(grant).await?;
        let in_transaction = server.pooled || !matches!(access, Access::Read | Access::Statement);
        let mut sql = String::new();
        if in_transaction {
            sql.push_str(if is_step { BEGIN_STEP } else { "begin isolation level read committed;" });
        }
        if server.pooled {
            // Behind a pooler nothing may outlast the transaction, and sqlx's statements work only inside one.
            sql.push_str(&self.settings(&mut link, "set local", is_step));
        } else {
            self.dress(&mut link, is_step).await?;
        }
        if let Some(schema) = server.search_path.as_ref().filter(|_| is_step) {
            sql.push_str(&format!("set local search_path = \"{schema}\";"));
        }
        if matches!(access, Access::Write | Access::Instances) {
            sql.push_str("set local lock_timeout = '2s';");
        }
        // Before BEGIN, so that the session is ended if that is dropped.
        let mut checkout = Checkout::new(self, permit, link, in_transaction);
        if in_transaction {
            let begun = sqlx::raw_sql(AssertSqlSafe(sql)).execute(checkout.connection()).await;
            begun.map_err(failed).inspect_err(|error| checkout.note(error))?;
        }
        Ok(checkout)
    }

    /// The statements that name a session for this node, and give it a step's settings or our own.
    fn settings(&self, link: &mut Link, set: &str, is_step: bool) -> String {
        link.name = format!("postroad:{}:{:x};", self.server.node.load(Relaxed), link.nonce);
        let value = if is_step { "default" } else { "off" };
        let settings = String::from_iter(OWN_SETTINGS.map(|setting| format!("{set} {setting} = {value};")));
        format!("{set} application_name = '{}';{settings}", link.name)
    }

    async fn dress(&self, link: &mut Link, is_step: bool) -> Result<()> {
        let dressed = Some((self.server.node.load(Relaxed), is_step));
        if link.dressed != dressed {
            let isolation = if is_step { "default" } else { "'read committed'" };
            // On its own, or a rollback of the transaction that follows would undo it.
            let sql = format!(
                "{}set default_transaction_isolation = {isolation}",
                self.settings(link, "set", is_step)
            );
            self.exec(link, sql).await?;
            link.dressed = dressed;
        }
        Ok(())
    }

    async fn exec(&self, link: &mut Link, sql: String) -> Result<()> {
        let result = sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut link.connection).await;
        result.map(drop).map_err(failed).inspect_err(|error| self.note(link, error))
    }

    /// A connection that looks alive, with the right to have it.
    async fn link(&self, Grant { mut permit, evicted }: Grant) -> Result<(Permit, Link)> {
        close(evicted).await;
        loop {
            let generation = *self.server.generation.borrow();
            let Some(mut link) = permit.link.take() else {
                let (connection, nonce) = (self.server.connect().await?, Entropy::default().bits());
                let (name, used) = (String::new(), Instant::now());
                return Ok((
                    permit,
                    Link {
                        connection,
                        nonce,
                        dressed: None,
                        name,
                        generation,
                        opened: used,
                        used,
                        shrunk: used,
                    },
                ));
            };
            if link.generation != generation {
                drop(self.share.take_idle(|link| link.generation != generation));
                continue;
            }
            if link.used.elapsed() < TRUSTED_IDLE {
                return Ok((permit, link));
            }
            let patience = self.server.deadline.min(Duration::from_secs(4)) / 2;
            if let Err(error) =
                timed(patience, "a ping", async { link.connection.ping().await.map_err(failed) }).await
            {
                self.note(&link, &error);
                continue;
            }
            return Ok((permit, link));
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

    /// Gives the server back what a peak has opened. The connection that was used last is used next, so the others fall idle.
    pub async fn keep_trimming(&self) -> Infallible {
        loop {
            tokio::time::sleep(self.server.deadline).await;
            self.close_idle(|link| link.idle_for() >= self.server.deadline).await;
        }
    }

    pub async fn close_idle(&self, which: impl Fn(&Link) -> bool) {
        let (links, _permits): (_, Vec<_>) = self.share.take_idle(which).into_iter().unzip();
        close(links).await;
    }
}

async fn close(links: Vec<Link>) {
    join_all(
        links.into_iter().map(|link| tokio::time::timeout(Duration::from_secs(1), link.connection.close())),
    )
    .await;
}

impl Checkout {
    fn new(pool: &Arc<Pool>, mut permit: Permit, link: Link, in_transaction: bool) -> Self {
        permit.link = Some(link);
        Self { pool: pool.clone(), permit, in_transaction, in_statement: false }
    }

    pub fn connection(&mut self) -> &mut PgConnection {
        &mut self.permit.link.as_mut().expect("a checkout has its connection until it is dropped").connection
    }

    pub fn note(&self, error: &Error) {
        if let Some(link) = &self.permit.link {
            self.pool.note(link, error);
        }
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        if let Some(link) = self.permit.link.take_if(|_| self.in_transaction || self.in_statement) {
            // Closing the socket stops no running statement, and its locks would stay.
            self.pool.server.requests.terminate(link.name);
        }
        if let Some(link) = &mut self.permit.link {
            link.used = Instant::now();
            if link.used - link.shrunk > SHRINKING {
                link.connection.shrink_buffers();
                link.shrunk = link.used;
            }
        }
    }
}
