//! The store's side of a capture: its position, which commits with the messages that it sends.

use std::sync::Arc;
use std::time::Duration;

use postroad_core::readers::{Checkpoint, ReaderKind, SourcePosition};
use postroad_core::{Counter, Error, Monitor, Result, faults, limits};

use super::batch::opened;
use super::worker::Worker;
use super::{Definition, records, steering};
use crate::steps::Output;
use crate::{Bus, Lease, Outgoing};

/// A capture's hold on its checkpoint. A later one fences out every earlier one.
#[doc(hidden)]
pub struct Tap(Worker);

fn stored_name(name: &str) -> String {
    format!("capture/{name}")
}

impl Tap {
    /// A capture that runs stores its position at least this often.
    pub const PULSE: Duration = Duration::from_secs(10);

    pub async fn open(bus: &Bus, name: &str, lease: Option<&Lease>) -> Result<Self> {
        let definition = Arc::new(Definition::new(ReaderKind::Capture, stored_name(name)));
        let mut worker = Worker::start(bus.0.current().await?, &definition, 0, lease.cloned()).await?;
        worker.reload().await?;
        Ok(Self(worker))
    }

    /// Takes in what others have done.
    pub async fn reload(&mut self) -> Result<()> {
        self.0.reload().await
    }

    /// Whether nobody has stored a position of late.
    pub fn is_still(&self) -> bool {
        self.0.now().since(self.checkpoint().moved) > Self::PULSE * 2
    }

    fn checkpoint(&self) -> Checkpoint {
        self.0.state.checkpoints[0].clone()
    }

    pub fn position(&self) -> Option<&SourcePosition> {
        self.0.state.checkpoints[0].source.as_ref()
    }

    /// How many messages it has ever sent.
    pub fn sent(&self) -> u64 {
        self.0.state.position()
    }

    /// Differs for each capture that there has ever been.
    pub fn generation(&self) -> i64 {
        self.0.state.record.generation
    }

    pub fn is_paused(&self) -> bool {
        self.0.state.record.paused
    }

    pub fn monitor(bus: &Bus) -> &Monitor {
        &bus.0.monitor
    }

    /// Sends the messages and stores the position, or does neither. It fails with `CONFLICT` once the capture has been
    /// taken over or steered, with `QUEUE_FULL` while a queue is at its limit, and with `NO_SUBSCRIPTION` while nobody
    /// would get what it publishes.
    pub async fn commit(
        &mut self,
        messages: Vec<Outgoing>,
        publish: bool,
        position: SourcePosition,
    ) -> Result<()> {
        let (context, count, mut output) = (self.0.context.clone(), messages.len(), Output::default());
        messages.into_iter().for_each(|message| _ = output.post(&context, message, publish));
        if let Some(name) =
            output.effects.letters.first().filter(|_| publish).map(|letter| &letter.envelope.name)
        {
            let all = context.guard(false, context.store.subscriptions()).await?;
            if all.iter().all(|subscription| subscription.retired || !subscription.types.contains(name)) {
                let capture = &self.0.definition.name;
                return Err(faults::NO_SUBSCRIPTION
                    .error(format!("{capture:?} waits for a subscription to {name:?}")));
            }
        }
        context.site.limits.admit(&context, &output.effects.letters).await?;
        let mut checkpoint = self.checkpoint();
        (checkpoint.source, checkpoint.moved, checkpoint.trouble) = (Some(position), self.0.now(), None);
        checkpoint.position += count as u64;
        let transaction = opened(self.0.begin(0, None)).await?;
        self.0.finish(transaction, (0, checkpoint), None, output).await?;
        context.monitor.counter(Counter::ChangesCaptured, &[&self.0.definition.name]).add(count);
        Ok(())
    }

    /// Notes how much log the slot holds while the position stays, and the reason if that is a failure. It fences
    /// out any other hold, and fails as a commit does.
    pub async fn stand(&mut self, error: Option<&Error>, held: Option<u64>) -> Result<()> {
        let mut checkpoint = self.checkpoint();
        error.iter().for_each(|error| {
            checkpoint.fail(error.fault().id(), limits::error_text(error.message()), self.0.now())
        });
        checkpoint.source.iter_mut().for_each(|source| source.held = held.unwrap_or(source.held));
        self.0.note(0, checkpoint, None).await
    }

    /// The position of a capture, without making a record for it.
    pub async fn find(bus: &Bus, name: &str) -> Result<Option<SourcePosition>> {
        let (context, name) = (bus.0.current().await?, stored_name(name));
        let mut state =
            records::load(&context, &name).await?.ok_or_else(|| records::missing(&context, &name))?;
        records::check_kind(&state, ReaderKind::Capture)?;
        Ok(state.checkpoints[0].source.take())
    }

    pub async fn remove(self) -> Result<()> {
        steering::remove(&self.0.context, &self.0.definition.name).await
    }
}

impl std::fmt::Debug for Tap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Tap").field(&self.0.definition.name).finish()
    }
}
