//! One shard's way through the log, live or in a rebuild, and the search for the event that a batch fails at.

use std::time::Duration;

use postroad_core::events::StoredEvent;
use postroad_core::store::Folder;
use postroad_core::{Error, Result, faults, limits};
use tokio::time::{Instant, sleep};

use super::batch::Setback;
use super::definition::{mark, position, shard_of};
use super::fold::{Failed, passes};
use super::worker::Worker;
use super::{PassedEvent, passed};
use crate::Event;
use crate::events::log_page;

/// How often a rebuild tries an event before it lists it as an error.
const TRIES: u32 = 3;
/// How often a handler may meet an outage or a conflict before that counts as its failure.
const STUMBLES: u32 = 5;
/// A rebuild waits while it has this many errors that nobody has accepted.
const OPEN_ERRORS: u64 = 100;

#[derive(Default)]
pub(super) struct Lane {
    /// Its own events among those after the position `from`, up to `to`.
    events: Vec<Event>,
    from: u64,
    to: u64,
    /// The page after that, which is read while these are applied.
    ahead: Option<(u64, Vec<StoredEvent>)>,
    /// One of its first so many events fails, and the next batch takes so many of them.
    suspects: Option<(usize, usize)>,
    /// A larger batch has run out of time.
    largest: Option<usize>,
    failures: u32,
    /// How often in a row its handler has met an outage or a conflict.
    stumbles: u32,
    pub retry: Option<Instant>,
}

enum Stride {
    Moved,
    /// A batch has failed, and the next may be smaller.
    Narrowed,
    /// The lane's first event fails by itself.
    Culprit(Error),
    Blocked(Error),
}

impl Worker {
    /// The event, if it is one for the code to apply. With `live`, none that was applied inline is.
    pub fn sift(&self, stored: StoredEvent, live: Option<i64>) -> Option<Event> {
        let marked = live.and_then(|_| mark(stored.marks.as_deref(), &self.definition.name));
        let since = self.state.record.since.filter(|_| self.context.site.location().is_some());
        if since.is_some_and(|since| stored.at < since)
            || !self.definition.follows(&stored.stream)
            || marked.is_some() && marked == live
        {
            return None;
        }
        let mut event = Event::new(&self.context, stored);
        event.replay = live.is_none() || marked.is_some();
        self.definition.handler_of(&event).map(|_| event)
    }

    /// Runs one batch, from the position `from` and up to `end` at most.
    async fn stride(
        &mut self,
        shard: usize,
        lane: &mut Lane,
        rebuild: Option<i64>,
        from: u64,
        end: u64,
    ) -> Result<Stride> {
        let (context, era, size) = (self.context.clone(), self.era, self.definition.batch);
        let read = |after: u64| log_page(&context, era, after, (end - after).min(size as u64) as usize);
        if lane.from != from || lane.to <= from {
            (lane.from, lane.to) = (from, from);
            let mut page = match lane.ahead.take() {
                Some((after, page)) if after == from => page,
                _ => match read(from).await {
                    Ok(page) => page,
                    Err(error) if passes(&error) => return Err(error),
                    Err(error) => return Ok(Stride::Blocked(error)),
                },
            };
            page.retain(|event| position(event) <= end);
            lane.to = page.last().map_or(from, position);
            let (shards, live) =
                (self.state.record.shards, rebuild.is_none().then_some(self.state.record.generation));
            let own = page.into_iter().filter(|event| shard_of(&event.stream, shards) == shard);
            lane.events = own.filter_map(|event| self.sift(event, live)).collect();
            let is_troubled = rebuild.is_none() && self.state.checkpoints[shard].trouble.is_some();
            lane.suspects = is_troubled.then_some((1, 1));
        }
        let most = lane.suspects.map_or(lane.largest.unwrap_or(size), |(_, next)| next);
        let count = most.min(lane.events.len());
        context.unlock_events(&mut lane.events[..count], None).await;
        let (events, to) = (&lane.events, lane.to);
        let reached = |done: usize| events.get(done).map_or(to, |next| position(&next.stored) - 1);
        let wants_more = to < end && lane.ahead.is_none() && lane.suspects.is_none();
        let ahead = async { if wants_more { read(to).await.ok() } else { None } };
        let (ahead, applied) =
            tokio::join!(biased; ahead, self.batch(shard, rebuild, &events[..count], reached));
        lane.ahead = ahead.map(|page| (to, page)).or(lane.ahead.take());
        let Failed { suspects, error } = match applied {
            Ok(done) => {
                lane.from = reached(done);
                lane.events.drain(..done);
                lane.largest =
                    lane.largest.map(|largest| largest + done.div_ceil(4)).filter(|largest| *largest < size);
                lane.stumbles = 0;
                let left = lane.suspects.map_or(0, |(count, _)| count.saturating_sub(done));
                (lane.suspects, lane.failures) = ((left > 0).then_some((left, left.div_ceil(2))), 0);
                return Ok(Stride::Moved);
            }
            Err(Setback::Other(error)) if passes(&error) => return Err(error),
            Err(Setback::Other(error)) => return Ok(Stride::Blocked(error)),
            // It may be this store's doing, or else another database's, at this event for good.
            Err(Setback::Events(Failed { error, .. })) if passes(&error) && lane.stumbles < STUMBLES => {
                lane.stumbles += 1;
                context.monitor.report(&self.definition.name, &error);
                sleep(context.entropy.jitter(Duration::from_millis(4 << lane.stumbles))).await;
                return Ok(Stride::Narrowed);
            }
            Err(Setback::Events(failed)) => failed,
        };
        lane.suspects =
            Some((suspects.end, if suspects.start > 0 { suspects.start } else { suspects.end.div_ceil(2) }));
        if suspects == (0..1) {
            // A rebuild would go on without the event.
            let waits = rebuild.is_some() && passes(&error);
            return Ok(if waits { Stride::Blocked(error) } else { Stride::Culprit(error) });
        }
        if suspects.len() > 1 {
            let (definition, count, why) = (&self.definition, suspects.len(), error.message());
            let message = format!("{definition} failed at a batch of {count} events, and tries fewer: {why}");
            context.monitor.report(&definition.name, &error.fault().error(message));
            lane.largest = error.is(faults::STEP_TIMED_OUT).then_some(count / 2).or(lane.largest);
        }
        Ok(Stride::Narrowed)
    }

    /// Takes a lane out, unless it is waiting to try again.
    fn lane(&mut self, id: (usize, bool), from: u64) -> Option<Lane> {
        let waits = |lane: &Lane| lane.from == from && lane.retry.is_some_and(|at| at > Instant::now());
        let waits = self.lanes.get(&id).is_some_and(waits);
        (!waits).then(|| Lane { retry: None, ..self.lanes.remove(&id).unwrap_or_default() })
    }

    /// Moves a shard towards the head. It stops before an event that fails, for as long as it does.
    pub async fn follow(&mut self, shard: usize, head: u64) -> Result<bool> {
        let mut checkpoint = self.state.checkpoints[shard].clone();
        let from = checkpoint.position;
        let Some(mut lane) = (from < head).then(|| self.lane((shard, false), from)).flatten() else {
            return Ok(false);
        };
        let error = match self.stride(shard, &mut lane, None, from, head).await? {
            Stride::Moved | Stride::Narrowed => None,
            Stride::Blocked(error) => Some(error),
            Stride::Culprit(error) => {
                checkpoint.position = position(&lane.events[0].stored) - 1;
                Some(error)
            }
        };
        if let Some(error) = &error {
            checkpoint.fail(error.fault().id(), limits::error_text(error.message()), self.now());
            let failures = checkpoint.trouble.as_ref().map_or(0, |trouble| trouble.failures);
            (lane.from, lane.retry) = (checkpoint.position, Some(self.retry_at(failures)));
            self.note(shard, checkpoint, None).await?;
            let (definition, why) = (&self.definition, error.message());
            let message =
                format!("{definition} is stuck at position {}, {failures} in a row: {why}", lane.from + 1);
            self.context.monitor.count_error(error);
            self.context.monitor.report(&definition.name, &faults::PROJECTION_STUCK.error(message));
        }
        self.lanes.insert((shard, false), lane);
        Ok(error.is_none())
    }

    /// Moves a shard's rebuild towards its live position. An event that fails is listed, and passed.
    pub async fn replay(&mut self, shard: usize) -> Result<bool> {
        let mut checkpoint = self.state.checkpoints[shard].clone();
        let (from, end) = (checkpoint.rebuilt, checkpoint.position);
        let rebuild = self.state.record.rebuild.as_ref().filter(|rebuild| rebuild.prepared && from < end);
        let rebuild =
            rebuild.map(|rebuild| rebuild.generation).filter(|_| self.state.open_errors() < OPEN_ERRORS);
        let Some(generation) = rebuild else { return Ok(false) };
        let Some(mut lane) = self.lane((shard, true), from) else { return Ok(false) };
        let was_blocked = lane.failures > 0 && lane.suspects.is_none();
        let (name, mut obstacle) = (self.definition.name.clone(), None);
        match self.stride(shard, &mut lane, rebuild, from, end).await? {
            Stride::Moved | Stride::Narrowed => {}
            Stride::Blocked(error) => {
                (lane.from, lane.to, lane.suspects, lane.failures) = (from, from, None, lane.failures + 1);
                (lane.retry, obstacle) = (Some(self.retry_at(lane.failures)), Some(error));
            }
            Stride::Culprit(_) if lane.failures + 1 < TRIES => {
                lane.failures += 1;
                sleep(Duration::from_millis(20) * lane.failures).await;
            }
            Stride::Culprit(error) => {
                let event = lane.events.remove(0).stored;
                let (key, mut note) = (passed::key(position(&event)), None);
                let (skipped, _) = self
                    .context
                    .guard(false, self.context.store.document(&Folder::skips(&name), &key))
                    .await?;
                if skipped.is_none() {
                    let body = PassedEvent::new(&event, error.message(), self.now()).stored();
                    (note, checkpoint.errors) =
                        (Some((Folder::errors(&name, generation), key, body)), checkpoint.errors + 1);
                    self.context.monitor.count_error(&error);
                }
                checkpoint.rebuilt = position(&event);
                (lane.from, lane.suspects, lane.failures) = (checkpoint.rebuilt, None, 0);
                self.note(shard, checkpoint, note).await?;
            }
        }
        self.lanes.insert((shard, true), lane);
        let moved = obstacle.is_none();
        if !moved || was_blocked || self.index == 0 && self.setback.is_none() {
            self.set_obstacle(shard, obstacle).await?;
        }
        Ok(moved)
    }
}
