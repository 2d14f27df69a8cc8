//! Events, readers and documents. An event gets its position as it commits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use postroad_core::events::{Appending, Head, StoredEvent, Stream, Written};
use postroad_core::readers::{RECORD, ReaderRow};
use postroad_core::store::*;
use postroad_core::{MessageId, Result, Timestamp, limits};
use tokio::sync::Semaphore;

use super::Memory;
use super::messages::{alone, joins_nothing};
use super::overlay::Overlay;
use super::tables::RECORD_BYTES;

#[derive(Debug, Default)]
pub(super) struct EventTables {
    pub head: u64,
    pub streams: BTreeMap<MessageId, Head>,
    pub log: BTreeMap<u64, StoredEvent>,
    /// The position of each event in the log, by stream and version.
    pub positions: BTreeMap<(MessageId, u64), u64>,
    pub ids: BTreeSet<MessageId>,
    pub readers: BTreeMap<(String, i64), ReaderRow>,
    pub reader_locks: BTreeMap<String, Arc<Semaphore>>,
    pub documents: BTreeMap<(Folder, Key), String>,
    /// By their last positions.
    pub segments: BTreeMap<u64, Segment>,
    extents: BTreeMap<(MessageId, u64), (u64, Extent)>,
}

pub(super) fn document_bytes(body: &str) -> usize {
    RECORD_BYTES + body.len()
}

/// As many as fit in a page.
pub(super) fn page<T>(all: impl Iterator<Item = T>, size: impl Fn(&T) -> usize) -> Vec<T> {
    let mut bytes = 0;
    let fits = |item: &T| {
        let before = bytes;
        bytes += size(item);
        before < limits::BATCH_BYTES
    };
    all.take_while(fits).collect()
}

impl EventTables {
    pub fn rows_of(&self, name: &str) -> Vec<ReaderRow> {
        self.readers
            .range((name.into(), RECORD)..=(name.into(), i64::MAX))
            .map(|(_, row)| row.clone())
            .collect()
    }

    fn in_folder<'a>(
        &'a self,
        folder: &'a Folder,
        from: &Key,
    ) -> impl Iterator<Item = (&'a Key, &'a String)> + use<'a> {
        let all = self.documents.range((folder.clone(), from.clone())..);
        all.map_while(move |((within, key), body)| (within == folder).then_some((key, body)))
    }

    fn segment(&self, position: u64) -> Option<&Segment> {
        self.segments
            .range(position..)
            .map(|(_, segment)| segment)
            .next()
            .filter(|segment| segment.first <= position)
    }
}

#[async_trait]
impl Events for Memory {
    async fn append(
        &self,
        appends: &[Appending],
        within: Option<&mut AnyConnection>,
    ) -> Result<Vec<Written>> {
        alone(within)?;
        self.call(|tables| {
            let mut overlay = Overlay::default();
            let written = overlay.append(tables, appends)?;
            overlay.check(tables)?;
            overlay.write(tables);
            Ok(written)
        })
        .await
    }

    async fn borrow<'c>(&self, _: &'c mut AnyConnection) -> Result<Box<dyn Borrowed + 'c>> {
        Err(joins_nothing())
    }

    async fn place_events(&self) -> Result<Tip> {
        self.call(|tables| {
            let records = tables.events.readers.values().filter(|row| row.part == RECORD);
            Ok(Tip {
                head: tables.events.head,
                orders: records.map(|row| row.version).sum(),
                ..Tip::default()
            })
        })
        .await
    }

    async fn log(&self, after: u64, limit: usize) -> Result<LogPage> {
        self.call(|tables| {
            let range = tables.events.log.range(after.saturating_add(1)..);
            let events = range.take_while(|(position, _)| **position - after <= limit as u64);
            let events = page(events.map(|(_, event)| event.clone()), |event| event.fact.size());
            Ok(LogPage { events, era: None })
        })
        .await
    }

    async fn stream(&self, stream: &Stream, after: u64, limit: usize) -> Result<StreamPage> {
        self.call(|tables| Ok(Overlay::default().stream(&tables.events, stream, after, limit))).await
    }

    async fn time_of(&self, position: u64) -> Result<Option<Timestamp>> {
        self.call(|tables| {
            let archived = tables.events.segment(position).map(|segment| segment.began);
            Ok(tables.events.log.get(&position).map(|event| event.at).or(archived))
        })
        .await
    }

    async fn readers(&self, name: Option<&str>) -> Result<Vec<ReaderRow>> {
        let all = |tables: &EventTables| tables.readers.values().cloned().collect();
        self.call(|tables| Ok(name.map_or_else(|| all(&tables.events), |name| tables.events.rows_of(name))))
            .await
    }

    async fn documents(&self, folder: &Folder, from: &Key, limit: usize) -> Result<Vec<(Key, String)>> {
        self.call(|tables| {
            let all = tables
                .events
                .in_folder(folder, from)
                .take(limit)
                .map(|(key, body)| (key.clone(), body.clone()));
            Ok(page(all, |(_, body)| body.len()))
        })
        .await
    }

    async fn document(&self, folder: &Folder, key: &Key) -> Result<(Option<String>, Option<Era>)> {
        let place = (folder.clone(), key.clone());
        self.call(|tables| Ok((tables.events.documents.get(&place).cloned(), None))).await
    }

    async fn clear(&self, folder: &Folder, limit: usize) -> Result<usize> {
        self.call(|tables| {
            let all = tables.events.in_folder(folder, &Key::default()).take(limit);
            let places = Vec::from_iter(all.map(|(key, _)| (folder.clone(), key.clone())));
            for place in &places {
                tables.used -= tables.events.documents.remove(place).map_or(0, |body| document_bytes(&body));
            }
            Ok(places.len())
        })
        .await
    }

    async fn segment(&self, position: Option<u64>) -> Result<Option<Segment>> {
        self.call(|tables| {
            let latest = tables.events.segments.values().next_back();
            Ok(position.map_or(latest, |position| tables.events.segment(position)).cloned())
        })
        .await
    }

    async fn extent(&self, stream: &Stream, after: u64) -> Result<Option<Piece>> {
        self.call(|tables| {
            let (id, EventTables { extents, segments, .. }) = (stream.id(), &tables.events);
            let next = extents.range((id, after.saturating_add(1))..=(id, u64::MAX)).next();
            Ok(next.and_then(|(_, (last, Extent { bytes, checksum, .. }))| {
                Some(Piece { bytes: bytes.clone(), checksum: *checksum, ..segments.get(last)?.whole.clone() })
            }))
        })
        .await
    }

    async fn archive(&self, segment: &Segment, extents: &[Extent], _: Option<Era>) -> Result<bool> {
        self.call(|tables| {
            let (events, positions) = (&mut tables.events, segment.first..=segment.last);
            if !positions.clone().all(|position| events.log.contains_key(&position)) {
                return Ok(false);
            }
            for event in positions.filter_map(|position| events.log.remove(&position)) {
                events.positions.remove(&(event.stream.id(), event.version));
                tables.used -= event.fact.size();
            }
            events.segments.insert(segment.last, segment.clone());
            events.extents.extend(extents.iter().map(|x| ((x.stream, x.version), (segment.last, x.clone()))));
            Ok(true)
        })
        .await
    }

    async fn relocate(&self, from: &str, to: &str) -> Result<usize> {
        self.call(|tables| {
            let moved = tables.events.segments.values_mut().filter(|segment| segment.whole.location == from);
            Ok(moved.fold(0, |count, segment| {
                segment.whole.location = to.into();
                count + 1
            }))
        })
        .await
    }
}
