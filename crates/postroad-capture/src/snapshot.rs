//! Sending the rows that there are when a slot begins. They come on a connection of their own, one at a time.

use std::time::Duration;

use futures_util::TryStreamExt;
use postroad_core::Result;
use tokio::time::sleep;

use crate::Operation;
use crate::outbox::Outbox;
use crate::rows::{Row, Table, select, selected};
use crate::source::{Source, ask, interrupted, literal};

pub(crate) async fn send(
    source: &mut Source,
    outbox: &mut Outbox<'_>,
    tables: &[Table],
    exported: &str,
    lsn: u64,
) -> Result<()> {
    let (names, ids): (Vec<_>, Vec<_>) =
        tables.iter().map(|table| (table.sql.clone(), table.id.to_string())).unzip();
    let mut reader = Source::connect(outbox.capture, &outbox.position.slot).await?;
    reader.run("set idle_in_transaction_session_timeout = 0".into()).await?;
    reader.run("begin isolation level repeatable read read only".into()).await?;
    reader
        .run(format!(
            "set transaction snapshot {}; lock table {} in access share mode",
            literal(exported),
            names.join(", ")
        ))
        .await?;
    // To an older snapshot, a table that has been rewritten looks empty.
    let rewritten = format!(
        "select from unnest(array[{}]::oid[]) t, pg_class c
         where (c.oid = t or c.oid in (select relid from pg_partition_tree(t))) and relfilenode <> pg_relation_filenode(c.oid)",
        ids.join(", ")
    );
    if !reader.run(rewritten).await?.is_empty() {
        return Err(interrupted("a table was rewritten as its snapshot began"));
    }
    let follows_others = outbox.tap.sent() > 0;
    for table in tables {
        if follows_others {
            outbox.add(outbox.change(table, Operation::Truncate, &Row::new(), lsn, None))?;
            outbox.stop();
        }
        let table = reader.table(&table.sql).await?;
        // The rows of its partitions are its own, and those of a table that inherits from it are not.
        let is_parted = !reader
            .run(format!("select from pg_class where oid = {} and relkind = 'p'", table.id))
            .await?
            .is_empty();
        let mut rows = reader.stream(format!(
            "select {} from {} {}",
            select(&table.columns),
            if is_parted { "" } else { "only" },
            table.sql
        ));
        while let Some(row) = ask(rows.try_next()).await? {
            let row = selected(&table.columns, &row)?;
            let mut change = outbox.change(&table, Operation::Insert, &row, lsn, None);
            change.row = Some(row);
            outbox.add(change)?;
            outbox.stop();
            if outbox.is_full() {
                flush(source, outbox).await?;
            }
        }
    }
    reader.run("commit".into()).await?;
    flush(source, outbox).await
}

async fn flush(source: &mut Source, outbox: &mut Outbox<'_>) -> Result<()> {
    loop {
        outbox.look_at(source).await?;
        if outbox.flush().await? {
            return Ok(());
        }
        sleep(Duration::from_millis(200)).await;
    }
}
