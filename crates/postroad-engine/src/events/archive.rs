//! Moving the oldest events to the cold tier: copy, read back, and only then remove.

use std::time::{Duration, SystemTime};

use postroad_core::events::StoredEvent;
use postroad_core::store::{Piece, Segment, Tip};
use postroad_core::{Counter, Result, Timestamp, faults, limits};
use postroad_stores::archive_location;

use super::{log_page, segment};
use crate::Bus;
use crate::context::Context;

/// A segment ends at this many events, or with the page that takes it past a batch's bytes.
const SEGMENT_EVENTS: usize = 10_000;
const DEFAULT_FOLDER: &str = "postroad-archive";

/// Which events to [archive](Bus::archive), and where.
#[derive(Clone, Debug)]
#[must_use]
pub struct Archive {
    age: Duration,
    before: Timestamp,
    location: Option<String>,
}

/// What one run has archived.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Archived {
    pub events: u64,
    pub segments: u64,
    /// The URL of the folder or the bucket.
    pub location: String,
}

impl Archive {
    /// The log from its start, up to the first event that is younger than this.
    pub fn older_than(age: Duration) -> Self {
        Self { age, before: Timestamp::MAX, location: None }
    }

    /// The log from its start, up to the first event that was appended after this time.
    pub fn before(time: SystemTime) -> Self {
        Self { before: time.into(), ..Self::older_than(Duration::ZERO) }
    }

    /// A folder that every node can read, or `s3://BUCKET/PREFIX`. By default, where the store last archived to,
    /// or else `postroad-archive` in the working directory.
    pub fn to(self, location: impl Into<String>) -> Self {
        Self { location: Some(location.into()), ..self }
    }
}

impl Bus {
    /// Moves old events of the bus's store, whatever their tenants, to its archive. Readers find them there.
    /// It can be stopped at any point, and run again or twice at once.
    pub async fn archive(&self, archive: Archive) -> Result<Archived> {
        let archived = Box::pin(async { run(&*self.0.current().await?, archive).await }).await;
        archived.inspect_err(|error| self.0.monitor.count_error(error))
    }

    /// Notes that an archive has been copied or moved, and returns how many segments that concerns.
    /// It fails unless the last of them can be read at the new place.
    #[doc(hidden)]
    pub async fn relocate_archive(&self, from: &str, to: &str) -> Result<usize> {
        let (store, from, to) = (&self.0.store, archive_location(from)?, archive_location(to)?);
        let mut next = store.segment(None).await?;
        while let Some(Segment { first, whole, .. }) = next {
            if whole.location == from {
                segment::fetch(&self.0, &Piece { location: to.clone(), ..whole }).await?;
                return store.relocate(&from, &to).await;
            }
            next = store.segment(Some(first - 1)).await?;
        }
        Ok(0)
    }
}

async fn run(context: &Context, Archive { age, before, location }: Archive) -> Result<Archived> {
    let store = &context.store;
    let location = match (location, context.guard(false, store.segment(None)).await?) {
        (None, Some(latest)) => latest.whole.location,
        (given, _) => archive_location(given.as_deref().unwrap_or(DEFAULT_FOLDER))?,
    };
    let Tip { head, era, .. } = context.place_all().await?;
    let before = before.min(store.now().await?.minus(age));
    let mut archived = Archived { events: 0, segments: 0, location };
    loop {
        let after = context.guard(false, store.segment(None)).await?.map_or(0, |latest| latest.last);
        let (mut events, mut bytes) = (Vec::<StoredEvent>::new(), 0);
        while after + (events.len() as u64) < head
            && events.len() < SEGMENT_EVENTS
            && bytes < limits::BATCH_BYTES
        {
            let page =
                log_page(context, era, after + events.len() as u64, SEGMENT_EVENTS - events.len()).await?;
            let (old, all) = (page.iter().take_while(|event| event.at <= before).count(), page.len());
            bytes += page.iter().map(|event| event.fact.size()).sum::<usize>();
            events.extend(page.into_iter().take(old));
            if old < all {
                break;
            }
        }
        let Some(began) = events.first().map(|first| first.at) else { return Ok(archived) };
        let (first, last, count) = (after + 1, after + events.len() as u64, events.len());
        let (text, extents) = segment::write(&mut events);
        // Named by its content, so that no other run or store can put other bytes there.
        let checksum = segment::checksum(&text);
        let object = format!("{}/{first:012}-{last:012}-{checksum}.jsonl", context.site.name);
        let whole =
            Piece { location: archived.location.clone(), object, bytes: 0..text.len() as u64, checksum };
        copy(context, &whole, text, &events).await.map_err(|why| {
            faults::ARCHIVE_FAILED
                .error(format!("cannot archive to {}, so the events stay: {why}", whole.location))
        })?;
        let segment = Segment { first, last, began, whole };
        if context.guard(true, store.archive(&segment, &extents, era)).await? {
            context.monitor.count(Counter::EventsArchived, count);
            (archived.events, archived.segments) = (archived.events + count as u64, archived.segments + 1);
        }
    }
}

async fn copy(context: &Context, whole: &Piece, text: String, events: &[StoredEvent]) -> Result<(), String> {
    context.wiring.events.objects.put(&whole.location, &whole.object, text.into()).await?;
    let read = segment::fetch(context, whole).await.map_err(|error| error.message().to_owned())?;
    if read == events { Ok(()) } else { Err("they did not read back as they were written".into()) }
}
