//! What a process knows of its cluster. It outlasts a membership, and so a restore of the store.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use postroad_core::store::{OWN_LEASE, StoreKind, Vitals};
use postroad_core::{Counter, Gauge, Result, after, faults, limits, lock, scope};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::timeout_at;

use super::LeaseGuard;
use crate::context::Context;
use crate::placement::Meter;
use crate::wiring::Wiring;

/// How many wishes for a lease are served at once.
const REQUESTS: usize = 1_000;

/// A user's wish for a lease, and where the answer goes.
pub(super) type Request = (String, oneshot::Sender<Result<Option<LeaseGuard>>>);

#[derive(Default)]
pub(crate) struct Agency {
    /// The highest tokens that it has seen: the store's, and an outside election's.
    pub token: AtomicI64,
    pub elected: AtomicI64,
    pub relist: Notify,
    /// It is the oldest member of its app, and some member runs agents.
    pub is_eldest: AtomicBool,
    pub has_hosts: AtomicBool,
    pub(super) advice: Mutex<Option<serde_json::Value>>,
    /// There only while the node runs.
    requests: Mutex<Option<(mpsc::Sender<Request>, mpsc::Receiver<Request>)>>,
    pub(super) meter: Mutex<Option<Meter>>,
    name: OnceLock<String>,
    beats: AtomicU64,
}

impl Agency {
    pub fn start(&self, wiring: &Wiring) {
        let host = || std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
        let host =
            || host().or_else(|| ["HOSTNAME", "COMPUTERNAME"].iter().find_map(|v| std::env::var(v).ok()));
        self.name
            .get_or_init(|| wiring.agents.node_name.clone().or_else(host).unwrap_or_default().trim().into());
        *lock(&self.requests) = Some(mpsc::channel(REQUESTS));
        let capacity = wiring.agents.capacity.clone();
        *lock(&self.meter) = capacity.map(|capacity| Meter::start(capacity, wiring.settings.heartbeat));
    }

    pub fn stop(&self) {
        (*lock(&self.meter), *lock(&self.requests)) = (None, None);
    }

    pub(super) fn take_requests(&self) -> Vec<Request> {
        let mut requests = lock(&self.requests);
        std::iter::from_fn(|| requests.as_mut()?.1.try_recv().ok()).take(REQUESTS).collect()
    }

    /// What goes with the next heartbeat. It never waits for a monitor.
    pub fn vitals(&self, context: &Context, round_trip: Duration) -> Vitals {
        let load = lock(&self.meter).as_ref().and_then(Meter::load);
        context.monitor.set(Gauge::Load, load.map(usize::from));
        Vitals {
            name: self.name.get().cloned().unwrap_or_default(),
            load,
            token: self.token.load(SeqCst),
            elected: self.elected.load(SeqCst),
            handled: context.monitor.counted(Counter::Handled),
            beat_micros: round_trip.as_micros() as u64,
            advice: lock(&self.advice).clone(),
            faults: Vitals::abridge(context.monitor.recent_faults()),
            setbacks: context.wiring.links.setbacks(),
            serial: self.beats.fetch_add(1, SeqCst) + 1,
            wiped: context.vault.wiped(),
        }
    }
}

/// Asks through the coordinator, so that a lease whose answer is lost or unwanted is always released.
pub(crate) async fn request_lease(context: &Context, name: &str) -> Result<Option<LeaseGuard>> {
    limits::check_name("the lease", name)?;
    check_not_nested(context).await?;
    let requests = lock(&context.agency.requests).as_ref().map(|(requests, _)| requests.clone());
    let (answer, answered) = oneshot::channel();
    let asked = async {
        requests?.send((format!("{OWN_LEASE}{name}"), answer)).await.ok()?;
        context.signals.coordinator.notify_one();
        answered.await.ok()
    };
    let no_node = || faults::NO_NODE.error(format!("the lease {name:?} needs a node that is a member"));
    let patience = after(context.wiring.settings.node_timeout.max(Duration::from_secs(30)));
    timeout_at(patience, asked).await.ok().flatten().unwrap_or_else(|| Err(no_node()))
}

/// Fails if the caller is a step that has SQLite's one transaction, for which the coordinator would wait.
pub(super) async fn check_not_nested(context: &Context) -> Result<()> {
    if context.store.kind() == StoreKind::Sqlite && scope::current().is_some() {
        context.store.begin().await?.rollback().await?;
    }
    Ok(())
}
