//! The named leases that a node holds, and the tasks that run under them.
//!
//! A lease is released only when its user has finished, or has been dropped. So an agent stops here before it
//! starts elsewhere.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use postroad_core::store::{Board, LEADER, OWN_LEASE, Wake};
use postroad_core::{Counter, Gauge, NodeId, Result, faults};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::agent::Work;
use super::lease::{Holding, Term};
use super::{Confirmed, Lease, runner};
use crate::context::Context;

pub(super) struct Holdings {
    context: Arc<Context>,
    node: NodeId,
    confirmed: Arc<Confirmed>,
    /// Each with when it was first seen to be stopping.
    held: BTreeMap<String, (Lease, Option<Instant>)>,
    tasks: JoinSet<()>,
}

fn is_own(uri: &str) -> bool {
    uri.starts_with(OWN_LEASE)
}

impl Holdings {
    pub fn new(context: &Arc<Context>, node: NodeId, confirmed: Arc<Confirmed>) -> Self {
        Self { context: context.clone(), node, confirmed, held: BTreeMap::new(), tasks: JoinSet::new() }
    }

    pub fn get(&self, uri: &str) -> Option<&Lease> {
        self.held.get(uri).map(|(lease, _)| lease)
    }

    pub fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.held.values().map(|(lease, _)| lease)
    }

    pub fn agents(&self) -> impl Iterator<Item = &Lease> {
        self.leases().filter(|lease| lease.uri() != LEADER && !is_own(lease.uri()))
    }

    /// Whether no work runs, and with `released`, whether the store knows. Users' own leases do not count: they
    /// end with the membership.
    pub fn have_stopped(&self, released: bool) -> bool {
        self.leases().all(|lease| is_own(lease.uri()) || lease.0.done.is_cancelled() && !released)
    }

    /// Takes those of these leases that are free.
    pub async fn acquire(&mut self, uris: &[String], term: Option<&Term>) -> Result<Vec<Lease>> {
        if uris.is_empty() {
            return Ok(Vec::new());
        }
        let context = &self.context;
        let (epoch, taken) = context.store.acquire(context.wiring.app_name(), self.node, uris).await?;
        if !taken.is_empty() && context.agency.token.fetch_max(epoch, SeqCst) >= epoch {
            return Err(
                faults::LEASE_LOST.error(format!("the new token {epoch} is not above all that were seen"))
            );
        }
        let hold = |uri: String| {
            let lost = CancellationToken::new();
            Lease(Arc::new(Holding {
                context: context.clone(),
                node: self.node,
                uri,
                epoch,
                confirmed: self.confirmed.clone(),
                term: term.cloned(),
                stop: lost.child_token(),
                lost,
                done: CancellationToken::new(),
                ended: CancellationToken::new(),
            }))
        };
        let leases = Vec::from_iter(taken.into_iter().map(hold));
        self.held.extend(leases.iter().map(|lease| (lease.uri().into(), (lease.clone(), None))));
        self.show();
        Ok(leases)
    }

    pub fn start(&mut self, lease: Lease, works: Vec<Work>, failures: u32) {
        self.context.monitor.count(Counter::AgentsStarted, usize::from(lease.uri() != LEADER));
        self.tasks.spawn(runner::run(lease, works, failures));
    }

    /// Releases the leases whose users have finished, or have had long enough to.
    pub async fn release_finished(&mut self) -> Result<()> {
        let (context, now) = (&self.context, Instant::now());
        while self.tasks.try_join_next().is_some() {}
        let mut why = "another node was elected";
        let mut finished = Vec::new();
        for (uri, (lease, since)) in &mut self.held {
            let Holding { done, lost, epoch, .. } = &*lease.0;
            let patience = context.wiring.settings.drain_timeout;
            let running = !done.is_cancelled() && !is_own(uri);
            if running && lease.is_stopping() && now - *since.get_or_insert(now) > patience {
                let message = format!("the agent {uri:?} did not stop within {patience:?}");
                context.monitor.report(uri, &faults::AGENT_SLOW_TO_STOP.error(message));
                lost.cancel();
                done.cancel();
            }
            if done.is_cancelled() {
                if uri == LEADER && context.stopping.is_cancelled() {
                    why = "its node is stopping";
                } else if uri == LEADER && lost.is_cancelled() {
                    why = "it lost its lease";
                }
                finished.push((uri.clone(), *epoch));
            }
        }
        // A task that the agent spawned may have kept a clone.
        finished.iter().filter_map(|(uri, _)| self.get(uri)).for_each(|lease| lease.0.lost.cancel());
        self.show();
        self.relinquish(&finished, why).await?;
        for (lease, _) in finished.iter().filter_map(|(uri, _)| self.held.remove(uri)) {
            lease.0.ended.cancel();
        }
        Ok(())
    }

    /// Squares what it holds with a board that was read after its last change.
    pub async fn reconcile(&mut self, board: &Board) -> Result<()> {
        for lease in self.leases() {
            if board.leases.get(lease.uri()) != Some(&(self.node, lease.0.epoch)) {
                lease.lose("the store says otherwise");
            }
        }
        // Those whose answer was lost.
        let unknown = board.leases.iter().filter(|(uri, (node, token))| {
            *node == self.node && self.get(uri).is_none_or(|lease| lease.0.epoch != *token)
        });
        let unknown = Vec::from_iter(unknown.map(|(uri, (_, token))| (uri.clone(), *token)));
        self.relinquish(&unknown, "it never learnt that it had won").await
    }

    async fn relinquish(&self, leases: &[(String, i64)], why: &str) -> Result<()> {
        if !leases.is_empty() {
            self.context.store.relinquish(self.context.wiring.app_name(), leases, why).await?;
        }
        if leases.iter().any(|(uri, _)| !is_own(uri)) {
            self.context.wake(Wake::AGENTS);
        }
        Ok(())
    }

    fn show(&self) {
        let (monitor, live) = (&self.context.monitor, |lease: &&Lease| !lease.0.lost.is_cancelled());
        monitor.set(Gauge::Leader, Some(self.get(LEADER).filter(live).iter().len()));
        monitor.set(Gauge::Agents, Some(self.agents().filter(live).count()));
    }
}

impl Drop for Holdings {
    fn drop(&mut self) {
        for (lease, _) in std::mem::take(&mut self.held).into_values() {
            if !self.context.stopping.is_cancelled() {
                lease.lose("its membership has ended");
            }
            lease.0.lost.cancel();
            lease.0.ended.cancel();
        }
        self.show();
    }
}
