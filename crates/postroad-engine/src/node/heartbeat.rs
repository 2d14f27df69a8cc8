//! The heartbeat: it proves this node alive, evicts silent ones, and watches this process for hangs.
//!
//! It has a thread, a runtime and a connection of its own, so that a busy or blocked application cannot stop it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad_core::store::{Pulse, Standing, StoreKind, Wake};
use postroad_core::{Error, NodeId, Result, Safeguard, after, faults, lock};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::End;
use super::detector::Detector;
use super::visit::Host;
use crate::agents::Confirmed;
use crate::context::Context;
use crate::latest::Latest;
use crate::wiring::{Route, Settings};

/// How long leaving may take, so that shutdown ends even when the store is silent.
const LEAVING: Duration = Duration::from_secs(4);

/// The handlers that are running, with their deadlines.
#[derive(Default)]
pub(crate) struct Running {
    handlers: Mutex<BTreeMap<u64, (Instant, Arc<Route>)>>,
    next: AtomicU64,
    /// Grows for as long as the application's runtime makes progress.
    pub progress: AtomicU64,
    /// Each dispatcher has a clone while it has yet to take in the end of a step.
    pub busy: Arc<()>,
}

pub(crate) struct Watched<'a>(&'a Running, u64);

impl Running {
    pub fn is_settled(&self) -> bool {
        Arc::strong_count(&self.busy) == 1
    }

    pub fn watch(&self, deadline: Instant, route: &Arc<Route>) -> Watched<'_> {
        let number = self.next.fetch_add(1, Relaxed);
        lock(&self.handlers).insert(number, (deadline, route.clone()));
        Watched(self, number)
    }
}

impl Drop for Watched<'_> {
    fn drop(&mut self) {
        lock(&self.0.handlers).remove(&self.1);
    }
}

/// What the heartbeat has learnt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Roster {
    pub nodes: Vec<(NodeId, Standing)>,
    /// Members that have missed beats. They keep what they hold, and are given nothing.
    pub quiet: Vec<NodeId>,
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    Beat,
    Drain,
    Leave,
}

/// The dispatcher's end of the heartbeat. Dropping it stops the heartbeat without a word to the store.
pub(super) struct Heartbeat {
    pub roster: watch::Receiver<Roster>,
    /// Until when no other node can have evicted this one, less a margin in which to stand down.
    pub confirmed: Arc<Confirmed>,
    pub orders: watch::Sender<Order>,
}

impl Heartbeat {
    pub fn start(context: &Arc<Context>, host: &Host) -> Result<Self> {
        let node = host.node;
        let ((report, roster), (orders, ordered)) =
            (watch::channel(Roster::default()), watch::channel(Order::Beat));
        let (pulse, confirmed) = (context.store.pulse(node), Arc::new(Confirmed::default()));
        let beating = Beating {
            context: context.clone(),
            node,
            pulse,
            report,
            for_visits: host.roster.clone(),
            detector: Detector::default(),
            next_verdict: None,
            evicting: None,
            confirmed: confirmed.clone(),
            round_trip: Duration::ZERO,
        };
        if context.store.kind() == StoreKind::Memory {
            // Its other nodes share this runtime, and a simulation must have no second thread.
            tokio::spawn(beating.run(ordered));
        } else {
            let failed =
                |error| faults::NODE_FAILED.error(format!("could not start the heartbeat's thread: {error}"));
            let thread = std::thread::Builder::new().name("postroad-heartbeat".into());
            let run = move || -> std::io::Result<()> {
                tokio::runtime::Builder::new_current_thread()
                    .enable_all()
                    .build()?
                    .block_on(beating.run(ordered));
                Ok(())
            };
            thread.spawn(run).map_err(failed)?;
        }
        Ok(Self { roster, confirmed, orders })
    }

    pub fn beat_now(&self) {
        self.orders.send_modify(|_| {});
    }

    pub fn drain(&self) {
        self.orders.send_replace(Order::Drain);
    }

    /// Ends the membership and waits for the heartbeat to stop. Returns how the store says that it ended.
    pub async fn leave(mut self, context: &Context) -> Option<End> {
        self.orders.send_replace(Order::Leave);
        let ended = async { while self.roster.changed().await.is_ok() {} };
        if timeout(LEAVING, ended).await.is_err() {
            report_unleft(context, "the store did not answer");
        }
        self.roster.borrow().end.clone()
    }
}

fn report_unleft(context: &Context, why: &str) {
    let message = format!("the node could not leave, so what it holds waits for its eviction: {why}");
    context.monitor.report("", &faults::HEARTBEAT_FAILED.error(message));
}

struct Beating {
    context: Arc<Context>,
    node: NodeId,
    pulse: Box<dyn Pulse>,
    report: watch::Sender<Roster>,
    for_visits: Arc<Latest<Roster>>,
    detector: Detector,
    /// When the most silent member's time is up.
    next_verdict: Option<Instant>,
    /// The member whose eviction has had no answer, and how long it had been silent.
    evicting: Option<(NodeId, Duration)>,
    confirmed: Arc<Confirmed>,
    round_trip: Duration,
}

impl Beating {
    async fn run(mut self, mut orders: watch::Receiver<Order>) {
        let Settings { heartbeat, node_timeout, .. } = self.context.wiring.settings;
        let (mut watchdog, mut announced) = (Watchdog::default(), Order::Beat);
        loop {
            let (order, started) = (*orders.borrow_and_update(), Instant::now());
            if order == Order::Leave {
                // The last beat tells a node that lost a lease whether it was replaced.
                let leaving = async { (self.beat(true).await, self.pulse.leave().await) };
                tokio::select! {
                    biased;
                    (_, left) = leaving => if let Err(error) = left {
                        report_unleft(&self.context, error.message());
                    },
                    // Its end of the channel has given up waiting.
                    _ = orders.wait_for(|_| false) => {}
                }
                return;
            }
            if let Some(hang) = watchdog.check(&self.context) {
                // First, since others take over as soon as it is evicted.
                self.confirmed.revoke();
                self.context.monitor.report("", &hang);
                let _ = timeout_at(after(node_timeout), self.pulse.evict(self.node, None)).await;
                return self.report.send_modify(|roster| roster.end = Some(End::Lost));
            }
            let beaten = self.beat(order == Order::Drain).await;
            self.context.governor.main_is_down.set(beaten.is_err());
            match beaten {
                Ok(()) if self.report.borrow().end.is_some() => return,
                Ok(()) if std::mem::replace(&mut announced, order) != order => {
                    self.context.store.announce(Wake::NODES)
                }
                Ok(()) => {}
                Err(error) => {
                    self.detector.failed();
                    let message = format!("node {} could not beat: {}", self.node, error.message());
                    self.context.monitor.report("", &faults::HEARTBEAT_FAILED.error(message));
                }
            }
            let next = self.next_verdict.take().map_or(started + heartbeat, |at| at.min(started + heartbeat));
            if let Ok(Err(_)) = timeout_at(next, orders.changed()).await {
                return;
            }
            if *orders.borrow() == Order::Beat {
                // However often others ask, beats do not run back to back.
                sleep_until(started + heartbeat.min(Duration::from_millis(20))).await;
            }
        }
    }

    async fn beat(&mut self, draining: bool) -> Result<()> {
        let Settings { heartbeat, node_timeout, .. } = self.context.wiring.settings;
        let (vitals, started) = (self.context.agency.vitals(&self.context, self.round_trip), Instant::now());
        // Short enough that a silent connection is replaced before others lose patience.
        let patience = node_timeout / 3;
        let beats =
            by(after(patience), self.context.timed("heartbeat", self.pulse.beat(draining, &vitals))).await?;
        self.round_trip = started.elapsed();
        // An eviction takes up to three times a beat's round trips, and must fit wherever a beat does.
        let evictions_end = after(patience.max(self.round_trip * 3));
        let end = match beats.iter().find(|beat| beat.node == self.node).map(|beat| beat.standing) {
            Some(standing @ (Standing::Active | Standing::Draining)) => {
                if self.confirmed.extend(started, node_timeout) {
                    self.context.signals.coordinator.notify_one();
                    self.context.permits.resume();
                }
                // An operator has asked for it.
                if standing == Standing::Draining && !draining {
                    self.context.stopping.cancel();
                }
                None
            }
            Some(Standing::Replaced) => Some(End::Replaced),
            Some(Standing::Gone) | None => Some(End::Lost),
        };
        if end.is_some() {
            self.confirmed.revoke();
        }
        let mut roster = Roster {
            nodes: beats.iter().map(|beat| (beat.node, beat.standing)).collect(),
            quiet: Vec::new(),
            end,
        };
        let evicted =
            self.evicting.take().filter(|(node, _)| roster.nodes.contains(&(*node, Standing::Gone)));
        evicted.into_iter().for_each(|(node, silence)| self.report_evicted(node, silence));
        let silences = self.detector.observe(&beats, Instant::now(), heartbeat + node_timeout / 3);
        for (other, silence) in silences.into_iter().filter(|(beat, _)| beat.node != self.node) {
            if silence >= other.timeout / 3 {
                roster.quiet.push(other.node);
                let due = after(other.timeout.saturating_sub(silence));
                self.next_verdict = Some(self.next_verdict.map_or(due, |at| at.min(due)));
            }
            if silence >= other.timeout
                && roster.end.is_none()
                && Safeguard::Recovery.stands()
                && by(evictions_end, self.pulse.evict(other.node, Some(other.count)))
                    .await
                    .inspect_err(|_| self.evicting = Some((other.node, silence)))?
            {
                self.report_evicted(other.node, silence);
                roster
                    .nodes
                    .iter_mut()
                    .filter(|(node, _)| *node == other.node)
                    .for_each(|node| node.1 = Standing::Gone);
            }
        }
        let members = roster.nodes.iter().filter(|(_, standing)| standing.is_member()).count();
        self.context.governor.nodes.store(members, Relaxed);
        self.context.store.divide(members);
        let is_news = |node: &(NodeId, Standing)| !self.report.borrow().nodes.contains(node);
        let has_parted = roster.nodes.iter().any(|node| !node.1.is_member() && is_news(node));
        self.context.governor.partings.fetch_add(has_parted.into(), Relaxed);
        self.for_visits.set(roster.clone());
        self.report.send_if_modified(|known| std::mem::replace(known, roster) != *known);
        Ok(())
    }

    fn report_evicted(&self, node: NodeId, silence: Duration) {
        let message = format!("node {node} was silent for {silence:.1?} and has been evicted");
        self.context.monitor.report(&node.to_string(), &faults::NODE_EVICTED.error(message));
        self.context.store.announce(Wake::NODES);
    }
}

async fn by<T>(deadline: Instant, call: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = timeout_at(deadline, call).await;
    answer.unwrap_or_else(|_| Err(faults::STORE_UNAVAILABLE.error("the store did not answer")))
}

/// Notices hangs. It counts time a beat at most at once, so that a pause of the whole process is none.
#[derive(Debug, Default)]
struct Watchdog {
    last: Option<Instant>,
    progress: u64,
    stalled: Duration,
    /// How long each handler has been seen past its deadline.
    overdue: BTreeMap<u64, Duration>,
}

impl Watchdog {
    fn check(&mut self, context: &Context) -> Option<Error> {
        let (Settings { heartbeat, hang_timeout, .. }, now) = (context.wiring.settings, Instant::now());
        let passed = self.last.replace(now).map_or(Duration::ZERO, |last| (now - last).min(heartbeat));
        let progress = context.running.progress.load(Relaxed);
        self.stalled = if std::mem::replace(&mut self.progress, progress) == progress {
            self.stalled + passed
        } else {
            Duration::ZERO
        };
        if self.stalled > hang_timeout.max(heartbeat * 2) {
            *lock(&context.vigil.stalled_at) = Some(progress);
            return Some(
                faults::RUNTIME_STALLED
                    .error(format!("the runtime has made no progress for {:.1?}", self.stalled)),
            );
        }
        let mut handlers = lock(&context.running.handlers);
        let late = handlers.iter().filter(|(_, (deadline, _))| *deadline < now);
        self.overdue = late
            .map(|(n, _)| (*n, self.overdue.get(n).map_or(Duration::ZERO, |seen| *seen + passed)))
            .collect();
        self.overdue.values().find(|overdue| **overdue >= hang_timeout)?;
        // All that are late are forgotten, so that they do not end the next membership too.
        let hung: Vec<_> = self.overdue.keys().filter_map(|number| handlers.remove(number)).collect();
        let address = &hung.first()?.1.address;
        Some(
            faults::STEP_HUNG
                .error(format!("the handler of {address} has blocked its thread past its timeout")),
        )
    }
}
