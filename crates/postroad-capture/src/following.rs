//! Following the source's log.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use pg_walstream::{LogicalReplicationMessage as Logged, TupleData};
use postroad_core::{Result, after};
use postroad_engine::Tap;
use tokio::time::{Instant, sleep, timeout_at};

use crate::outbox::Outbox;
use crate::replication::{Frame, Replication};
use crate::rows::{Column, Row, Table, select, selected};
use crate::session::gone;
use crate::source::{PATIENCE, Source, interrupted, literal, quoted, refused};
use crate::{Change, Operation};

/// How long a change waits for others to be committed with.
const LINGER: Duration = Duration::from_millis(5);
/// With no change to send, the position is stored at each pulse, and whenever the log has grown by this much.
const STRIDE: u64 = 16 << 20;
/// From 1970 to PostgreSQL's 2000, in microseconds.
const EPOCH: i64 = 946_684_800_000_000;

struct Transaction {
    id: u32,
    commit: u64,
    time: String,
    /// How many of its changes have come. They may all have one position in the log, as those of a `COPY` do.
    changes: u64,
}

struct Follower<'a> {
    source: Source,
    outbox: Outbox<'a>,
    /// As the log last described them.
    tables: BTreeMap<u32, Table>,
    transaction: Option<Transaction>,
}

pub(crate) async fn follow(
    source: Source,
    mut replication: Replication,
    outbox: Outbox<'_>,
    wanted: &[Table],
) -> Result<Infallible> {
    let mut follower = Follower { source, outbox, tables: BTreeMap::new(), transaction: None };
    let (mut pulse, mut heard, mut due) = (Instant::now(), Instant::now(), None);
    loop {
        let mut is_urgent = false;
        if let Ok(frame) = timeout_at(due.unwrap_or(pulse), replication.next()).await {
            heard = Instant::now();
            match frame? {
                Frame::Data(logged) => follower.take(*logged).await?,
                Frame::Keepalive { end, wants_reply } => {
                    let position = &mut follower.outbox.position;
                    position.lsn = position.lsn.max(if follower.transaction.is_none() { end } else { 0 });
                    is_urgent = wants_reply || position.lsn > follower.outbox.stored_lsn() + STRIDE;
                }
            }
        }
        let (Follower { source, outbox, .. }, now) = (&mut follower, Instant::now());
        due = due.or((!outbox.is_empty()).then(|| now + LINGER));
        let is_pulse = now >= pulse;
        if is_pulse {
            if now - heard > PATIENCE {
                return Err(interrupted(format!("it has sent nothing for {PATIENCE:?}")));
            }
            let mut tables = Vec::new();
            for table in wanted {
                tables.push(source.table(&table.sql).await?);
            }
            // The next attempt knows what to do about it.
            if let Some(why) = gone(source, &outbox.position, &outbox.position.system, &tables).await? {
                return Err(interrupted(why));
            }
            outbox.position.held = source.slot(&outbox.position.slot).await?.map_or(0, |slot| slot.held);
            pulse = after(Tap::PULSE);
        }
        if is_pulse || is_urgent || outbox.is_full() || due.is_some_and(|due| now >= due) {
            while !outbox.flush().await? {
                sleep(Duration::from_millis(200)).await;
                replication.confirm(outbox.stored_lsn(), false).await?;
                heard = Instant::now();
                outbox.look_at(source).await?;
            }
            replication.confirm(outbox.stored_lsn(), is_pulse).await?;
            due = None;
        }
    }
}

/// A tuple's values, and the columns that it lacks since they have not changed. With `keys`, only those count.
fn read(table: &Table, tuple: &TupleData, keys: bool) -> Result<(Row, Vec<String>)> {
    let (mut row, mut unchanged) = (Row::new(), Vec::new());
    for (column, data) in
        table.columns.iter().zip(&tuple.columns).filter(|(column, _)| column.is_key || !keys)
    {
        if data.is_unchanged() {
            unchanged.push(column.name.clone());
        } else {
            row.insert(column.name.clone(), column.value((!data.is_null()).then(|| data.as_bytes()))?);
        }
    }
    Ok((row, unchanged))
}

impl Follower<'_> {
    async fn take(&mut self, logged: Logged) -> Result<()> {
        let position = &mut self.outbox.position;
        match logged {
            Logged::Begin { final_lsn, timestamp, xid } => {
                let time =
                    jiff::Timestamp::from_microsecond(timestamp.saturating_add(EPOCH)).unwrap_or_default();
                self.transaction =
                    Some(Transaction { id: xid, commit: final_lsn, time: time.to_string(), changes: 0 });
            }
            Logged::Commit { commit_lsn, end_lsn, .. } => {
                position.lsn = position.lsn.max(end_lsn);
                position.partial = position.partial.filter(|(commit, _)| *commit > commit_lsn);
                self.transaction = None;
            }
            Logged::Relation { relation_id, namespace, relation_name, replica_identity, columns } => {
                let column = |logged: &pg_walstream::ColumnInfo| Column {
                    name: logged.name.to_string(),
                    kind: logged.type_id,
                    is_key: logged.is_key(),
                };
                let mut table =
                    Table::new(relation_id, &namespace, &relation_name, columns.iter().map(column).collect());
                // Under a full identity the log calls every column a key.
                if replica_identity == b'f' {
                    table.take_keys(&self.source.columns(relation_id).await?);
                }
                self.tables.insert(relation_id, table);
            }
            Logged::Insert { .. }
            | Logged::Update { .. }
            | Logged::Delete { .. }
            | Logged::Truncate { .. } => {
                let transaction = self
                    .transaction
                    .as_mut()
                    .ok_or_else(|| refused("the source sent a change outside a transaction"))?;
                transaction.changes += 1;
                let reached = (transaction.commit, transaction.changes);
                if reached.0 >= position.lsn && position.partial.is_none_or(|sent| reached > sent) {
                    for change in self.changes(logged).await? {
                        self.outbox.add(change)?;
                    }
                    self.outbox.position.partial = Some(reached);
                    self.outbox.stop();
                }
            }
            _ => {}
        }
        Ok(())
    }

    async fn changes(&mut self, logged: Logged) -> Result<Vec<Change>> {
        let Self { source, outbox, tables, transaction } = self;
        let table = |id: &u32| {
            tables
                .get(id)
                .ok_or_else(|| refused("the source sent a change to a table that it has not described"))
        };
        let (lsn, time) =
            transaction.as_ref().map_or((0, ""), |transaction| (transaction.commit, &*transaction.time));
        let change = |table, operation, row: &Row| outbox.change(table, operation, row, lsn, Some(time));
        Ok(match &logged {
            Logged::Insert { relation_id, tuple } => {
                let table = table(relation_id)?;
                let (row, _) = read(table, tuple, false)?;
                vec![Change { row: Some(row.clone()), ..change(table, Operation::Insert, &row) }]
            }
            Logged::Delete { relation_id, old_tuple, key_type } => {
                let (table, is_whole) = (table(relation_id)?, *key_type == 'O');
                let (old, _) = read(table, old_tuple, !is_whole)?;
                vec![Change { old: is_whole.then(|| old.clone()), ..change(table, Operation::Delete, &old) }]
            }
            Logged::Update { relation_id, old_tuple, new_tuple, key_type } => {
                let (table, is_whole) = (table(relation_id)?, *key_type == Some('O'));
                let (mut row, mut unchanged) = read(table, new_tuple, false)?;
                let old = old_tuple
                    .as_ref()
                    .map(|old| read(table, old, !is_whole))
                    .transpose()?
                    .map(|(old, _)| old);
                unchanged.retain(|name| {
                    old.as_ref()
                        .and_then(|old| old.get(name))
                        .map(|value| row.insert(name.clone(), value.clone()))
                        .is_none()
                });
                match old.as_ref().filter(|old| table.key(old) != table.key(&row)) {
                    None => vec![Change {
                        old: old.filter(|_| is_whole),
                        unchanged,
                        row: Some(row.clone()),
                        ..change(table, Operation::Update, &row)
                    }],
                    // The two keys have an order each, so it is two changes.
                    Some(old) => {
                        let removal = Change {
                            old: is_whole.then(|| old.clone()),
                            ..change(table, Operation::Delete, old)
                        };
                        if let Some(transaction) = transaction.as_ref().filter(|_| !unchanged.is_empty()) {
                            source.await_commit(transaction.id).await?;
                            row.extend(look_up(source, table, &row, &unchanged).await?);
                        }
                        unchanged.retain(|name| !row.contains_key(name));
                        vec![
                            removal,
                            Change {
                                omitted: unchanged,
                                row: Some(row.clone()),
                                ..change(table, Operation::Insert, &row)
                            },
                        ]
                    }
                }
            }
            Logged::Truncate { relation_ids, .. } => relation_ids
                .iter()
                .map(|id| Ok(change(table(id)?, Operation::Truncate, &Row::new())))
                .collect::<Result<_>>()?,
            _ => Vec::new(),
        })
    }
}

/// The present values of some columns of a row, if it is still there. Any change to them since is yet to be sent.
async fn look_up(source: &mut Source, table: &Table, row: &Row, names: &[String]) -> Result<Row> {
    let columns = Vec::from_iter(table.columns.iter().filter(|column| names.contains(&column.name)));
    let equals = |(name, value): (String, serde_json::Value)| {
        format!(
            "{} = {}",
            quoted(&name),
            literal(&value.as_str().map_or_else(|| value.to_string(), Into::into))
        )
    };
    let key = Vec::from_iter(table.key(row).into_iter().map(equals)).join(" and ");
    match source
        .run(format!("select {} from {} where {key} limit 1", select(columns.iter().copied()), table.sql))
        .await
    {
        Ok(found) => found.first().map_or(Ok(Row::new()), |found| selected(columns, found)),
        // The table has changed its shape since, or may not be read.
        Err(error) if error.is(postroad_core::faults::CAPTURE_REFUSED) => Ok(Row::new()),
        Err(error) => Err(error),
    }
}
