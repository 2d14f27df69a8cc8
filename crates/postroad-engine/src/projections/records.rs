//! Reading, creating and changing the record of a reader.

use std::time::Duration;

use postroad_core::readers::{Checkpoint, ReaderKind, ReaderRecord, ReaderRow, ReaderState};
use postroad_core::store::{EventWork, Folder, Key, ReaderLock, Transaction, Wake};
use postroad_core::{Error, Result, Timestamp, faults};

use super::Definition;
use super::definition::noun;
use crate::Lease;
use crate::agents::commit;
use crate::context::Context;
use crate::steps::Output;

/// How long a transaction that holds a reader's lock may sit idle, beyond the time that its handler has.
pub(super) const IDLE: Duration = Duration::from_secs(5);
/// Each try may wait for two seconds, so this outlasts a handler's default timeout.
const TRIES: u32 = 20;

/// A document that is written with a record.
pub(super) type Note = (Folder, Key, String);

pub(super) fn parse(name: &str, rows: &[ReaderRow]) -> Result<Option<ReaderState>> {
    match ReaderState::all(rows).pop() {
        None if !rows.is_empty() => Err(faults::UNDECODABLE
            .error(format!("this build cannot read the record of {name:?}: use a newer one"))),
        state => Ok(state),
    }
}

pub(super) async fn load(context: &Context, name: &str) -> Result<Option<ReaderState>> {
    parse(name, &context.guard(false, context.store.readers(Some(name))).await?)
}

pub(super) fn missing(context: &Context, name: &str) -> Error {
    let store = &context.site.name;
    faults::NOT_FOUND
        .error(format!("the store {store:?} has no projection {name:?}: see `postroad projections list`"))
}

pub(super) fn changed(name: &str) -> Error {
    faults::CONFLICT.error(format!("the record or the checkpoint of {name:?} has changed meanwhile"))
}

/// One that is not stored yet. Its generation is random, so that nothing which an earlier one of its name left
/// behind is taken for its own.
pub(super) fn fresh(
    context: &Context,
    definition: &Definition,
    position: u64,
    now: Timestamp,
) -> ReaderState {
    let mut record = ReaderRecord::new(definition.kind, definition.shards, definition.timeout);
    definition.describe(&mut record);
    record.generation = 1 + context.entropy.node_id().0.rem_euclid(1 << 30);
    record.generations = record.generation;
    let mut checkpoint = Checkpoint::new(now);
    checkpoint.position = position;
    ReaderState {
        name: definition.name.clone(),
        record,
        checkpoints: vec![checkpoint; definition.shards as usize],
    }
}

pub(super) fn check_kind(state: &ReaderState, kind: ReaderKind) -> Result<()> {
    let (name, stored) = (&state.name, state.record.kind);
    if stored == kind {
        return Ok(());
    }
    Err(faults::BAD_WIRING.error(format!(
        "{name:?} is stored as a {}, and is now a {}: give it another name, or use `postroad projections remove`",
        noun(stored),
        noun(kind)
    )))
}

/// Makes sure that its record is there, and says what the code does. If it is new, it begins after `position`.
pub(super) async fn declare(
    context: &Context,
    definition: &Definition,
    (position, since): (u64, Option<Timestamp>),
) -> Result<ReaderState> {
    let name = &definition.name;
    for _ in 0..TRIES {
        let Some(state) = load(context, name).await? else {
            let mut state = fresh(context, definition, position, now(context).await?);
            state.record.since = since;
            match save(context, None, begin(context).await?, &state, Output::default()).await {
                Err(error) if !error.is(faults::CONFLICT) => return Err(error),
                _ => continue,
            }
        };
        check_kind(&state, definition.kind)?;
        let mut record = state.record.clone();
        definition.describe(&mut record);
        if record == state.record {
            return Ok(state);
        }
        steer(context, name, |state, _| {
            definition.describe(&mut state.record);
            Ok(None)
        })
        .await?;
    }
    Err(changed(name))
}

pub(super) async fn now(context: &Context) -> Result<Timestamp> {
    context.guard(false, context.store.now()).await
}

pub(super) async fn begin(context: &Context) -> Result<Box<dyn Transaction>> {
    context.guard_as("begin", false, context.store.begin()).await
}

/// Ends a transaction that has failed, in a way that keeps its connection.
pub(super) async fn undo<T>(transaction: Box<dyn Transaction>, error: Error) -> Result<T> {
    let _ = transaction.rollback().await;
    Err(error)
}

/// Begins a transaction that has a reader to itself.
pub(super) async fn alone(
    context: &Context,
    name: &str,
    idle: Duration,
) -> Result<(Box<dyn Transaction>, ReaderState)> {
    let mut transaction = begin(context).await?;
    let rows = transaction.lock_reader(name, ReaderLock::Alone(idle)).await;
    match rows.and_then(|rows| parse(name, &rows)?.ok_or_else(|| missing(context, name))) {
        Ok(state) => Ok((transaction, state)),
        Err(error) => undo(transaction, error).await,
    }
}

pub(super) async fn put(work: &mut dyn EventWork, rows: &[ReaderRow], note: Option<Note>) -> Result<()> {
    if let Some((folder, key, body)) = note {
        work.put_documents(&folder, &[(key, Some(body))]).await?;
    }
    if work.put_reader(rows).await? { Ok(()) } else { Err(changed(&rows[0].name)) }
}

/// Commits a record with all its checkpoints, and tells its agents.
pub(super) async fn save(
    context: &Context,
    lease: Option<&Lease>,
    mut transaction: Box<dyn Transaction>,
    state: &ReaderState,
    output: Output,
) -> Result<()> {
    if let Err(error) = put(&mut *transaction, &state.rows(), None).await {
        return undo(transaction, error).await;
    }
    commit(context, lease, transaction, output).await?;
    context.wake_all(Wake::EVENTS);
    Ok(())
}

/// Changes a reader between two of its batches.
pub(super) async fn steer(
    context: &Context,
    name: &str,
    mut change: impl FnMut(&mut ReaderState, Timestamp) -> Result<Option<Note>> + Send,
) -> Result<()> {
    let mut tries = 1;
    loop {
        let steered = async {
            let now = now(context).await?;
            let (mut transaction, mut state) = alone(context, name, IDLE).await?;
            let changed = async { put(&mut *transaction, &[], change(&mut state, now)?).await };
            match changed.await {
                Ok(()) => save(context, None, transaction, &state, Output::default()).await,
                Err(error) => undo(transaction, error).await,
            }
        };
        match steered.await {
            Err(error) if error.is(faults::CONFLICT) && tries < TRIES => tries += 1,
            result => return result,
        }
        tokio::time::sleep(context.entropy.jitter(Duration::from_millis(5) * tries)).await;
    }
}
