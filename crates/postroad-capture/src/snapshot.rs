//! Sending the rows that there are when a slot begins.

use std::time::Duration;

use postroad_core::{Result, limits};
use sqlx::Row as _;
use tokio::time::sleep;

use crate::Operation;
use crate::outbox::Outbox;
use crate::rows::{Row, Table, select, selected};
use crate::source::{Source, interrupted, literal};

pub(crate) async fn send(
    source: &mut Source,
    outbox: &mut Outbox<'_>,
    tables: &[Table],
    exported: &str,
    lsn: u64,
) -> Result<()> {
    let (names, ids): (Vec<_>, Vec<_>) =
        tables.iter().map(|table| (table.sql.clone(), table.id.to_string())).unzip();
    source.run("begin isolation level repeatable read read only".into()).await?;
    source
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
    if !source.run(rewritten).await?.is_empty() {
        return Err(interrupted("a table was rewritten as its snapshot began"));
    }
    let follows_others = outbox.tap.sent() > 0;
    for table in tables {
        if follows_others {
            outbox.add(outbox.change(table, Operation::Truncate, &Row::new(), lsn, None))?;
            outbox.stop();
        }
        let table = Table {
            columns: source.columns(table.id).await?,
            id: table.id,
            name: table.name.clone(),
            sql: table.sql.clone(),
        };
        // The rows of its partitions are its own, and those of a table that inherits from it are not.
        let only = source
            .run(format!(
                "select case relkind when 'r' then 'only' else '' end from pg_class where oid = {}",
                table.id
            ))
            .await?;
        let only: String = only.first().and_then(|row| row.try_get(0).ok()).unwrap_or_default();
        source
            .run(format!(
                "declare rows no scroll cursor for select {} from {only} {}",
                select(&table.columns),
                table.sql
            ))
            .await?;
        let mut count = 4;
        loop {
            let (rows, mut largest) = (source.run(format!("fetch {count} from rows")).await?, 1);
            for row in &rows {
                let row = selected(&table.columns, row)?;
                let mut change = outbox.change(&table, Operation::Insert, &row, lsn, None);
                change.row = Some(row);
                largest = outbox.add(change)?.max(largest);
                outbox.stop();
                if outbox.is_full() {
                    flush(source, outbox).await?;
                }
            }
            if rows.len() < count {
                break;
            }
            count = (limits::BATCH_BYTES / largest).clamp(1, (count * 4).min(1_000));
        }
        source.run("close rows".into()).await?;
    }
    flush(source, outbox).await?;
    source.run("commit".into()).await.map(drop)
}

async fn flush(source: &mut Source, outbox: &mut Outbox<'_>) -> Result<()> {
    while !outbox.flush().await? {
        source.end().await?;
        sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}
