//! Applying events in the transaction that appends them.
//!
//! An event that is applied so is marked, and the projection's agent passes over it. That is done only where the
//! stream's earlier events have been applied, so a projection sees each stream in order, whoever applies it.

use std::collections::BTreeSet;

use postroad_core::events::{Appending, Written};
use postroad_core::readers::ReaderState;
use postroad_core::store::{EventWork, ReaderLock, Tail};
use postroad_core::{MessageId, Result, Timestamp, faults};

use super::definition::{Marks, mark, shard_of};
use super::fold::{Failed, Pass, Work, passes};
use super::{Definition, records};
use crate::Event;
use crate::context::Context;
use crate::steps::Output;

fn concerned<'a>(context: &'a Context, appends: &[Appending]) -> Vec<&'a Definition> {
    let is_concerned = |definition: &&Definition| {
        definition.inline
            && definition.runs_in(context, &context.site)
            && appends.iter().any(|append| !append.facts.is_empty() && definition.follows(&append.stream))
    };
    context.wiring.events.readers.iter().map(|definition| &**definition).filter(is_concerned).collect()
}

pub(crate) fn any(context: &Context, appends: &[Appending]) -> bool {
    !concerned(context, appends).is_empty()
}

async fn lock(
    context: &Context,
    work: &mut dyn EventWork,
    definition: &Definition,
) -> Result<Option<ReaderState>> {
    let name = &definition.name;
    let mut rows = work.lock_reader(name, ReaderLock::Inline).await?;
    if rows.is_empty() {
        // Another may be doing the same, and either record will do.
        work.put_reader(&records::fresh(context, definition, 0, Timestamp::default()).rows()).await?;
        rows = work.lock_reader(name, ReaderLock::Inline).await?;
    }
    let state = records::parse(name, &rows)?;
    Ok(state.filter(|ReaderState { record, .. }| {
        record.inline && !record.paused && record.kind == definition.kind
    }))
}

fn has_applied(state: &ReaderState, append: &Appending, tail: &Tail) -> bool {
    let checkpoint = &state.checkpoints[shard_of(&append.stream, state.record.shards)];
    tail.position.is_some_and(|position| position <= checkpoint.position)
        || mark(tail.marks.as_deref(), &state.name) == Some(state.record.generation)
}

/// Appends, and applies the events to the inline projections.
pub(crate) async fn append(
    context: &Context,
    work: &mut dyn EventWork,
    appends: &mut [Appending],
    output: &mut Output,
) -> Result<Vec<Written>> {
    let mut projections = Vec::new();
    for definition in concerned(context, appends) {
        projections
            .extend(lock(context, work, definition).await?.map(|state| (definition, state, BTreeSet::new())));
    }
    let mut tails = Vec::new();
    if !projections.is_empty() {
        tails = work.tails(&Vec::from_iter(appends.iter().map(|append| append.stream.id()))).await?;
        tails.sort_by_key(|tail| tail.stream);
    }
    let tail_of =
        |id: MessageId| tails.binary_search_by_key(&id, |tail| tail.stream).ok().map(|place| &tails[place]);
    for (place, append) in appends.iter_mut().enumerate() {
        let mut marks = Marks::new();
        for (definition, state, taken) in &mut projections {
            let tail = tail_of(append.stream.id());
            if definition.follows(&append.stream) && tail.is_none_or(|tail| has_applied(state, append, tail))
            {
                marks.insert(state.name.clone(), state.record.generation);
                taken.insert(place);
            }
        }
        append.marks = (!marks.is_empty()).then(|| serde_json::to_string(&marks).unwrap_or_default());
    }
    let written = work.append(appends).await?;
    for (definition, state, taken) in projections {
        let events = taken.into_iter().flat_map(|place| appends[place].events(&written[place]));
        let mut events = Vec::from_iter(events.map(|stored| Event::new(context, stored)));
        events.retain(|event| definition.handler_of(event).is_some());
        context.unlock_events(&mut events, Some(work.connection())).await;
        let pass = Pass::new(context, definition, &state.record);
        pass.apply(Work::Open(work), output, &events, None).await.map_err(|Failed { suspects, error }| {
            let (stream, why) = (events[suspects.start].stream(), error.message());
            let message =
                format!("{definition} failed on the stream {stream:?}, so nothing was appended: {why}");
            if passes(&error) { error } else { faults::INLINE_FAILED.error(message) }
        })?;
    }
    Ok(written)
}
