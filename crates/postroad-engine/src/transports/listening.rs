//! A listener's loop: connect, receive, store, acknowledge. It never gives up.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use postroad_brokers::{Binding, Frame, Receiver, Settlement, Trouble, TroubleKind};
use postroad_core::{Counter, faults, limits};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::depot::Depot;
use super::endpoint::Opened;
use super::links::LinkState;
use crate::context::Context;
use crate::latest::Latest;
use crate::{Lease, Listener, Result};

/// What the URIs of exclusive listeners begin with.
pub(crate) const AGENT: &str = "listener://";
pub(super) const BATCH: usize = 500;
/// How long one call waits for a frame.
const WAIT: Duration = Duration::from_secs(1);
/// The least time between two calls that bring nothing.
const REST: Duration = Duration::from_millis(20);

pub(crate) struct Inlet {
    pub state: LinkState,
    pub is_exclusive: bool,
    pub(super) listener: Listener,
    pub(super) endpoint: Opened,
    /// Its own queue, `app/name`, and whether that takes replies back to the broker.
    pub(super) queue: String,
    pub(super) answers: bool,
    /// The transport's own.
    pub(super) address: Option<String>,
    /// How often it has been asked whether its broker is drained, and the last of those for which that was so.
    wishes: AtomicU64,
    pub(super) drained: Latest<u64>,
}

impl Inlet {
    pub(super) fn new(
        listener: Listener,
        queue: &str,
        endpoint: Opened,
        (is_exclusive, answers): (bool, bool),
    ) -> Arc<Self> {
        let state = LinkState::new(&listener.name, true, endpoint.transport.describe());
        let (wishes, drained) = Default::default();
        Arc::new(Self {
            state,
            is_exclusive,
            listener,
            address: endpoint.transport.address(),
            endpoint,
            queue: queue.into(),
            answers,
            wishes,
            drained,
        })
    }

    pub(super) fn wish_drained(&self) -> u64 {
        self.wishes.fetch_add(1, SeqCst) + 1
    }
}

pub(crate) async fn listen(context: Arc<Context>, inlet: Arc<Inlet>) {
    Listening::new(&context, &inlet, &context.stopping).run().await;
}

pub(crate) async fn listen_alone(lease: Lease) -> Result {
    let (context, stop) = (lease.bus().0, CancellationToken::new());
    if let Some(inlet) = context.wiring.links.inlets.iter().find(|inlet| inlet.listener.name == lease.name())
    {
        let stopping = async {
            lease.stopping().await;
            stop.cancel();
        };
        tokio::join!(biased; stopping, Listening::new(&context, inlet, &stop).run());
    }
    Ok(())
}

struct Listening<'a> {
    context: &'a Arc<Context>,
    inlet: &'a Inlet,
    stop: &'a CancellationToken,
    depot: Depot<'a>,
}

impl<'a> Listening<'a> {
    fn new(context: &'a Arc<Context>, inlet: &'a Inlet, stop: &'a CancellationToken) -> Self {
        Self { context, inlet, stop, depot: Depot::new(context, inlet, stop) }
    }

    async fn run(self) {
        while let Err(trouble) = self.receive().await {
            let wait = self.inlet.state.failed(
                self.context,
                faults::TRANSPORT_UNAVAILABLE,
                trouble.to_string(),
                trouble.after,
            );
            self.stop.run_until_cancelled(sleep(wait)).await;
        }
    }

    /// One connection. It ends well only when the listener is to stop.
    async fn receive(&self) -> Result<(), Trouble> {
        let (Self { context, inlet, stop, .. }, endpoint) = (self, &self.inlet.endpoint);
        let connect = async {
            let mut terms = endpoint.terms(context);
            // Another store's node is named by it, and that store's queue is shared in any case.
            if inlet.listener.for_this_store && endpoint.transport.binding() != Binding::Store {
                terms.name =
                    format!("{}-{}", terms.name, context.guard(false, context.store.hallmark()).await?);
            }
            endpoint.timed(endpoint.transport.receiver(&terms)).await
        };
        let Some(receiver) = stop.run_until_cancelled(connect).await else { return Ok(()) };
        let mut receiver = receiver?;
        loop {
            let wish = inlet.wishes.load(SeqCst);
            let Some(frames) = stop.run_until_cancelled(self.next(&mut *receiver, wish)).await else {
                return Ok(());
            };
            let frames = frames?;
            if !frames.is_empty() {
                let Some(settlements) = self.store(frames, receiver.puts_back()).await else { return Ok(()) };
                endpoint.timed(receiver.settle(&settlements)).await?;
                let stored = settlements.iter().filter(|it| **it == Settlement::Stored).count();
                context.monitor.counter(Counter::Received, &[&inlet.listener.name]).add(stored);
                context
                    .monitor
                    .counter(Counter::PutBack, &[&inlet.listener.name])
                    .add(settlements.len() - stored);
            }
            inlet.state.works();
        }
    }

    async fn next(&self, receiver: &mut dyn Receiver, wish: u64) -> Result<Vec<Frame>, Trouble> {
        let (inlet, rested) = (self.inlet, sleep(REST));
        let frames = inlet.endpoint.timed(receiver.receive(BATCH, WAIT)).await?;
        if frames.is_empty() {
            if wish > inlet.drained.get() && inlet.endpoint.timed(receiver.is_drained()).await? {
                inlet.drained.set(wish);
            }
            rested.await;
        }
        Ok(frames)
    }

    /// `None` if the listener is to stop before all are settled.
    async fn store(&self, frames: Vec<Frame>, puts_back: bool) -> Option<Vec<Settlement>> {
        let (mut settlements, mut letters, mut bytes) =
            (vec![Settlement::Stored; frames.len()], Vec::new(), 0);
        for (place, frame) in frames.into_iter().enumerate() {
            let letter = loop {
                match self.inlet.read(self.context, &frame).await {
                    Ok(letter) => break letter,
                    Err(trouble) if trouble.kind == TroubleKind::Away => {
                        self.depot.pause(trouble.to_string()).await?
                    }
                    Err(_) => break Some(self.inlet.unread(self.context, frame)),
                }
            };
            bytes += letter.as_ref().map_or(0, |letter| letter.size());
            letters.extend(letter.map(|letter| (place, letter)));
            if bytes >= limits::BATCH_BYTES || place + 1 == settlements.len() {
                for place in self.depot.store(std::mem::take(&mut letters), puts_back).await? {
                    settlements[place] = Settlement::PutBack;
                }
                bytes = 0;
            }
        }
        Some(settlements)
    }
}

impl Drop for Listening<'_> {
    fn drop(&mut self) {
        self.inlet.state.forget();
    }
}
