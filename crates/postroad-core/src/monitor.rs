//! Counts what happens, and logs faults: a repeating one once a minute.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::faults::{self, Fault, Severity};
use crate::store::Depth;
use crate::{Error, lock};

const QUIET: Duration = Duration::from_secs(60);
const SUBJECTS_REMEMBERED: usize = 1024;

/// Something that happens in normal running.
#[derive(Clone, Copy, Debug)]
pub enum Counter {
    Sent,
    Handled,
    Snoozed,
    TimersFired,
    Cancelled,
    TimersSuperseded,
    InstancesStarted,
    InstancesCompleted,
    WorkflowsReplayed,
    OccurrencesSent,
    AgentsStarted,
    Relayed,
    TenantPolls,
    IndexesRebuilt,
}

/// A present value.
#[derive(Clone, Copy, Debug)]
pub enum Gauge {
    Leader,
    Agents,
    WaitingAgents,
    AdvisedNodes,
    Load,
    Connections,
    ConnectionBudget,
    StoresOwned,
    StoresBraked,
    CircuitsOpen,
}

const GAUGE_NAMES: [&str; 10] = [
    "postroad_leader",
    "postroad_agents_held",
    "postroad_agents_waiting",
    "postroad_advised_nodes",
    "postroad_node_load",
    "postroad_connections",
    "postroad_connection_budget",
    "postroad_stores_owned",
    "postroad_stores_braked",
    "postroad_circuits_open",
];

const COUNTER_NAMES: [&str; 14] = [
    "postroad_messages_sent_total",
    "postroad_messages_handled_total",
    "postroad_messages_snoozed_total",
    "postroad_timers_fired_total",
    "postroad_timers_cancelled_total",
    "postroad_timers_superseded_total",
    "postroad_instances_started_total",
    "postroad_instances_completed_total",
    "postroad_workflows_replayed_total",
    "postroad_occurrences_sent_total",
    "postroad_agents_started_total",
    "postroad_messages_relayed_total",
    "postroad_tenant_polls_total",
    "postroad_indexes_rebuilt_total",
];

#[derive(Clone, Debug, Default)]
pub struct Monitor(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    counters: [AtomicU64; COUNTER_NAMES.len()],
    gauges: Mutex<[Option<u64>; GAUGE_NAMES.len()]>,
    faults: Mutex<FaultCounts>,
    /// By store.
    depths: Mutex<BTreeMap<String, Vec<Depth>>>,
}

#[derive(Debug, Default)]
struct FaultCounts {
    seen: BTreeMap<u32, u64>,
    logged: BTreeMap<(u32, String), Instant>,
}

impl Monitor {
    pub fn count(&self, counter: Counter, times: usize) {
        self.0.counters[counter as usize].fetch_add(times as u64, Relaxed);
    }

    pub fn counted(&self, counter: Counter) -> u64 {
        self.0.counters[counter as usize].load(Relaxed)
    }

    /// With `None`, this node has no such value, and the gauge is left out.
    pub fn set(&self, gauge: Gauge, value: Option<usize>) {
        lock(&self.0.gauges)[gauge as usize] = value.map(|value| value as u64);
    }

    /// With `None`, this node no longer reads that store's gauges.
    pub fn set_depths(&self, store: &str, depths: Option<Vec<Depth>>) {
        let known = &mut lock(&self.0.depths);
        match depths {
            Some(depths) => known.insert(store.into(), depths),
            None => known.remove(store),
        };
    }

    /// Counts a fault that the caller is told of, and so needs no log line.
    pub fn count_fault(&self, fault: &Fault, times: usize) {
        *lock(&self.0.faults).seen.entry(fault.id()).or_default() += times as u64;
    }

    /// Counts a fault and logs it, unless it was logged lately for the same `subject`.
    pub fn report(&self, subject: &str, error: &Error) {
        let (fault, now) = (error.fault(), Instant::now());
        // A brake counts and logs for itself.
        if fault == faults::STORE_BRAKED {
            return;
        }
        self.count_fault(fault, 1);
        {
            let logged = &mut lock(&self.0.faults).logged;
            let entry = (fault.id(), subject.to_owned());
            if logged.get(&entry).is_some_and(|at| now - *at < QUIET) {
                return;
            }
            if logged.len() >= SUBJECTS_REMEMBERED {
                logged.clear();
            }
            logged.insert(entry, now);
        }
        self.log(error);
    }

    pub(crate) fn log(&self, error: &Error) {
        let fault = error.fault();
        match fault.severity() {
            Severity::Info => tracing::info!(target: "postroad", fault = fault.id(), "{error}"),
            Severity::Warning => tracing::warn!(target: "postroad", fault = fault.id(), "{error}"),
            Severity::Error => tracing::error!(target: "postroad", fault = fault.id(), "{error}"),
        }
    }

    pub fn metrics(&self) -> Metrics {
        let counters = COUNTER_NAMES.iter().zip(&self.0.counters).map(|(name, n)| (*name, n.load(Relaxed)));
        let seen = &lock(&self.0.faults).seen;
        let faults = faults::ALL.iter().map(|f| (f.metric(), seen.get(&f.id()).copied().unwrap_or(0)));
        let gauges = GAUGE_NAMES.into_iter().zip(*lock(&self.0.gauges));
        let gauges = gauges.filter_map(|(name, n)| Some((name, n?)));
        let mut depths = Vec::new();
        for (store, queues) in &*lock(&self.0.depths) {
            depths.extend(queues.iter().map(|depth| QueueDepth {
                store: store.clone(),
                queue: depth.queue.clone(),
                ready: depth.ready,
                claimed: depth.claimed,
                scheduled: depth.scheduled,
                dead: depth.dead,
                oldest_ready: depth.oldest_ready,
            }));
        }
        Metrics(counters.chain(faults).chain(gauges).collect(), depths)
    }
}

/// The counters and gauges of one bus and its node, at one moment.
#[derive(Clone, Debug)]
pub struct Metrics(BTreeMap<&'static str, u64>, Vec<QueueDepth>);

/// The messages of one queue in one store, when this node last counted them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueDepth {
    pub store: String,
    pub queue: String,
    pub ready: u64,
    pub claimed: u64,
    /// Timers, and messages that wait for a retry.
    pub scheduled: u64,
    pub dead: u64,
    pub oldest_ready: Duration,
}

impl Metrics {
    /// The counter or gauge with this name.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.0.get(name).copied()
    }

    /// How often `fault` has happened.
    pub fn faults(&self, fault: &Fault) -> u64 {
        self.get(fault.metric()).unwrap_or(0)
    }

    /// The queues of the stores whose gauges this node reads. Each store's are read by one node of the app.
    pub fn depths(&self) -> &[QueueDepth] {
        &self.1
    }

    /// Every counter and gauge, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, count)| (*name, *count))
    }
}
