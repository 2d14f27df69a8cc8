//! Asking about one reader, waiting for it, and reading a view's documents.

use std::sync::Arc;
use std::time::Duration;

use postroad_core::readers::{ReaderKind, ReaderState};
use postroad_core::store::{Folder, Key};
use postroad_core::{Result, after, faults, limits};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout_at};

use super::definition::noun;
use super::erased::GAP;
use super::{PassedEvent, ProjectionStatus, passed, records, statuses, view};
use crate::Bus;
use crate::context::Context;

const LARGEST_PAGE: usize = 10_000;

/// A projection, a view, a reader, a materialized view or a capture, in the store of a bus. See [`Bus::projection`].
#[derive(Clone, Debug)]
pub struct ProjectionHandle {
    bus: Bus,
    name: String,
}

impl Bus {
    /// One of this app's by its name, or any app's as `app/name`.
    pub fn projection(&self, name: impl Into<String>) -> ProjectionHandle {
        ProjectionHandle { bus: self.clone(), name: name.into() }
    }

    /// All that the bus's store has, of every app, by name.
    pub async fn projections(&self) -> Result<Vec<ProjectionStatus>> {
        Box::pin(statuses(&*self.0.current().await?, None)).await
    }
}

impl ProjectionHandle {
    pub(super) async fn place(&self) -> Result<(Arc<Context>, String)> {
        limits::check_name("the projection", &self.name)?;
        let own = self.bus.0.wiring.app.as_ref().filter(|_| !self.name.contains('/'));
        let name = own.map_or_else(|| self.name.clone(), |app| format!("{app}/{}", self.name));
        Ok((self.bus.0.current().await?, name))
    }

    /// Its record. One of the app's own that no agent has begun in this store yet has none.
    pub(super) async fn load(&self) -> Result<(Arc<Context>, Option<ReaderState>)> {
        let (context, name) = self.place().await?;
        let state = records::load(&context, &name).await?;
        let mut own = context.wiring.events.readers.iter();
        if state.is_none() && !own.any(|own| own.name == name && own.runs_in(&context, &context.site)) {
            return Err(records::missing(&context, &name));
        }
        Ok((context, state))
    }

    pub async fn status(&self) -> Result<ProjectionStatus> {
        let (context, name) = self.place().await?;
        Box::pin(statuses(&context, Some(&name)))
            .await?
            .pop()
            .ok_or_else(|| records::missing(&context, &name))
    }

    /// Waits until it has applied every event that had committed before this call, or fails with `NOT_CAUGHT_UP`.
    /// For a materialized view, that is until a refresh which began after this call has committed.
    pub async fn until_caught_up(&self, timeout: Duration) -> Result<()> {
        let waited = timeout_at(after(timeout), Box::pin(self.wait())).await.unwrap_or_else(|_| {
            Err(faults::NOT_CAUGHT_UP.error(format!("{:?} has not caught up within {timeout:?}", self.name)))
        });
        waited.inspect_err(|error| self.bus.0.monitor.count_error(error))
    }

    async fn wait(&self) -> Result<()> {
        let context = self.bus.0.current().await?;
        let (head, mut now, mut pause) = (context.head().await?, None, Duration::from_millis(1));
        loop {
            let is_there = match self.load().await?.1 {
                None => head == 0,
                Some(state) if state.record.kind.follows() => state.position() >= head,
                Some(state) if state.record.kind == ReaderKind::Materialized => {
                    let asked = match now {
                        Some(now) => now,
                        None => *now.insert(records::now(&context).await?),
                    };
                    state.position() > 0 && state.checkpoints[0].moved >= asked
                }
                Some(state) => return Err(unfit(&state, "cannot be waited for")),
            };
            if is_there {
                return Ok(());
            }
            sleep(pause).await;
            pause = (pause * 3 / 2).min(Duration::from_millis(100));
        }
    }

    /// A view's document, for the tenant of the bus.
    pub async fn get<V: DeserializeOwned>(&self, key: &str) -> Result<Option<V>> {
        limits::check_text("the document's key", key)?;
        let key = self.key(key.into());
        let mut found = Box::pin(self.read(&key, 1)).await?;
        found.retain(|(found, body)| *found == key && body != GAP);
        Ok(self.decode(found).await?.pop().map(|(_, document)| document))
    }

    /// A page of a view's documents with their keys, for the tenant of the bus, in the order of the keys' bytes.
    /// It has up to `limit` of them and up to 10,000, is bounded in bytes too, and is empty only at the end.
    pub async fn list<V: DeserializeOwned>(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<(String, V)>> {
        after.iter().try_for_each(|key| limits::check_text("the document's key", key))?;
        // No key has a NUL, so this is the next that there can be.
        let next = |key: &str| format!("{key}\u{1}");
        let mut from = self.key(after.map(next).unwrap_or_default());
        loop {
            let mut page = Box::pin(self.read(&from, limit.clamp(1, LARGEST_PAGE))).await?;
            page.truncate(limit);
            page.retain(|((tenant, _), _)| *tenant == from.0);
            let Some(((_, last), _)) = page.last() else { return Ok(Vec::new()) };
            from.1 = next(last);
            page.retain(|(_, body)| body != GAP);
            if !page.is_empty() {
                return self.decode(page).await;
            }
        }
    }

    async fn decode<V: DeserializeOwned>(&self, page: Vec<(Key, String)>) -> Result<Vec<(String, V)>> {
        let mut keys = Vec::from_iter(page.iter().map(|(key, body)| view::keys_of(key, body)));
        self.bus.0.unlock(keys.iter_mut().collect(), None).await;
        let read = |((key, body), keys): ((Key, String), _)| {
            view::document(&key, &keys, &body).map(|it| (key.1, it))
        };
        page.into_iter().zip(keys).map(read).collect()
    }

    fn key(&self, key: String) -> Key {
        (self.bus.0.tenant.clone().unwrap_or_default(), key)
    }

    async fn read(&self, from: &Key, limit: usize) -> Result<Vec<(Key, String)>> {
        let mut read = (None, Vec::new());
        loop {
            let (context, Some(state)) = self.load().await? else { return Ok(Vec::new()) };
            if state.record.kind != ReaderKind::View {
                return Err(unfit(&state, "has no documents"));
            }
            // After a switch the old documents are removed, so a gap counts only if there has been none.
            if read.0 == Some(state.record.generation) {
                return Ok(read.1);
            }
            let folder = Folder::view(&state.name, state.record.generation);
            let page = context.guard(false, context.store.documents(&folder, from, limit)).await?;
            if limit == 1 && page.first().is_some_and(|(key, _)| key == from) {
                return Ok(page);
            }
            read = (Some(state.record.generation), page);
        }
    }

    /// Up to 1,000 of the events after a position that its rebuild could not apply; once that has switched, those
    /// that were accepted.
    pub async fn errors(&self, after: u64) -> Result<Vec<PassedEvent>> {
        self.passed(after, |ReaderState { name, record, .. }| {
            Folder::errors(
                name,
                record.rebuild.as_ref().map_or(record.generation, |rebuild| rebuild.generation),
            )
        })
        .await
    }

    /// Up to 1,000 of the events after a position that it was told to skip.
    pub async fn skipped(&self, after: u64) -> Result<Vec<PassedEvent>> {
        self.passed(after, |state| Folder::skips(&state.name)).await
    }

    async fn passed(&self, after: u64, folder: fn(&ReaderState) -> Folder) -> Result<Vec<PassedEvent>> {
        let (context, Some(state)) = self.load().await? else { return Ok(Vec::new()) };
        let (folder, from) = (folder(&state), passed::key(after.saturating_add(1)));
        let page = context.guard(false, context.store.documents(&folder, &from, 1_000)).await?;
        Ok(page.iter().filter_map(|(_, body)| PassedEvent::read(body)).collect())
    }
}

pub(super) fn unfit(state: &ReaderState, why: &str) -> postroad_core::Error {
    faults::REPAIR_REFUSED.error(format!("the {} {:?} {why}", noun(state.record.kind), state.name))
}
