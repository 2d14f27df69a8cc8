//! The nodes, and what befalls them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use postroad::{Bus, Node, faults};
use postroad_core::store::{Cluster, Control, Inspection, Pace, Upkeep};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::link::Link;
use crate::plan::Part;
use crate::{World, agents, costs};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Disturbance {
    Crash,
    Restart,
    /// Its calls and its handlers stand still.
    Pause,
    /// Its calls fail, and its handlers go on.
    Partition,
    /// Its calls are carried out, and get no answers.
    Deafness,
    /// The store is away for all nodes.
    Outage,
    GuestOutage,
    /// Of the store's clock, either way.
    ClockJump,
    /// Each node in turn is replaced by one of the new build, or now and then of the old.
    Deploy,
    /// An operator replays dead letters, pauses a type, and meddles with agents.
    Operator,
}

impl Disturbance {
    pub const ALL: [Self; 10] = {
        use Disturbance::*;
        [Crash, Restart, Pause, Partition, Deafness, Outage, GuestOutage, ClockJump, Deploy, Operator]
    };
}

pub(crate) struct Process {
    pub node: Node,
    pub link: Arc<Link>,
    pub is_old: bool,
}

pub(crate) struct Fleet {
    world: Arc<World>,
    processes: Vec<Process>,
    leaving: JoinSet<()>,
    pub disturbances: BTreeMap<Disturbance, usize>,
}

/// A task that is restarted hides a panic, and no fault of the simulation excuses one.
fn check_tasks(world: &World, bus: &Bus) {
    let is_a_bug = |id| {
        [faults::TASK_RESTARTED, faults::NODE_FAILED, faults::TIMERS_STALLED].map(|it| it.id()).contains(&id)
    };
    for recent in bus.monitor().recent_faults().iter().filter(|recent| is_a_bug(recent.id)) {
        world.ledger.violate(format!("G9: a task of a node broke: {recent:?}"));
    }
}

impl Fleet {
    pub async fn start(world: &Arc<World>) -> Self {
        let mut processes = Vec::new();
        for index in 0..world.plan.nodes {
            processes.push(world.start(index < world.plan.old_nodes).await);
        }
        Self { world: world.clone(), processes, leaving: JoinSet::new(), disturbances: BTreeMap::new() }
    }

    pub fn bus(&self) -> &Bus {
        self.processes[0].node.bus()
    }

    pub fn links(&self) -> Vec<Arc<Link>> {
        self.processes.iter().map(|process| process.link.clone()).collect()
    }

    pub async fn disturb(&mut self) {
        use Disturbance::*;
        let world = &self.world.clone();
        let index = world.below(self.processes.len() as u64) as usize;
        // Up to twice the time after which a node is evicted.
        let (link, lasts) = (self.processes[index].link.clone(), Duration::from_millis(world.below(20_000)));
        let odds = [&Disturbance::ALL[..], &[Crash, Crash, Crash, Pause, Pause]].concat();
        let disturbance = odds[world.below(odds.len() as u64) as usize];
        *self.disturbances.entry(disturbance).or_default() += 1;
        world.ledger.note(format!("{disturbance:?} of {index}, for {lasts:?}"));
        match disturbance {
            Crash => {
                link.doom(world.below(40)).await;
                let Process { node, is_old, .. } = self.processes.remove(index);
                check_tasks(world, node.bus());
                node.crash().await;
                self.processes.insert(index, world.start(is_old).await);
            }
            Restart => self.replace(index, self.processes[index].is_old).await,
            Pause => link.pause(lasts),
            Partition => link.refuse(lasts),
            Deafness => link.deafen(lasts),
            Outage => _ = self.leaving.spawn(costs::outage(world.clone(), self.links(), lasts)),
            GuestOutage => world.guests.disturb(world.below(4), lasts),
            // Far enough for timers to be overdue, and not for an id or a parked message to have had its time.
            ClockJump => world.shift_clocks(world.below(180_000_000) as i64 - 90_000_000).await,
            Deploy => {
                let is_old = world.below(4) == 0;
                for index in 0..self.processes.len() {
                    self.replace(index, is_old).await;
                    sleep(Duration::from_millis(world.below(1_500))).await;
                }
            }
            Operator => self.operate().await,
        }
    }

    async fn replace(&mut self, index: usize, is_old: bool) {
        let world = self.world.clone();
        let Process { node, .. } = std::mem::replace(&mut self.processes[index], world.start(is_old).await);
        self.leaving.spawn(async move {
            let bus = node.bus().clone();
            let _ = node.shutdown().await;
            check_tasks(&world, &bus);
        });
    }

    async fn operate(&mut self) {
        let world = &self.world;
        for store in world.stores() {
            let first = store.now().await.unwrap_or_default();
            world.replay(store, 3, Pace { first, gap: Duration::from_secs(world.below(3)) }).await;
        }
        if world.plan.has(Part::Agents) {
            agents::meddle(world).await;
        }
        // It pauses for a while one type that some node handles, and turns the history of its queue on or off.
        let members = world.store.members().await.expect("members");
        let handled = Vec::from_iter(members.into_iter().flat_map(|(_, node)| node.handles));
        let Some(address) = handled.get(world.below(handled.len().max(1) as u64) as usize).cloned() else {
            return;
        };
        let keep = (world.below(2) == 0).then_some(Duration::from_secs(60));
        let (store, pause) = (world.store.clone(), Duration::from_millis(world.below(8_000)));
        self.leaving.spawn(async move {
            for control in [Control::History(keep), Control::Pause(address.name.clone())] {
                store.control(&address.queue, control).await.expect("a control");
            }
            sleep(pause).await;
            store.control(&address.queue, Control::Resume(address.name)).await.expect("a control");
        });
    }

    /// Ends the faults. One node of the new build must be enough for all that the old one lacks.
    pub async fn calm(&mut self) {
        if self.processes.iter().all(|process| process.is_old) {
            self.replace(0, false).await;
        }
        self.processes.iter().for_each(|process| process.link.set_loss(0));
        std::mem::take(&mut self.leaving).join_all().await;
    }

    pub fn check(&self) {
        self.processes.iter().for_each(|process| check_tasks(&self.world, process.node.bus()));
    }
}
