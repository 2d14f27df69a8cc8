//! Counts what happens, and logs faults: a repeating one once a minute.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::faults::{self, Fault, Severity};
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
}

/// A present value.
#[derive(Clone, Copy, Debug)]
pub enum Gauge {
    Leader,
    Agents,
    WaitingAgents,
    AdvisedNodes,
    Load,
}

const GAUGE_NAMES: [&str; 5] = [
    "postroad_leader",
    "postroad_agents_held",
    "postroad_agents_waiting",
    "postroad_advised_nodes",
    "postroad_node_load",
];

const COUNTER_NAMES: [&str; 11] = [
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
];

#[derive(Clone, Debug, Default)]
pub struct Monitor(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    counters: [AtomicU64; COUNTER_NAMES.len()],
    gauges: Mutex<[Option<u64>; GAUGE_NAMES.len()]>,
    faults: Mutex<FaultCounts>,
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

    /// Counts a fault that the caller is told of, and so needs no log line.
    pub fn count_fault(&self, fault: &Fault, times: usize) {
        *lock(&self.0.faults).seen.entry(fault.id()).or_default() += times as u64;
    }

    /// Counts a fault and logs it, unless it was logged lately for the same `subject`.
    pub fn report(&self, subject: &str, error: &Error) {
        let (fault, now) = (error.fault(), Instant::now());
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
        Metrics(counters.chain(faults).chain(gauges.filter_map(|(name, n)| Some((name, n?)))).collect())
    }
}

/// The counters and gauges of one bus and its node, at one moment.
#[derive(Clone, Debug)]
pub struct Metrics(BTreeMap<&'static str, u64>);

impl Metrics {
    /// The counter or gauge with this name.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.0.get(name).copied()
    }

    /// How often `fault` has happened.
    pub fn faults(&self, fault: &Fault) -> u64 {
        self.get(fault.metric()).unwrap_or(0)
    }

    /// Every counter and gauge, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, count)| (*name, *count))
    }
}
