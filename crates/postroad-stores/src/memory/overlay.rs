//! What a transaction has done with events. Where a database would lock, it notes what it saw, and its commit
//! fails with `CONFLICT` if that has changed. Only a reader is really locked, against appends that apply to it inline:
//! those change nothing that whoever has it alone would have seen.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use postroad_core::events::{Appending, Head, StoredEvent, Stream, Written, plan};
use postroad_core::readers::{RECORD, ReaderRow};
use postroad_core::store::*;
use postroad_core::{MessageId, Result, faults, lock};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::events::{EventTables, document_bytes, page};
use super::messages::MemoryTransaction;
use super::tables::Tables;

/// How many may share a reader. To have it alone is to take all their places.
const SHARERS: u32 = 1 << 20;
const LOCK_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Overlay {
    held_readers: BTreeMap<String, OwnedSemaphorePermit>,
    seen_streams: BTreeMap<MessageId, u64>,
    seen_readers: BTreeMap<(String, i64), i64>,
    seen_documents: BTreeMap<(Folder, Key), Option<String>>,
    heads: BTreeMap<MessageId, Head>,
    events: Vec<StoredEvent>,
    readers: BTreeMap<(String, i64), Option<ReaderRow>>,
    documents: BTreeMap<(Folder, Key), Option<String>>,
}

impl Overlay {
    fn lock(&mut self, tables: &EventTables, stream: MessageId) -> u64 {
        let head = tables.streams.get(&stream).cloned().unwrap_or_default();
        self.seen_streams.entry(stream).or_insert(head.version);
        self.heads.entry(stream).or_insert(head).version
    }

    pub fn append(&mut self, tables: &Tables, appends: &[Appending]) -> Result<Vec<Written>> {
        let locked = self.seen_streams.clone();
        appends.iter().for_each(|append| _ = self.lock(&tables.events, append.stream.id()));
        let is_seen = |id: &MessageId| {
            tables.events.ids.contains(id) || self.events.iter().any(|own| own.fact.id == *id)
        };
        let (seen, mut heads) =
            (appends.iter().flat_map(Appending::given_ids).filter(is_seen).collect(), self.heads.clone());
        let written = plan(appends, &mut heads, seen, tables.now).inspect_err(|_| {
            // The appender will read them again, and may see more.
            self.heads.retain(|id, _| locked.contains_key(id));
            self.seen_streams = locked;
        })?;
        self.heads = heads;
        self.events.extend(appends.iter().zip(&written).flat_map(|(append, written)| append.events(written)));
        Ok(written)
    }

    pub fn stream(&self, tables: &EventTables, stream: &Stream, after: u64, limit: usize) -> StreamPage {
        let id = stream.id();
        let version = self.heads.get(&id).or(tables.streams.get(&id)).map_or(0, |head| head.version);
        let seen = self.seen_streams.get(&id).copied().unwrap_or(u64::MAX);
        let stored = tables.positions.range((id, after.saturating_add(1))..=(id, u64::MAX));
        let stored = stored
            .filter_map(|(_, position)| tables.log.get(position))
            .take_while(|event| event.version <= seen);
        let own = self.events.iter().filter(|event| event.stream == *stream && event.version > after);
        let all = stored.chain(own).take_while(|event| event.version - after <= limit as u64);
        StreamPage { version, events: page(all.cloned(), |event| event.fact.size()), era: None }
    }

    fn document(&self, tables: &EventTables, place: &(Folder, Key)) -> Option<String> {
        let own = self.documents.get(place).or(self.seen_documents.get(place));
        own.cloned().unwrap_or_else(|| tables.documents.get(place).cloned())
    }

    pub fn check(&self, tables: &Tables) -> Result<()> {
        let EventTables { streams, readers, documents, .. } = &tables.events;
        let stands = self
            .seen_streams
            .iter()
            .all(|(id, seen)| streams.get(id).map_or(0, |head| head.version) == *seen)
            && self
                .seen_readers
                .iter()
                .all(|(id, seen)| readers.get(id).map_or(0, |row| row.version) == *seen)
            && self.seen_documents.iter().all(|(place, seen)| documents.get(place) == seen.as_ref());
        if !stands {
            return Err(faults::CONFLICT.error("another transaction has changed what this one had read"));
        }
        let events = self.events.iter().map(|event| event.fact.size());
        let needed = events.chain(self.documents.values().flatten().map(|body| document_bytes(body))).sum();
        let replaced = self.documents.keys().filter_map(|place| documents.get(place));
        tables.check_room(needed, replaced.map(|body| document_bytes(body)).sum())
    }

    pub fn write(self, Tables { events: tables, used, .. }: &mut Tables) {
        tables.streams.extend(self.heads.into_iter().filter(|(_, head)| head.version > 0));
        for event in self.events {
            tables.head += 1;
            *used += event.fact.size();
            tables.ids.extend(event.fact.id.is_derived().then_some(event.fact.id));
            tables.positions.insert((event.stream.id(), event.version), tables.head);
            tables.log.insert(tables.head, StoredEvent { position: Some(tables.head), ..event });
        }
        for (id, row) in self.readers {
            tables.readers.remove(&id);
            tables.readers.extend(row.map(|row| (id, row)));
        }
        for (place, body) in self.documents {
            *used += body.as_deref().map_or(0, document_bytes);
            *used -= tables.documents.remove(&place).map_or(0, |old| document_bytes(&old));
            tables.documents.extend(body.map(|body| (place, body)));
        }
    }
}

impl MemoryTransaction {
    async fn hold_reader(&mut self, name: &str, places: u32) -> Result<()> {
        if self.overlay.held_readers.contains_key(name) {
            return Ok(());
        }
        let room = {
            let rooms = &mut lock(&self.store.shared.tables).events.reader_locks;
            rooms.retain(|_, room| Arc::strong_count(room) > 1);
            rooms.entry(name.into()).or_insert_with(|| Arc::new(Semaphore::new(SHARERS as usize))).clone()
        };
        let Ok(Ok(held)) = tokio::time::timeout(LOCK_WAIT, room.acquire_many_owned(places)).await else {
            return Err(faults::CONFLICT.error(format!("another transaction keeps {name:?} locked")));
        };
        self.overlay.held_readers.insert(name.into(), held);
        Ok(())
    }
}

#[async_trait]
impl EventWork for MemoryTransaction {
    fn connection(&mut self) -> &mut AnyConnection {
        &mut self.connection
    }

    async fn append(&mut self, appends: &[Appending]) -> Result<Vec<Written>> {
        self.store.call(|tables| self.overlay.append(tables, appends)).await
    }

    async fn tails(&mut self, streams: &[MessageId]) -> Result<Vec<Tail>> {
        let overlay = &mut self.overlay;
        let tails = |Tables { events: tables, .. }: &mut Tables| {
            let tail = |stream: &MessageId| {
                let version = Some(overlay.lock(tables, *stream)).filter(|version| *version > 0)?;
                let own = overlay.events.iter().rfind(|event| event.stream.id() == *stream);
                let last = own.or_else(|| tables.log.get(tables.positions.get(&(*stream, version))?));
                let position =
                    last.map_or(tables.segments.keys().next_back().copied(), |event| event.position);
                Some(Tail { stream: *stream, marks: last.and_then(|event| event.marks.clone()), position })
            };
            Ok(streams.iter().filter_map(tail).collect())
        };
        self.store.call(tails).await
    }

    async fn stream(&mut self, stream: &Stream, after: u64, limit: usize) -> Result<StreamPage> {
        self.store.call(|tables| Ok(self.overlay.stream(&tables.events, stream, after, limit))).await
    }

    async fn lock_reader(&mut self, name: &str, lock: ReaderLock) -> Result<Vec<ReaderRow>> {
        match lock {
            ReaderLock::Inline => self.hold_reader(name, 1).await?,
            ReaderLock::Alone(_) => self.hold_reader(name, SHARERS).await?,
            ReaderLock::Batch(..) => {}
        }
        let rows = self.store.call(|tables| Ok(tables.events.rows_of(name))).await?;
        let seen = &mut self.overlay.seen_readers;
        seen.entry((name.into(), RECORD))
            .or_insert(rows.iter().find(|row| row.part == RECORD).map_or(0, |row| row.version));
        for row in rows.iter().filter(|_| matches!(lock, ReaderLock::Alone(_))) {
            seen.entry((name.into(), row.part)).or_insert(row.version);
        }
        let mut rows = BTreeMap::from_iter(rows.into_iter().map(|row| (row.part, Some(row))));
        let own = self.overlay.readers.range((name.into(), RECORD)..=(name.into(), i64::MAX));
        rows.extend(own.map(|((_, part), row)| (*part, row.clone())));
        Ok(rows.into_values().flatten().collect())
    }

    async fn put_reader(&mut self, rows: &[ReaderRow]) -> Result<bool> {
        let overlay = &mut self.overlay;
        let put = |tables: &mut Tables| {
            Ok(rows.iter().all(|row| {
                let id = (row.name.clone(), row.part);
                let stored = tables.events.readers.get(&id).map_or(0, |stored| stored.version);
                let own = overlay.readers.get(&id).map(|own| own.as_ref().map_or(0, |own| own.version));
                overlay.seen_readers.entry(id.clone()).or_insert(stored);
                let stands = own.unwrap_or(stored) == row.version;
                overlay.readers.extend(
                    stands.then(|| (id, Some(ReaderRow { version: row.version + 1, ..row.clone() }))),
                );
                stands
            }))
        };
        self.store.call(put).await
    }

    async fn remove_reader(&mut self, name: &str) -> Result<()> {
        let rows = self.store.call(|tables| Ok(tables.events.rows_of(name))).await?;
        self.overlay.readers.extend(rows.into_iter().map(|row| ((row.name, row.part), None)));
        Ok(())
    }

    async fn documents(&mut self, folder: &Folder, keys: &[Key], lock: bool) -> Result<Vec<(Key, String)>> {
        let overlay = &mut self.overlay;
        let get = |tables: &mut Tables| {
            let mut found = BTreeMap::new();
            for place in keys.iter().map(|key| (folder.clone(), key.clone())) {
                found.extend(overlay.document(&tables.events, &place).map(|body| (place.1.clone(), body)));
                if lock {
                    let stored = tables.events.documents.get(&place).cloned();
                    overlay.seen_documents.entry(place).or_insert(stored);
                }
            }
            Ok(found.into_iter().collect())
        };
        self.store.call(get).await
    }

    async fn put_documents(&mut self, folder: &Folder, documents: &[(Key, Option<String>)]) -> Result<()> {
        self.overlay
            .documents
            .extend(documents.iter().map(|(key, body)| ((folder.clone(), key.clone()), body.clone())));
        Ok(())
    }

    async fn shadow(&mut self, _: Shadow, _: i64, _: &[String]) -> Result<()> {
        Ok(())
    }

    async fn refresh(&mut self, view: &str) -> Result<()> {
        Err(crate::errors::no_materialized_views(view))
    }
}
