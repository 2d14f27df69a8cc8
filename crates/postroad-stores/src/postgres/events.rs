//! The statements on events that are PostgreSQL's own.

use std::sync::{Arc, Mutex};

use postroad_core::events::Appending;
use postroad_core::store::{Era, Shadow, Tip};
use postroad_core::{Result, lock};

use super::pool::Pool;
use crate::sql::{Param, columns, params, split_body};

const PLACED_AT_ONCE: i64 = 10_000;

/// Where the last call that was answered left off. An older place is as right, and only slower.
#[derive(Debug, Default)]
pub(super) struct Sequencer(Mutex<(Option<String>, Option<i64>)>);

impl Sequencer {
    pub async fn place(&self, pool: &Arc<Pool>) -> Result<Tip> {
        let (mark, low) = lock(&self.0).clone();
        let sql = "select * from postroad.place($1, $2, $3)";
        let (mark, low, head, orders): (Option<String>, Option<i64>, _, _) =
            pool.query(sql, params![mark.as_deref(), low, PLACED_AT_ONCE]).await?.pop().unwrap_or_default();
        let era = mark.as_deref().and_then(super::wire::era);
        *lock(&self.0) = (mark, low);
        Ok(Tip { head, more: low.is_some(), orders, era })
    }
}

/// An append in one statement, which selects the stream's version and time, and then `also`. It has no row if the
/// stream is not at the expected version, or the era is another.
pub(super) fn append<'a>(append: &'a Appending, also: &str) -> (String, Vec<Param<'a>>) {
    let Appending { stream, expected, era, facts, marks } = append;
    let head = match expected {
        Some(1..) => {
            "update postroad.streams set version = version + $2, at = greatest(at, postroad.now())
             where id = $1 and version = $3 and ($11 is null or $11 = postroad.era())"
        }
        _ => {
            "insert into postroad.streams as s
             select $1, $2, postroad.now() where $11 is null or $11 = postroad.era()
             on conflict (id) do update set version = s.version + $2, at = greatest(s.at, excluded.at)
             where s.version = coalesce($3, s.version)"
        }
    };
    let expected = expected.map(|version| version.try_into().unwrap_or(i64::MAX));
    let mut params = params![
        stream.id(),
        facts.len(),
        expected,
        &*stream.name,
        stream.tenant.as_deref(),
        marks.as_deref()
    ]
    .to_vec();
    let mut rows = facts.iter().map(|fact| {
        [fact.id.into(), (&*fact.name).into(), fact.meta.as_deref().into(), split_body(&fact.body).0.into()]
    });
    let source = if facts.len() == 1 {
        params.extend(rows.next().into_iter().flatten());
        "version, $7, $8, $9, $10 from head"
    } else {
        params.extend(columns(rows));
        "version - $2 + n, id, type, meta, body
         from head, unnest($7, $8, $9, $10) with ordinality as new (id, type, meta, body, n)"
    };
    params.push(era.map(Era::get).into());
    let sql = format!(
        "with head as ({head} returning version, at), stored as (
             insert into postroad.events (stream_id, stream, tenant, marks, at, version, id, type, meta, body)
             select $1, $4, $5, $6, at, {source}
         ) select version, at, {also} from head"
    );
    (sql, params)
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub(super) fn shadow(act: Shadow, id: i64, tables: &[String]) -> String {
    let tables = Vec::from_iter(tables.iter().map(|table| quoted(table))).join(", ");
    format!("select postroad.shadow('{}', {id}, array[{tables}]::text[])", format!("{act:?}").to_lowercase())
}

pub(super) fn refresh(view: &str) -> String {
    format!("select postroad.refresh({})", quoted(view))
}
