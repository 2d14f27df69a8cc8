//! One transaction of an agent: events are applied, and a checkpoint moves.

use std::pin::Pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::maybe_done;
use postroad_core::readers::Checkpoint;
use postroad_core::store::{ReaderLock, Shadow, Transaction};
use postroad_core::{Counter, Error, Result, after, faults};

use super::fold::{Failed, Lazy, Pass, Work, passes};
use super::rebuild::shadow;
use super::records::{self, IDLE, Note, undo};
use super::worker::Worker;
use crate::Event;
use crate::agents::commit;
use crate::steps::Output;

/// After this, a batch commits what it has. So it keeps SQLite's lock, and a switch waiting, only briefly.
const SLICE: Duration = Duration::from_millis(200);

pub(super) enum Setback {
    /// One of the events is the cause.
    Events(Failed),
    Other(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub(super) async fn opened(mut lazy: Lazy) -> Result<Box<dyn Transaction>> {
    (&mut lazy).await;
    Pin::new(&mut lazy)
        .take_output()
        .unwrap_or_else(|| Err(faults::TRANSACTION_ENDED.error("the batch is over")))
}

/// Ends the transaction of a handler that has failed, and finds out whether the handler is to blame.
pub(super) async fn blame(mut lazy: Lazy, failed: Failed) -> Setback {
    match Pin::new(&mut lazy).take_output() {
        Some(Err(error)) => return Setback::Other(error),
        Some(Ok(transaction)) if !failed.is_abrupt() => {
            if let Err(error) = transaction.rollback().await {
                return Setback::Other(error);
            }
        }
        _ => {}
    }
    Setback::Events(failed)
}

impl Worker {
    /// A transaction that opens only if the era, the record and the checkpoint are as this worker knows them.
    pub fn begin(&self, shard: usize, rebuild: Option<i64>) -> Lazy {
        let (context, definition) = (self.context.clone(), self.definition.clone());
        let known = (self.state.record.clone(), Some(self.state.checkpoints[shard].clone()));
        let lock = ReaderLock::Batch(definition.timeout.saturating_add(IDLE), self.era);
        let opening = async move {
            let (mut transaction, name) = (records::begin(&context).await?, &definition.name);
            let checked = async {
                let state = records::parse(name, &transaction.lock_reader(name, lock).await?)?;
                if state.is_none_or(|state| (state.record, state.checkpoints.get(shard).cloned()) != known) {
                    return Err(records::changed(name));
                }
                shadow(&mut *transaction, &definition, Shadow::Enter, rebuild).await
            };
            match checked.await {
                Ok(()) => Ok(transaction),
                Err(error) => undo(transaction, error).await,
            }
        };
        maybe_done(opening.boxed())
    }

    pub async fn finish(
        &mut self,
        mut transaction: Box<dyn Transaction>,
        (shard, checkpoint): (usize, Checkpoint),
        note: Option<Note>,
        output: Output,
    ) -> Result<()> {
        let mut state = self.state.clone();
        state.checkpoints[shard] = checkpoint;
        if let Err(error) = records::put(&mut *transaction, &[state.row(shard as i64)], note).await {
            return undo(transaction, error).await;
        }
        commit(&self.context, self.lease.as_ref(), transaction, output).await?;
        state.checkpoints[shard].version += 1;
        self.state = state;
        Ok(())
    }

    /// Stores a checkpoint, with no event applied.
    pub async fn note(&mut self, shard: usize, checkpoint: Checkpoint, note: Option<Note>) -> Result<()> {
        let transaction = opened(self.begin(shard, None)).await?;
        self.finish(transaction, (shard, checkpoint), note, Output::default()).await
    }

    /// Applies some of the events, to the live version or to that of a rebuild, and returns how many. `reached` gives
    /// the position after so many.
    pub async fn batch(
        &mut self,
        shard: usize,
        rebuild: Option<i64>,
        events: &[Event],
        reached: impl FnOnce(usize) -> u64 + Send,
    ) -> Result<usize, Setback> {
        self.lease.iter().try_for_each(crate::Lease::check)?;
        let rebuilt = rebuild.filter(|_| !events.is_empty());
        let (mut lazy, mut output) = (self.begin(shard, rebuilt), Output::default());
        let mut pass = Pass::new(&self.context, &self.definition, &self.state.record);
        if let Some(generation) = rebuild {
            (pass.generation, pass.shared) = (generation, self.state.record.shards > 1);
        }
        let done = match pass.apply(Work::Lazy(&mut lazy), &mut output, events, Some(after(SLICE))).await {
            Ok(done) => done,
            Err(failed) => return Err(blame(lazy, failed).await),
        };
        let mut transaction = opened(lazy).await?;
        let all = |error: Error| match passes(&error) || done == 0 {
            true => Setback::Other(error),
            false => Setback::Events(Failed { suspects: 0..done, error }),
        };
        if let Err(error) = shadow(&mut *transaction, &self.definition, Shadow::Leave, rebuilt).await {
            let _ = transaction.rollback().await;
            return Err(if error.is(faults::TRANSACTION_ABORTED) { all(error) } else { error.into() });
        }
        let mut checkpoint = self.state.checkpoints[shard].clone();
        match rebuild {
            Some(_) => checkpoint.rebuilt = reached(done),
            None => {
                (checkpoint.position, checkpoint.moved, checkpoint.trouble) =
                    (reached(done), self.now(), None)
            }
        }
        self.finish(transaction, (shard, checkpoint), None, output).await.map_err(all)?;
        self.context.site.saw_work();
        self.context.monitor.counter(Counter::EventsApplied, &[&self.definition.name]).add(done);
        Ok(done)
    }
}
