//! The floor: bare SQL doing what a scenario needs, with no framework, on held connections.

use std::sync::Arc;
use std::time::{Duration, Instant};

use postroad_core::store::{SharedStore, Transaction};
use postroad_core::{Entropy, MessageId, Monitor};
use postroad_stores::Scratch;
use sqlx::{AssertSqlSafe, PgConnection, Row};
use tokio::task::JoinSet;

use super::events::place;
use super::scenarios::{SENDERS, check, sql};
use super::{Result, Scenario, TRANSACTIONS, per_second};

const PAGE: usize = 1_000;
const BODY: &str = "jsonb_build_object('n', n, 'pad', repeat('x', 100))";

fn connection(held: &mut dyn Transaction) -> Result<&mut PgConnection> {
    Ok(held.connection().downcast_mut().ok_or("the store is not PostgreSQL")?)
}

/// Its connection, outside any transaction.
pub(super) async fn direct(held: &mut dyn Transaction) -> Result<&mut PgConnection> {
    // There the connection keeps our name only if no pooler is in the way.
    let (sql, connection) =
        ("rollback; select current_setting('application_name') ^@ 'postroad:'", connection(held)?);
    if !sqlx::raw_sql(sql).fetch_one(&mut *connection).await?.try_get::<bool, _>(0)? {
        return Err("these options need a direct connection, with no pooler".into());
    }
    Ok(connection)
}

/// Messages a second.
pub(super) async fn run(scenario: Scenario, scratch: &Scratch, messages: usize) -> Result<u64> {
    let (store, schema) =
        (postroad_stores::open(scratch.options(), &Monitor::default()).await?, scratch.name());
    if matches!(scenario, Scenario::Append | Scenario::Project) {
        let took = if scenario == Scenario::Append {
            insert(&store, schema, messages).await
        } else {
            scan(&store, schema, messages).await
        };
        store.close().await;
        return Ok(per_second(messages, took?));
    }
    // Its floor has a transaction for each message.
    let messages = if scenario == Scenario::Batch { messages.min(TRANSACTIONS as usize) } else { messages };
    let (table, effects) = (format!("{schema}.bare"), format!("{schema}.bare_effects"));
    let columns = "id bigint generated always as identity primary key, owner int, body jsonb not null";
    sql(&store, &format!("create table {table} ({columns})")).await?;
    sql(&store, &format!("create table {effects} (n bigint)")).await?;
    let backlog = if scenario == Scenario::Send { 0 } else { messages };
    sql(&store, &format!("insert into {table} (body) select {BODY} from generate_series(1, {backlog}) n"))
        .await?;

    let page = format!("id > $1 and id <= $1 + {PAGE}");
    let (clients, step, statements) = match scenario {
        Scenario::Send => {
            (SENDERS, 1, vec![format!("insert into {table} (body) select {BODY} from (values ($1)) v (n)")])
        }
        Scenario::Transactional | Scenario::Batch | Scenario::Saga | Scenario::Workflow => {
            let (insert, delete) = (
                format!("insert into {effects} values ($1)"),
                format!("delete from {table} where id = $1 + 1"),
            );
            (SENDERS, 1, vec!["begin".into(), insert, delete, "commit".into()])
        }
        _ => {
            let claim = format!("update {table} set owner = 1 where {page} returning id, body");
            (2, PAGE, vec![claim, format!("delete from {table} where {page} and owner = 1")])
        }
    };
    let statements: Vec<Arc<str>> = statements.into_iter().map(Into::into).collect();
    let mut connections = Vec::new();
    for _ in 0..clients {
        let mut held = store.begin().await?;
        direct(&mut *held).await?;
        connections.push(held);
    }
    sqlx::raw_sql(AssertSqlSafe(format!("vacuum analyze {table}")))
        .execute(connection(&mut *connections[0])?)
        .await?;

    let (mut tasks, started) = (JoinSet::new(), Instant::now());
    for (client, mut held) in connections.into_iter().enumerate() {
        let statements = statements.clone();
        tasks.spawn(async move {
            for first in (client * step..messages).step_by(clients * step) {
                for statement in &statements {
                    sqlx::query(AssertSqlSafe(statement.clone()))
                        .bind(first as i64)
                        .execute(connection(&mut *held)?)
                        .await?;
                }
            }
            Result::Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;
    let took = started.elapsed();
    let left = sql(&store, &format!("select count(*) from {table}")).await?;
    store.close().await;
    if left != Some((messages - backlog) as i64) {
        return Err(format!("the count is wrong: bare SQL left {left:?} rows").into());
    }
    Ok(per_second(messages, took))
}

/// Inserts the rows of events into a table that has their columns and their primary key.
async fn insert(store: &SharedStore, schema: &str, events: usize) -> Result<Duration> {
    sql(store, &format!("create table {schema}.bare (like {schema}.events including defaults, primary key (stream_id, version))")).await?;
    let insert: Arc<str> =
        format!("insert into {schema}.bare (version, at, stream_id, id, stream, type, body) values ($1, now(), $2, $3, $4, 'work', $5)").into();
    let mut connections = Vec::new();
    for _ in 0..SENDERS {
        let mut held = store.begin().await?;
        direct(&mut *held).await?;
        connections.push(held);
    }
    let (mut tasks, started) = (JoinSet::new(), Instant::now());
    for (client, mut held) in connections.into_iter().enumerate() {
        let (insert, entropy) = (insert.clone(), Entropy::default());
        tasks.spawn(async move {
            for n in (client..events).step_by(SENDERS) {
                let ((stream, version), body) =
                    (place(n), format!(r#"{{"n":{n},"pad":"{}"}}"#, "x".repeat(100)));
                let [stream_id, id] =
                    [MessageId::derive(&[&stream]), entropy.message_id()].map(MessageId::uuid);
                let query = sqlx::query(AssertSqlSafe(insert.clone()))
                    .bind(version as i64 + 1)
                    .bind(stream_id)
                    .bind(id);
                query.bind(stream).bind(body).execute(connection(&mut *held)?).await?;
            }
            Result::Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;
    let took = started.elapsed();
    check(
        "bare rows",
        sql(store, &format!("select count(*) from {schema}.bare")).await?.unwrap_or(0) as u64,
        events,
    )?;
    Ok(took)
}

/// Reads the events in their order, a batch at a time, and decodes nothing.
async fn scan(store: &SharedStore, schema: &str, events: usize) -> Result<Duration> {
    let select = format!(
        "select position, stream, version, type, body from {schema}.events where position > $1 and position <= $1 + 5000 order by position"
    );
    let (mut held, mut rows) = (store.begin().await?, 0);
    let (connection, started) = (direct(&mut *held).await?, Instant::now());
    for after in (0..events as i64).step_by(5_000) {
        rows += sqlx::query(AssertSqlSafe(&*select)).bind(after).fetch_all(&mut *connection).await?.len();
    }
    check("scanned rows", rows as u64, events).map(|()| started.elapsed())
}
