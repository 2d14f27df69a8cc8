//! Pages of events. Positions and versions have no gaps, so a page is a range, whatever the query's plan.

use postroad_core::events::{Fact, StoredEvent, Stream};
use postroad_core::store::{LogPage, StreamPage};
use postroad_core::{Result, limits};

use super::int;
use crate::sql::{FromRow, Param, Row, Session, params, statements};

const SIZE: &str =
    "coalesce(octet_length(e.body), octet_length(e.bytes), 0) + coalesce(octet_length(e.meta), 0)";

/// An event, with the size of the payload that it may have come without.
struct Sized(usize, Option<StoredEvent>);

impl FromRow for Sized {
    fn from_row(row: &mut Row) -> Result<Self> {
        let (size, Some(version)) = row.get()? else { return Ok(Self(0, None)) };
        let (position, at, tenant, name, marks) = row.get()?;
        let stream = Stream { tenant, name };
        let (id, name, meta, text, bytes): (_, _, _, Option<Vec<u8>>, _) = row.get()?;
        let fact = Fact { id, name, meta, body: text.or(bytes).unwrap_or_default() };
        Ok(Self(size, Some(StoredEvent { position, stream, version, at, marks, fact })))
    }
}

/// Reads the events that `source` joins in the range `($1, $2]`. Large payloads take a second query, for as many
/// events as fit in a page.
async fn page(
    session: &mut (dyn Session + '_),
    (first, source): (&str, &str),
    more: &[Param<'_>],
    (after, mut limit): (u64, usize),
    order: fn(&StoredEvent) -> u64,
) -> Result<StreamPage> {
    let mut most = limits::INLINE_BYTES;
    loop {
        let payload = ["meta", "body", "bytes"].map(|c| format!("case when {SIZE} <= {most} then e.{c} end"));
        let sql = format!(
            "select {first}, {}, {SIZE}, e.version, e.position, e.at, e.tenant, e.stream, e.marks, e.id, e.type, {}
             from (select 1) one {source}",
            session.dialect().era,
            payload.join(", ")
        );
        let range = params![int(after), int(after.saturating_add(limit as u64))];
        let rows: Vec<(u64, _, Sized)> = session.query(&sql, &[range, more].concat()).await?;
        let (version, era) = rows.first().map_or((0, None), |(version, era, _)| (*version, *era));
        let mut events =
            Vec::from_iter(rows.into_iter().filter_map(|(.., Sized(size, event))| Some((size, event?))));
        events.sort_by_key(|(_, event)| order(event));
        if events.iter().all(|(size, _)| *size <= most) {
            let events = events.into_iter().map(|(_, event)| event).collect();
            return Ok(StreamPage { version, events, era });
        }
        limit = statements(&events, |(size, _)| *size).next().map_or(1, <[_]>::len);
        most = i32::MAX as usize;
    }
}

pub(super) async fn log(session: &mut (dyn Session + '_), after: u64, limit: usize) -> Result<LogPage> {
    let source = ("0", "left join postroad.events e on e.position > $1 and e.position <= $2");
    let page = page(session, source, &[], (after, limit), |event| event.position.unwrap_or(0)).await?;
    Ok(LogPage { events: page.events, era: page.era })
}

pub(super) async fn stream(
    session: &mut (dyn Session + '_),
    stream: &Stream,
    after: u64,
    limit: usize,
) -> Result<StreamPage> {
    let source = "left join postroad.events e on e.stream_id = $3 and e.version > $1 and e.version <= $2";
    let version = "coalesce((select version from postroad.streams where id = $3), 0)";
    page(session, (version, source), params![stream.id()], (after, limit), |event| event.version).await
}
