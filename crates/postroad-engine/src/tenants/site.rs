//! One store as one process knows it, whether or not it is open.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad_core::store::{Location, SharedStore, Wake};
use postroad_core::{Brake, Error, Monitor, StoreId, faults, lock};
use postroad_stores::StoreOptions;
use tokio::sync::{OnceCell, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::context::Signals;
use crate::events::KnownTip;
use crate::governor::DepthLimits;
use crate::replies::Waiters;

/// A tenant store is polled and gauged at least this often.
pub(crate) const LONGEST_REST: Duration = Duration::from_secs(60);
/// How idle one is taken to be before any work was seen in it.
const UNTRIED: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) enum Role {
    Main,
    Ancillary(Box<StoreOptions>),
    Tenant(Location),
}

#[derive(Debug)]
pub(crate) struct Site {
    pub name: String,
    pub id: StoreId,
    pub role: Role,
    pub store: OnceCell<SharedStore>,
    /// The main store has none.
    pub brake: Option<Arc<Brake>>,
    pub signals: Arc<Signals>,
    pub waiters: Waiters,
    pub limits: DepthLimits,
    pub tip: KnownTip,
    /// It has left the register, or moved.
    pub retired: CancellationToken,
    /// Changes whenever this node may have begun to serve it.
    pub takeovers: watch::Sender<()>,
    /// Above zero while this node has its upkeep agent.
    owners: AtomicUsize,
    /// When this node last held one of its messages, and how long it had then been idle.
    active: Mutex<(Instant, Duration)>,
    /// The first and the latest of its present run of failures.
    failing: Mutex<Option<(Instant, Instant)>>,
}

/// Makes the node a site's owner while it lives.
pub(crate) struct Ownership(Arc<Site>);

impl Site {
    pub fn new(name: &str, role: Role, options: &StoreOptions, monitor: &Monitor) -> Arc<Self> {
        let cycle = match &role {
            Role::Main => None,
            Role::Ancillary(own) => Some(own.cycle()),
            Role::Tenant(_) => Some(options.cycle()),
        };
        Arc::new(Self {
            name: name.into(),
            id: StoreId::of(name),
            role,
            store: OnceCell::new(),
            brake: cycle.map(|cycle| Arc::new(Brake::new(name, cycle, monitor))),
            signals: Arc::default(),
            waiters: Waiters::default(),
            limits: DepthLimits::default(),
            tip: KnownTip::default(),
            retired: CancellationToken::new(),
            takeovers: watch::Sender::new(()),
            owners: AtomicUsize::new(0),
            active: Mutex::new((Instant::now(), UNTRIED)),
            failing: Mutex::default(),
        })
    }

    /// Its name, unless it is the main store.
    pub fn guest_name(&self) -> Option<String> {
        (!self.is_main()).then(|| self.name.clone())
    }

    pub fn is_main(&self) -> bool {
        matches!(self.role, Role::Main)
    }

    pub fn is_ancillary(&self) -> bool {
        matches!(self.role, Role::Ancillary(_))
    }

    /// Present for a tenant store.
    pub fn location(&self) -> Option<&Location> {
        if let Role::Tenant(location) = &self.role { Some(location) } else { None }
    }

    pub fn own(self: &Arc<Self>) -> Ownership {
        self.owners.fetch_add(1, SeqCst);
        self.stir();
        Ownership(self.clone())
    }

    /// Has the node ask anew whether it serves this store.
    pub(super) fn stir(&self) {
        self.takeovers.send_replace(());
        self.signals.wake(Wake::MESSAGES | Wake::TIMERS);
    }

    pub fn is_owned(&self) -> bool {
        self.owners.load(SeqCst) > 0
    }

    pub fn saw_work(&self) {
        *lock(&self.active) = (Instant::now(), Duration::ZERO);
    }

    pub fn idle_for(&self) -> Duration {
        let (since, before) = *lock(&self.active);
        since.elapsed() + before
    }

    /// The time between two looks at it, where the main store has `usual`. A tenant store's grows while it is idle.
    pub fn interval(&self, usual: Duration) -> Duration {
        if self.location().is_some() { (self.idle_for() * 4).min(LONGEST_REST).max(usual) } else { usual }
    }

    /// How long until it is worth calling again after a failure.
    pub fn brake_wait(&self) -> Duration {
        self.brake.as_ref().map_or(Duration::ZERO, |brake| brake.wait())
    }

    pub fn wrote(&self) {
        *lock(&self.failing) = None;
    }

    /// Returns the fault to raise, if it has now been failing for `patience`.
    pub fn failed(&self, error: &Error, patience: Duration) -> Option<Error> {
        let (failing, now) = (&mut *lock(&self.failing), Instant::now());
        let first =
            failing.filter(|(_, latest)| now - *latest <= patience * 2).map_or(now, |(first, _)| first);
        *failing = Some((first, now));
        let message =
            || format!("the store {:?} has been failing for {:.0?}: {error}", self.name, now - first);
        (now - first >= patience).then(|| faults::STORE_OUTAGE.error(message()))
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        self.0.owners.fetch_sub(1, SeqCst);
        self.0.signals.wake(Wake::TIMERS | Wake::NODES);
    }
}
