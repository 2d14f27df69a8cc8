//! What the bus, the node and the steps of one process share.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad_core::store::{Effects, Outcome, Sent, SharedStore, Wake};
use postroad_core::{Counter, Entropy, Letter, Monitor, faults};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::agents::Agency;
use crate::node::Running;
use crate::replies::Waiters;
use crate::testing::Probe;
use crate::wiring::Wiring;

pub(crate) struct Context {
    pub store: SharedStore,
    pub monitor: Monitor,
    pub entropy: Entropy,
    pub id_window: Duration,
    pub wiring: Wiring,
    pub signals: Arc<Signals>,
    pub waiters: Waiters,
    pub running: Running,
    /// The queues that the last read found paused.
    pub paused: Mutex<Vec<String>>,
    pub agency: Agency,
    /// The user has asked for shutdown.
    pub closing: CancellationToken,
    /// That, or an operator has asked the node to drain.
    pub stopping: CancellationToken,
    /// Shutdown has reached its deadline.
    pub out_of_time: CancellationToken,
    pub probe: Option<Arc<Probe>>,
}

/// Wakes this process's own node.
#[derive(Debug, Default)]
pub(crate) struct Signals {
    pending: AtomicU8,
    pub dispatcher: Notify,
    pub scheduler: Notify,
    pub coordinator: Notify,
}

impl Signals {
    pub fn wake(&self, wake: Wake) {
        if wake.has(Wake::TIMERS) {
            self.scheduler.notify_one();
        }
        if wake.has(Wake::NODES) || wake.has(Wake::AGENTS) {
            self.coordinator.notify_one();
        }
        if wake.0 & !self.pending.fetch_or(wake.0, SeqCst) != 0 {
            self.dispatcher.notify_one();
        }
    }

    pub fn take(&self) -> Wake {
        Wake(self.pending.swap(0, SeqCst))
    }
}

impl Context {
    pub fn new(store: SharedStore, monitor: Monitor, wiring: Wiring) -> Self {
        let signals = Arc::new(Signals::default());
        let woken = signals.clone();
        store.on_commit(Arc::new(move |wake| woken.wake(wake)));
        let closing = CancellationToken::new();
        Self {
            store,
            monitor,
            entropy: Entropy::default(),
            id_window: postroad_stores::StoreOptions::new("").id_window(),
            wiring,
            signals,
            waiters: Waiters::default(),
            running: Running::default(),
            paused: Mutex::default(),
            agency: Agency::default(),
            stopping: closing.child_token(),
            closing,
            out_of_time: CancellationToken::new(),
            probe: None,
        }
    }

    pub fn poll_interval(&self) -> Duration {
        self.wiring.settings.poll_interval.unwrap_or_else(|| self.store.poll_interval())
    }

    /// Wakes this node and the others.
    pub fn wake(&self, wake: Wake) {
        if wake != Wake::NONE {
            self.signals.wake(wake);
            self.store.announce(wake);
        }
    }

    /// Counts letters that the store has taken.
    pub fn count_sent<'a>(&self, letters: impl IntoIterator<Item = &'a Letter>, sent: &[Sent]) {
        for (letter, sent) in letters.into_iter().zip(sent) {
            let name = &letter.envelope.name;
            if sent.duplicate {
                self.monitor.count_fault(faults::DUPLICATE, 1);
            } else if sent.copies == 0 {
                self.monitor
                    .report(name, &faults::NO_SUBSCRIPTION.error(format!("no subscription takes {name:?}")));
            } else {
                self.monitor.count(Counter::Sent, 1);
            }
            if let Some(probe) = self.probe.as_ref().filter(|_| !sent.duplicate) {
                probe.sent(letter);
            }
        }
    }

    /// Follows up on steps that have committed.
    pub fn committed(&self, steps: &[Effects], sent: &[Sent]) {
        let letters = || steps.iter().flat_map(|step| &step.letters);
        self.count_sent(letters(), sent);
        let mut wake = Wake::of(letters());
        for (receipt, outcome) in steps.iter().flat_map(|step| &step.outcomes) {
            match outcome {
                Outcome::Retry { .. } if receipt.keyed.is_none() => wake = wake | Wake::TIMERS,
                // It is back in its queue if its instance came meanwhile.
                Outcome::Parked { .. } => wake = wake | Wake::TIMERS | Wake::MESSAGES,
                _ => {}
            }
        }
        for changes in steps.iter().filter_map(|step| step.changes.as_deref()) {
            if !changes.withdrawn.is_empty() {
                wake = wake | Wake::MESSAGES | Wake::HOLDS | Wake::PURGED;
            } else if !changes.transfers.is_empty() {
                wake = wake | Wake::MESSAGES;
            }
        }
        self.wake(wake);
        steps.iter().flat_map(|step| &step.replies).for_each(|reply| self.waiters.deliver(reply));
    }
}
