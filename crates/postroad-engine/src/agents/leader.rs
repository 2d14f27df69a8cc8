//! What the leader does: it writes down where agents should run, and advises on the number of nodes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use postroad_core::store::{Board, Placement, Presence, Wake};
use postroad_core::{Gauge, NodeId, Result, faults, lock};
use tokio::time::Instant;

use super::Lease;
use crate::context::Context;
use crate::placement::{Adviser, Capacity, Decision, Signs, Why};

/// How many evaluations agents may wait for before that is a fault.
const PATIENCE: u32 = 3;
/// A backlog is counted no further, so that counting stays cheap.
const BACKLOG: usize = 100_000;

/// One term of leadership.
pub(super) struct Leader {
    pub lease: Lease,
    since: Instant,
    adviser: Adviser,
    waiting: usize,
    waited: u32,
    /// What each node had handled at the last evaluation.
    handled: (Instant, BTreeMap<NodeId, u64>),
}

pub(super) async fn backlog(context: &Context) -> Result<(u64, Duration)> {
    let rules = lock(&context.paused).clone();
    let mut lanes = context.wiring.lanes(&rules);
    lanes.extend(context.lanes_in(&Vec::from_iter(context.wiring.whole_queues()), &rules).await?);
    context.store.backlog(&lanes, BACKLOG).await
}

impl Leader {
    pub fn new(lease: Lease) -> Self {
        let (since, adviser) = (Instant::now(), Adviser::new(lease.0.context.wiring.agents.scaling));
        Self { lease, since, adviser, waiting: 0, waited: 0, handled: (since, BTreeMap::new()) }
    }

    fn context(&self) -> &Arc<Context> {
        &self.lease.0.context
    }

    /// Writes what the plan changes, and nothing if it changes nothing.
    pub async fn place(&mut self, board: &Board, plan: &BTreeMap<&str, Decision>) -> Result<()> {
        self.waiting = plan.values().filter(|decision| decision.why.waits()).count();
        let is_unassigned = |uri: &&&str| {
            board.holder(uri).is_none() && !board.agents.get(**uri).is_some_and(|agent| agent.paused)
        };
        self.context().monitor.set(Gauge::UnassignedAgents, Some(plan.keys().filter(is_unassigned).count()));
        let (mut placements, unmet) = (Vec::new(), Why::PinUnmet.to_string());
        for (uri, Decision { node, why }) in plan {
            let unchanged = board.agents.get(*uri).is_some_and(|record| {
                // An agent that stays keeps the reason for its last move.
                let stays = *why == Why::Stays && record.why != unmet;
                record.node == *node && (stays || record.why == why.to_string())
            });
            placements.extend((!unchanged).then(|| Placement {
                uri: (*uri).into(),
                node: *node,
                why: why.to_string(),
            }));
        }
        let mut forgotten = Vec::new();
        for (uri, record) in board.agents.iter().filter(|(uri, _)| !plan.contains_key(uri.as_str())) {
            const WHY: &str = "no node offers it";
            placements.extend((record.why != WHY).then(|| Placement {
                uri: uri.clone(),
                node: None,
                why: WHY.into(),
            }));
            forgotten.extend((record.pin.is_none() && !record.paused).then(|| uri.clone()));
        }
        if placements.is_empty() && forgotten.is_empty() {
            return Ok(());
        }
        let context = self.context();
        match context
            .store
            .place(context.wiring.app_name(), self.lease.0.epoch, &placements, &forgotten)
            .await
        {
            Err(error) if error.is(faults::MEMBERSHIP_LOST) => {
                drop(self.lease.lose("the fence refused a plan"))
            }
            result => result?,
        }
        context.wake(Wake::AGENTS);
        Ok(())
    }

    /// Reports what is amiss, and advises. `nodes` are all of the app's that do not drain.
    pub async fn evaluate(&mut self, nodes: &[&Presence]) -> Result<()> {
        let (context, now) = (self.context().clone(), Instant::now());
        let lines = context.wiring.agents.capacity.as_ref().map(Capacity::lines);
        self.waited = if self.waiting > 0 { self.waited.saturating_add(1) } else { 0 };
        let waiting = if self.waited >= PATIENCE { self.waiting } else { 0 };
        context.monitor.set(Gauge::WaitingAgents, Some(waiting));
        if waiting > 0 {
            let message = format!("{waiting} agents wait for a node with headroom");
            context.monitor.report("", &faults::AGENTS_WAITING.error(message));
        }
        // A node that is new since the last evaluation may not have had time for a reading.
        let unread = |node: &&&Presence| node.offer.is_some() && node.vitals.load.is_none();
        for Presence { node, .. } in nodes.iter().filter(unread).filter(|_| lines.is_some()) {
            if self.handled.1.contains_key(node) {
                let error = faults::NO_LOAD_READING.error(format!("node {node} tells no load"));
                context.monitor.report(&node.to_string(), &error);
            }
        }

        let (backlog, oldest) = backlog(&context).await?;
        let counts = nodes.iter().map(|node| (node.node, node.vitals.handled)).collect();
        let (then, before) = std::mem::replace(&mut self.handled, (now, counts));
        let handled =
            nodes.iter().filter_map(|node| node.vitals.handled.checked_sub(*before.get(&node.node)?));
        let mut round_trips =
            Vec::from_iter(nodes.iter().map(|node| node.vitals.beat_micros).filter(|n| *n > 0));
        round_trips.sort_unstable();
        let advice = self.adviser.advise(&Signs {
            at: now - self.since,
            loads: nodes.iter().map(|node| node.vitals.load).collect(),
            lines,
            waiting_agents: self.waiting,
            backlog,
            oldest,
            handled_per_second: handled.map(|n| n as f64).sum::<f64>()
                / (now - then).as_secs_f64().max(0.001),
            store_latency: Duration::from_micros(
                round_trips.get(round_trips.len() / 2).copied().unwrap_or(0),
            ),
        });
        context.monitor.set(Gauge::AdvisedNodes, Some(advice.nodes));
        *lock(&context.agency.advice) = serde_json::to_value(advice).ok();
        Ok(())
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        *lock(&self.context().agency.advice) = None;
        self.context().monitor.set(Gauge::AdvisedNodes, None);
        self.context().monitor.set(Gauge::WaitingAgents, None);
        self.context().monitor.set(Gauge::UnassignedAgents, None);
    }
}
