//! Timers, expiry of records, and the clock.

use std::time::Duration;

use async_trait::async_trait;
use postroad_core::store::*;
use postroad_core::{Result, Timestamp, faults, limits};

use super::{Access, CARRIED, Session, SqlStore, params};

const NEXT: &str = "select (select min(due) from postroad.timers), postroad.now()";
/// How long a timer that could not be moved waits for its next try.
const PUT_OFF: Duration = Duration::from_secs(60);

fn wait((due, now): (Option<Timestamp>, Timestamp)) -> Option<Duration> {
    due.map(|due| due.since(now))
}

impl SqlStore {
    async fn fire_batch(&self, limit: usize) -> Result<Fired> {
        let mut session = self.driver.session(Access::Write).await?;
        // One node at a time, so that timers enter a queue in the order of their times.
        let alone = session.one(&format!("select {}", self.driver.dialect().lock_timers), &[]).await?;
        let (count, late) = if alone { fire(&mut *session, limit).await? } else { Default::default() };
        let next = wait(session.one(NEXT, &[]).await?);
        session.finish(None).await?;
        Ok(Fired { count, late, next })
    }
}

#[async_trait]
impl Upkeep for SqlStore {
    fn kind(&self) -> StoreKind {
        self.driver.dialect().kind
    }

    fn poll_interval(&self) -> Duration {
        self.driver.poll_interval()
    }

    async fn now(&self) -> Result<Timestamp> {
        Ok(self.query(Access::Read, "select postroad.now()", &[]).await?.pop().unwrap_or_default())
    }

    async fn shift_clock(&self, micros: i64) -> Result<()> {
        self.driver.shift_clock(micros).await
    }

    async fn fire(&self, mut limit: usize) -> Result<Fired> {
        let next = self.query(Access::Read, NEXT, &[]).await?.pop().and_then(wait);
        if next != Some(Duration::ZERO) {
            return Ok(Fired { next, ..Fired::default() });
        }
        loop {
            match self.fire_batch(limit).await {
                Err(error) if error.is(faults::STORE_REFUSED) && limit > 1 => limit /= 2,
                Err(error) if error.is(faults::STORE_REFUSED) => {
                    // The oldest is the one that the database refuses. It steps back, and the others go on.
                    let sql = "update postroad.timers set due = $1
                               where seq = (select seq from postroad.timers order by due, seq limit 1)";
                    self.execute(sql, params![self.now().await?.plus(PUT_OFF)]).await?;
                    return Err(error);
                }
                result => return result,
            }
        }
    }

    async fn sweep(&self, limit: usize) -> Result<usize> {
        let now = self.now().await?;
        let mut most = self.sweep_instances(now, limit).await?.max(self.sweep_nodes(now, limit).await?);
        for (table, key, time, before) in [
            ("correlations", "id", "until", now),
            ("parked", "seq", "until", now),
            ("seen", "id", "until", now),
            ("replies", "id", "until", now),
            ("removals", "seq", "due", now.minus(REMOVAL_RETENTION)),
        ] {
            // As an array, or the planner may scan the whole table and run the subquery for each row.
            let sql = format!(
                "delete from postroad.{table} where {key} = any(array(
                     select {key} from postroad.{table} where {time} <= $1 order by {time} limit $2
                     for update skip locked
                 ))"
            );
            most = most.max(self.execute(&sql, params![before, limit]).await?);
        }
        Ok(most)
    }

    async fn pinned_by(&self, age: Duration) -> Result<Option<String>> {
        self.driver.pinned_by(age).await
    }

    async fn pending_migrations(&self) -> Result<Vec<i64>> {
        Ok(self.pending().await?.iter().map(|migration| migration.version).collect())
    }

    async fn migrate(&self, to: Option<i64>) -> Result<(i64, i64)> {
        self.migrate_to(to).await
    }

    async fn migration_script(&self) -> Result<String> {
        self.script().await
    }

    async fn close(&self) {
        self.driver.close().await;
    }
}

async fn fire(session: &mut (dyn Session + '_), limit: usize) -> Result<(usize, Duration)> {
    let sql = "select seq, due, postroad.now(), coalesce(octet_length(body), octet_length(bytes), 0)
               from postroad.timers where due <= postroad.now() order by due, seq limit $1 for update skip locked";
    let due: Vec<(i64, Timestamp, Timestamp, usize)> = session.query(sql, params![limit]).await?;
    let late = due.first().map(|(_, due, now, _)| now.since(*due)).unwrap_or_default();
    let mut bytes = 0;
    let fitting = due.iter().take_while(|(.., size)| {
        bytes += size;
        bytes - size < limits::BATCH_BYTES
    });
    let seqs: Vec<_> = fitting.map(|(seq, ..)| *seq).collect();
    Ok((enqueue(session, seqs, "due, seq").await?, late))
}

/// Moves locked timers into their queues, in this order.
pub(super) async fn enqueue(session: &mut (dyn Session + '_), seqs: Vec<i64>, order: &str) -> Result<usize> {
    let columns = format!("lane, expires, attempts, errors, ran, {CARRIED}");
    let sql = format!(
        "insert into postroad.messages (due, {columns})
         select least(due, postroad.now()), {columns} from postroad.timers where seq = any($1) order by {order}"
    );
    session.execute(&sql, params![seqs.clone()]).await?;
    session.execute("delete from postroad.timers where seq = any($1)", params![seqs]).await
}
