//! Counting, listing and repairing.

use std::collections::BTreeMap;

use async_trait::async_trait;
use postroad_core::store::*;
use postroad_core::{Address, Lane, Notice, Result, Timestamp};

use super::{
    Access, CARRIED, MEMBERS, PICKED, Param, Session, SqlStore, bind, holds, params, picked, sends,
    stored_columns,
};

fn table(shelf: Shelf) -> &'static str {
    match shelf {
        Shelf::Queued => "messages",
        Shelf::Timers => "timers",
        Shelf::Dead => "dead_letters",
    }
}

/// A condition with only the parts that the filter sets, so that each kind of filter gets its own plan.
fn condition<'a>(filter: &'a Filter, time: &str) -> (String, Vec<Param<'a>>) {
    let parts = [
        ("queue =".to_owned(), filter.queue.as_deref().map(Param::from)),
        ("type =".to_owned(), filter.name.as_deref().map(Param::from)),
        ("id =".to_owned(), filter.id.map(Param::from)),
        (format!("{time} >="), filter.since.map(Param::from)),
        ("seq <=".to_owned(), filter.through.map(Param::from)),
    ];
    let (mut sql, mut params) = ("true".to_owned(), Vec::new());
    for (test, param) in parts.into_iter().filter_map(|(test, param)| Some((test, param?))) {
        sql.push_str(&format!(" and m.{test} {}", bind(&mut params, param)));
    }
    (sql, params)
}

fn shelf_condition(shelf: Shelf, filter: &Filter) -> (String, Vec<Param<'_>>) {
    condition(filter, if shelf == Shelf::Dead { "due" } else { "sent_at" })
}

fn claimed() -> String {
    format!("(m.owner is not null and m.owner in {MEMBERS})")
}

#[async_trait]
impl Inspection for SqlStore {
    async fn depths(&self) -> Result<Vec<Depth>> {
        // One statement, so that a message on the move is counted once.
        let sql = format!(
            "select queue, state, count(*), min(due), postroad.now() from (
                 select queue, due, case when {} then 1 when lane < 0 and due > postroad.now() then 2 else 0 end as state
                 from postroad.messages m
                 union all select queue, due, 2 from postroad.timers
                 union all select queue, due, 3 from postroad.dead_letters
                 union all select name, null, case when paused then 4 else 5 end from postroad.queues
             ) every group by queue, state",
            claimed()
        );
        let mut depths = BTreeMap::<String, Depth>::new();
        let rows: Vec<(String, i64, u64, Option<Timestamp>, Timestamp)> =
            self.query(Access::Read, &sql, &[]).await?;
        for (queue, state, count, oldest, now) in rows {
            let depth = depths.entry(queue.clone()).or_insert(Depth { queue, ..Depth::default() });
            match state {
                0 => (depth.ready, depth.oldest_ready) = (count, now.since(oldest.unwrap_or(now))),
                1 => depth.claimed = count,
                2 => depth.scheduled = count,
                3 => depth.dead = count,
                _ => depth.paused = state == 4,
            }
        }
        let sql = "select slot, count(*) from postroad.holds where until is null group by slot";
        let blocked: BTreeMap<Lane, u64> = self.query(Access::Read, sql, &[]).await?.into_iter().collect();
        for depth in depths.values_mut() {
            depth.blocked_keys = Lane::slots(&depth.queue).filter_map(|slot| blocked.get(&slot)).sum();
        }
        Ok(depths.into_values().collect())
    }

    async fn awaited(&self) -> Result<Vec<Address>> {
        let sql = "with recursive fronts (lane) as (
                       select min(lane) from postroad.messages where lane >= 0
                       union all
                       select (select min(lane) from postroad.messages m where m.lane > f.lane)
                       from fronts f where f.lane is not null
                   )
                   select distinct queue, subscription, type from (
                       select lane from fronts
                       union all select min(lane) from postroad.holds where needs is not null group by needs
                   ) l join postroad.messages m
                   on m.lane = l.lane and m.seq = (select min(seq) from postroad.messages f where f.lane = l.lane)";
        let mut addresses = self.query(Access::Read, sql, &[]).await?;
        addresses.sort();
        Ok(addresses)
    }

    async fn outlook(&self, lanes: &[Lane]) -> Result<Outlook> {
        let sql = "select
            exists (select 1 from unnest($1) as value where (
                select lane from postroad.messages where lane between value and value + 4095 order by lane limit 1
            ) is not null)
            or exists (select 1 from postroad.holds where slot = any($1) and until <= postroad.now())
            or exists (select 1 from postroad.holds where slot = any($1) and needs is not null and needs = any($1))
            or exists (select 1 from postroad.timers where due <= postroad.now() and (lane & -4096) = any($1)),
            exists (select 1 from unnest($1) as value where (
                select lane from postroad.timers where ran and lane between value and value + 4095 order by lane limit 1
            ) is not null),
            (select min(due) from postroad.timers where due > postroad.now()),
            (select min(until) from postroad.holds where slot = any($1) and until > postroad.now()),
            postroad.now()";
        let rows: Vec<(bool, bool, Option<Timestamp>, Option<Timestamp>, Timestamp)> =
            self.query(Access::Read, sql, params![lanes]).await?;
        let (busy, retries, timer, hold, now) = rows.first().copied().unwrap_or_default();
        let next = timer.into_iter().chain(hold).min().map(|due| due.since(now));
        Ok(Outlook { busy, retrying: retries || hold.is_some(), next })
    }

    async fn list(&self, shelf: Shelf, filter: &Filter, after: i64, limit: usize) -> Result<Vec<Entry>> {
        let (claimed, state) = match shelf {
            Shelf::Queued => (claimed(), "m.lane < 0, m.ran, m.crashes, m.alone"),
            Shelf::Timers => ("false".into(), "false, m.ran, 0, 0"),
            Shelf::Dead => ("false".into(), "m.held_seq is not null, m.ran, 0, 0"),
        };
        let (condition, mut params) = shelf_condition(shelf, filter);
        let sql = format!(
            "select {claimed}, {} from postroad.{} m where {condition} and m.seq > {} order by m.seq limit {}",
            stored_columns(state, limit == 1),
            table(shelf),
            bind(&mut params, after),
            bind(&mut params, limit)
        );
        let rows = self.query::<(bool, Stored)>(Access::Read, &sql, &params).await?;
        Ok(rows
            .into_iter()
            .map(|(claimed, message)| Entry { position: message.seq, message, claimed })
            .collect())
    }

    async fn count(&self, shelf: Shelf, filter: &Filter) -> Result<Tally> {
        let (condition, params) = shelf_condition(shelf, filter);
        let sql = format!(
            "select count(*), coalesce(max(seq), 0) from postroad.{} m where {condition}",
            table(shelf)
        );
        let (count, last_position) = self.query(Access::Read, &sql, &params).await?.pop().unwrap_or_default();
        Ok(Tally { count, last_position })
    }

    async fn purge(&self, shelf: Shelf, filter: &Filter, limit: usize) -> Result<usize> {
        let (mut condition, mut params) = shelf_condition(shelf, filter);
        if filter.name.is_none() {
            condition.push_str(&format!(
                r#" and not (coalesce(meta, '') like '%"to":{{"instance":%' and (type = {} or meta like '%}},"timer":%'))"#,
                bind(&mut params, Notice::NAME)
            ));
        }
        let (unclaimed, holding) = match shelf {
            Shelf::Queued => (format!("not {}", claimed()), "case when lane < 0 then lane end"),
            Shelf::Timers => ("true".into(), "case when false then lane end"),
            Shelf::Dead => ("true".into(), "case when held_seq is not null then key_lane end"),
        };
        let sql = format!(
            "select lane, seq, {holding} from postroad.{} m where {condition} and {unclaimed} limit {} for update",
            table(shelf),
            bind(&mut params, limit)
        );
        let mut session = self.driver.session(Access::Patient).await?;
        let (mut lanes, mut keys) = (BTreeMap::<Lane, Vec<i64>>::new(), Vec::new());
        for (lane, seq, key) in session.query::<(_, _, Option<Lane>)>(&sql, &params).await? {
            lanes.entry(lane).or_default().push(seq);
            keys.extend(key);
        }
        let mut purged = 0;
        for (lane, seqs) in lanes {
            purged += sends::remove(&mut *session, table(shelf), PICKED, &picked(lane, seqs, &[]), "purged")
                .await?;
        }
        if shelf == Shelf::Dead {
            let_go(&mut *session, &keys, None).await?;
        } else {
            holds::look_again(&mut *session, &keys).await?;
        }
        session.finish(None).await?;
        Ok(purged)
    }

    async fn replay(&self, filter: &Filter, limit: usize) -> Result<usize> {
        let (condition, mut params) = shelf_condition(Shelf::Dead, filter);
        let sql = format!(
            "select seq, held_seq, key_lane from postroad.dead_letters m where {condition}
             order by seq limit {} for update",
            bind(&mut params, limit)
        );
        let mut session = self.driver.session(Access::Patient).await?;
        let dead = session.query(&sql, &params).await?;
        let count = put_back(&mut *session, dead).await?;
        session.finish(None).await?;
        Ok(count)
    }

    async fn removals(&self, filter: &Filter, limit: usize) -> Result<Vec<Removal>> {
        let (condition, mut params) = condition(filter, "due");
        let sql = format!(
            "select due, reason, id, queue, type from postroad.removals m where {condition}
             order by seq desc limit {}",
            bind(&mut params, limit)
        );
        let rows = self.query(Access::Read, &sql, &params).await?;
        Ok(rows
            .into_iter()
            .map(|(at, reason, id, queue, name)| Removal { at, reason, id, queue, name })
            .collect())
    }

    async fn set_paused(&self, queue: &str, paused: bool) -> Result<()> {
        let sql = "insert into postroad.queues (name, paused) values ($1, $2)
                   on conflict (name) do update set paused = excluded.paused";
        self.execute(sql, params![queue, paused]).await.map(drop)
    }

    async fn subscriptions(&self) -> Result<Vec<Subscription>> {
        let sql = "select queue, name, type, retired from postroad.subscriptions order by rank";
        Ok(crate::copies::subscriptions(self.query(Access::Read, sql, &[]).await?))
    }

    async fn retire(&self, subscription: &str, name: Option<&str>) -> Result<bool> {
        let sql =
            "update postroad.subscriptions set retired = true where name = $1 and type = coalesce($2, type)";
        Ok(self.execute(sql, params![subscription, name]).await? > 0)
    }
}

/// Replays locked dead letters, each given by its `seq`, `held_seq` and `key_lane`.
pub(super) async fn put_back(
    session: &mut (dyn Session + '_),
    dead: Vec<(i64, Option<i64>, Option<Lane>)>,
) -> Result<usize> {
    if dead.is_empty() {
        return Ok(0);
    }
    let seqs: Vec<_> = dead.iter().map(|(seq, ..)| *seq).collect();
    let keys: Vec<_> = dead.iter().filter_map(|(_, held_seq, key)| held_seq.and(*key)).collect();
    let_go(session, &keys, dead.iter().filter_map(|(_, held_seq, _)| *held_seq).min()).await?;
    for (columns, values, held) in [("lane, seq", "key_lane, held_seq", "not null"), ("lane", "lane", "null")]
    {
        let sql = format!(
            "insert into postroad.messages ({columns}, due, errors, ran, {CARRIED})
                 select {values}, postroad.now(), errors, true, {CARRIED} from postroad.dead_letters
                 where seq = any($1) and held_seq is {held} order by seq"
        );
        session.execute(&sql, params![seqs.clone()]).await?;
    }
    // A caller that asks again should wait for the new answer, not get the old failure.
    let sql =
        "delete from postroad.replies where id in (select id from postroad.dead_letters where seq = any($1))";
    session.execute(sql, params![seqs.clone()]).await?;
    session.execute("delete from postroad.dead_letters where seq = any($1)", params![seqs]).await
}

/// Makes due the keys that dead letters held, with room for messages from `floor` on.
async fn let_go(session: &mut (dyn Session + '_), keys: &[Lane], floor: Option<i64>) -> Result<()> {
    let sql = "update postroad.holds set until = postroad.now(), floor = least(floor, coalesce($2, floor))
               where lane = any($1)";
    session.execute(sql, params![keys, floor]).await.map(drop)
}
