//! Refreshing a materialized view. Its checkpoint counts its refreshes, and has moved when the last good one began.

use futures_util::FutureExt;
use futures_util::future::maybe_done;
use postroad_core::store::ReaderLock;
use postroad_core::{Result, after, faults, limits};
use tokio::time::Instant;

use super::batch::{Setback, blame, opened};
use super::fold::{Failed, Pass, Work, passes};
use super::records::{self, IDLE};
use super::worker::Worker;
use crate::steps::Output;

impl Worker {
    /// When the next refresh is due, unless it is no materialized view.
    pub fn refresh_at(&self) -> Option<Instant> {
        let (checkpoint, every) = (&self.state.checkpoints[0], self.definition.every?);
        Some(match self.setback {
            Some((_, at)) => at,
            None if checkpoint.rebuilt != self.state.record.generations as u64 => Instant::now(),
            None => after(checkpoint.moved.plus(every).since(self.now())),
        })
    }

    pub async fn refresh(&mut self) -> Result<bool> {
        if self.refresh_at().is_none_or(|at| at > Instant::now()) {
            return Ok(false);
        }
        let (name, began) = (self.definition.name.clone(), records::now(&self.context).await?);
        let error = match self.try_refresh(began).await {
            Ok(()) => {
                self.setback = None;
                return Ok(self.lease.is_some());
            }
            Err(Setback::Other(error)) if passes(&error) => return Err(error),
            Err(Setback::Other(error) | Setback::Events(Failed { error, .. })) => error,
        };
        self.reload().await?;
        let mut checkpoint = self.state.checkpoints[0].clone();
        checkpoint.fail(error.fault().id(), limits::error_text(error.message()), self.now());
        let failures = checkpoint.trouble.as_ref().map_or(0, |trouble| trouble.failures);
        self.setback = Some((failures, self.retry_at(failures)));
        self.note(0, checkpoint, None).await?;
        let message =
            format!("{} could not be refreshed, {failures} in a row: {}", self.definition, error.message());
        self.context.monitor.report(&name, &faults::VIEW_STALE.error(message));
        Ok(false)
    }

    async fn try_refresh(&mut self, began: postroad_core::Timestamp) -> Result<(), Setback> {
        let (context, definition) = (self.context.clone(), self.definition.clone());
        let opening = async move {
            // Not its own lock, since an operator would wait for that as long as a refresh takes.
            let (mut transaction, idle) =
                (records::begin(&context).await?, definition.timeout.saturating_add(IDLE));
            transaction.lock_reader(&format!("{}#", definition.name), ReaderLock::Batch(idle, None)).await?;
            Ok(transaction)
        };
        let (mut lazy, mut output) = (maybe_done(opening.boxed()), Output::default());
        let pass = Pass::new(&self.context, &self.definition, &self.state.record);
        if let Err(error) = pass.call(0, &mut Work::Lazy(&mut lazy), &mut output, &[]).await {
            return Err(blame(lazy, Failed { suspects: 0..0, error }).await);
        }
        let mut checkpoint = self.state.checkpoints[0].clone();
        (checkpoint.position, checkpoint.moved, checkpoint.trouble) = (checkpoint.position + 1, began, None);
        checkpoint.rebuilt = self.state.record.generations as u64;
        Ok(self.finish(opened(lazy).await?, (0, checkpoint), None, output).await?)
    }
}
