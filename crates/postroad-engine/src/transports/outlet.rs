//! A relay's connection. All the steps of a node share it, in whichever store they are.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use postroad_brokers::{Sender, Trouble};
use postroad_core::{faults, lock};
use tokio::time::sleep;

use super::endpoint::Opened;
use super::links::LinkState;
use crate::context::Context;

pub(crate) struct Outlet {
    pub state: LinkState,
    pub(super) endpoint: Opened,
    /// Where its requests are answered, and how long they wait for that.
    pub replies: Option<(String, Duration)>,
    line: Mutex<Option<Arc<dyn Sender>>>,
    connecting: tokio::sync::Mutex<()>,
    /// Its setback came from sending, so that connecting does not end it.
    refuses: AtomicBool,
}

impl Outlet {
    pub(super) fn new(queue: &str, endpoint: Opened, replies: Option<(String, Duration)>) -> Arc<Self> {
        let state = LinkState::new(queue, false, endpoint.transport.describe());
        let (line, connecting, refuses) = Default::default();
        Arc::new(Self { state, endpoint, replies, line, connecting, refuses })
    }

    /// The shared connection, or how long until it may be tried again.
    pub(super) async fn line(&self, context: &Context) -> Result<Arc<dyn Sender>, Duration> {
        let _connecting = self.connecting.lock().await;
        let wait = self.state.wait();
        if !wait.is_zero() {
            return Err(wait);
        }
        if let Some(line) = lock(&self.line).clone().filter(|line| line.is_open()) {
            return Ok(line);
        }
        self.hang_up();
        let line = self.connect(context).await.map_err(|trouble| self.held_up(context, &trouble, false))?;
        *lock(&self.line) = Some(line.clone());
        if !self.refuses.load(Relaxed) {
            self.state.works();
        }
        Ok(line)
    }

    /// A connection of the caller's own.
    pub(super) async fn connect(&self, context: &Context) -> Result<Arc<dyn Sender>, Trouble> {
        self.endpoint
            .timed(self.endpoint.transport.sender(&self.endpoint.terms(context)))
            .await
            .map(Arc::from)
    }

    /// Stops using a connection, unless it has been replaced already.
    pub(super) fn give_up(&self, line: &Arc<dyn Sender>) {
        lock(&self.line).take_if(|known| Arc::ptr_eq(known, line));
    }

    pub(super) fn held_up(&self, context: &Context, trouble: &Trouble, by_sending: bool) -> Duration {
        self.refuses.store(by_sending, Relaxed);
        self.state.failed(context, faults::TRANSPORT_UNAVAILABLE, trouble.to_string(), trouble.after)
    }

    pub(super) fn hang_up(&self) {
        *lock(&self.line) = None;
    }
}

/// Connects each relay as the node starts and after each outage, so that its topology is there and its health is known
/// though it has nothing to send.
pub(crate) async fn keep_connected(context: Arc<Context>) {
    let outlets = context.wiring.links.outlets.iter().filter(|outlet| !outlet.endpoint.terms.replies_only);
    let kept = Vec::from_iter(outlets.map(|outlet| keep(&context, outlet)));
    context.stopping.run_until_cancelled(join_all(kept)).await;
}

async fn keep(context: &Context, outlet: &Outlet) {
    loop {
        let wait = outlet.line(context).await.err();
        sleep(wait.unwrap_or(context.wiring.settings.heartbeat)).await;
    }
}
