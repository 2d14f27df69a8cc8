//! Three real nodes on the memory store, in one thread and on virtual time, replayed exactly from a seed.
//!
//! While a workload is sent, nodes crash, restart, pause and lose calls or their answers. Then the faults
//! end, all work must end too, and the ledger of what committed is checked against G1, G2 and G3,
//! as is how each saga and workflow ended, what a schedule sent, how a group ran under its limits, what
//! crossed a broker, what was made of events, and what was encrypted and erased. Agents write
//! all the while, and their commits are checked against G6. The doctor must then find nothing. With an odd seed, part of the work is in other
//! stores, which also refuse and hang.

mod agents;
mod billing;
mod brokers;
mod events;
mod guests;
mod instances;
mod ledger;
mod link;
mod outcomes;
mod secrets;
mod workload;

use std::sync::Arc;
use std::time::Duration;

use postroad::{App, Node};
use postroad_core::store::{Cluster, Control, Filter, Inspection, Pace, Shelf, Upkeep};
use postroad_core::{Entropy, Timestamp};
use postroad_stores::memory::Memory;
use tokio::time::{sleep, timeout};

use self::guests::Guests;
use self::ledger::Ledger;
use self::link::Link;

const NODES: usize = 3;
const DISTURBANCES: usize = 12;

/// What a run did. Two runs of one seed give equal reports.
#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    /// Every commit, in order, with its virtual time.
    pub trace: Vec<String>,
    pub crashes: usize,
    pub pauses: usize,
    /// What broke a guarantee. Empty in a good run.
    pub violations: Vec<String>,
}

pub fn run(seed: u64) -> Report {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime").block_on(simulate(seed))
}

struct World {
    store: Memory,
    guests: Guests,
    entropy: Entropy,
    ledger: Arc<Ledger>,
    writes: Arc<agents::Writes>,
    provider: Arc<billing::Provider>,
    accounts: Arc<events::Accounts>,
    exchange: Arc<brokers::Exchange>,
    secrets: Arc<secrets::Secrets>,
}

impl World {
    fn below(&self, bound: u64) -> u64 {
        self.entropy.bits() % bound
    }

    fn stores(&self) -> impl Iterator<Item = &Memory> {
        [&self.store].into_iter().chain(self.guests.stores())
    }

    /// Pauses for a while one type that some node handles, and turns the history of its queue on or off.
    async fn steer(&self) {
        let members = self.store.members().await.expect("members");
        let handled = Vec::from_iter(members.into_iter().flat_map(|(_, node)| node.handles));
        let Some(address) = handled.get(self.below(handled.len().max(1) as u64) as usize).cloned() else {
            return;
        };
        let keep = (self.below(2) == 0).then_some(Duration::from_secs(60));
        let (store, pause) = (self.store.clone(), Duration::from_millis(self.below(8_000)));
        tokio::spawn(async move {
            for control in [Control::History(keep), Control::Pause(address.name.clone())] {
                store.control(&address.queue, control).await.expect("a control");
            }
            sleep(pause).await;
            store.control(&address.queue, Control::Resume(address.name)).await.expect("a control");
        });
    }

    /// An old build lacks one of the handlers.
    async fn start(&self, old_build: bool) -> (Node, Arc<Link>) {
        let link = Arc::new(Link::new(&self.entropy));
        let app = instances::define(workload::app(&self.ledger, &link, old_build), &self.ledger, &link);
        let app = agents::define(app, &self.writes, &link, old_build);
        let app = events::define(billing::define(app, &self.provider, &link), &self.accounts);
        let app = secrets::define(brokers::define(app, &self.exchange, &link), &self.secrets);
        let app = self.guests.with_ancillary(self.guests.connect(app, &link));
        let store = Arc::new(self.store.through(link.clone()));
        let node = app.start_on_with(store, secrets::options(self), self.entropy.clone()).await;
        link.set_lossy(true);
        (node.expect("a node starts on a sound link"), link)
    }

    /// A process that only sends, over a link that stays lossy.
    async fn sender(&self) -> Node {
        let link = Arc::new(Link::new(&self.entropy));
        let store = Arc::new(self.store.through(link.clone()));
        let app = self.guests.connect(App::new("sender").objects(self.accounts.clone()), &link);
        let node = app
            .start_on_with(store, secrets::options(self), self.entropy.clone())
            .await
            .expect("the sender starts");
        link.set_lossy(true);
        node
    }
}

async fn simulate(seed: u64) -> Report {
    let (now, entropy) = (Timestamp::from(1_800_000_000_000_000), Entropy::seeded(seed));
    let (store, guests) = (Memory::new(usize::MAX, now), Guests::new(seed % 2 == 1, now, &entropy));
    guests.enlist(&store, &entropy).await;
    let (ledger, writes) = (Arc::new(Ledger::new()), Arc::default());
    let world = Arc::new(World {
        store,
        guests,
        entropy,
        ledger,
        writes,
        provider: Arc::default(),
        accounts: Arc::default(),
        exchange: Arc::default(),
        secrets: Arc::default(),
    });
    let mut nodes = Vec::new();
    for index in 0..NODES {
        nodes.push(world.start(index == 0).await);
    }
    let mut senders: Vec<_> =
        (0..2).map(|sender| tokio::spawn(workload::send(world.clone(), sender))).collect();
    senders.push(tokio::spawn(instances::send(world.clone())));
    senders.push(tokio::spawn(billing::send(world.clone())));
    senders.push(tokio::spawn(events::send(world.clone())));
    senders.push(tokio::spawn(brokers::send(world.clone())));
    senders.push(tokio::spawn(secrets::send(world.clone())));

    let (mut crashes, mut pauses) = (0, 0);
    for _ in 0..DISTURBANCES {
        sleep(Duration::from_millis(world.below(4_000))).await;
        let index = world.below(NODES as u64) as usize;
        match world.below(6) {
            // Up to twice the time after which it is evicted.
            0 | 1 => {
                nodes[index].1.pause(Duration::from_millis(world.below(20_000)));
                pauses += 1;
            }
            2 => {
                for store in world.stores() {
                    let pace = Pace {
                        first: store.now().await.unwrap_or_default(),
                        gap: Duration::from_secs(world.below(3)),
                    };
                    drop(store.replay_paced(&Filter::default(), 3, pace).await);
                }
                world.guests.disturb(world.below(4), Duration::from_millis(world.below(15_000)));
                agents::meddle(&world).await;
                world.steer().await;
            }
            kind => {
                let (node, link) = std::mem::replace(&mut nodes[index], world.start(index == 0).await);
                if kind == 3 {
                    tokio::spawn(node.shutdown());
                } else {
                    link.cut();
                    node.crash().await;
                    crashes += 1;
                }
            }
        }
    }

    nodes.iter().for_each(|(_, link)| link.set_lossy(false));
    let settled = timeout(Duration::from_secs(3_600), async {
        for sender in senders {
            sender.await.expect("a sender ends");
        }
        instances::end_schedule(&world).await;
        // A step may append, and a reader may send, between the looks at each.
        let mut quiet_rounds = 0;
        while quiet_rounds < 2 {
            sleep(Duration::from_secs(if quiet_rounds == 0 { 5 } else { 0 })).await;
            let mut left =
                u64::from(!events::is_settled(nodes[1].0.bus()).await || !world.exchange.is_empty());
            for store in world.stores() {
                // A call that has failed is refused when it is replayed.
                let calls = Filter { name: Some("do".into()), ..Filter::default() };
                let _ = store.purge(Shelf::Dead, &calls, usize::MAX).await;
                // A dead letter that holds its key is replayed, as an operator would, and then succeeds.
                let _ = store.replay(&Filter::default(), usize::MAX).await;
                let depths = store.depths().await.expect("depths");
                left += depths
                    .iter()
                    .map(|depth| depth.ready + depth.claimed + depth.scheduled + depth.dead)
                    .sum::<u64>();
            }
            quiet_rounds = if left == 0 { quiet_rounds + 1 } else { 0 };
        }
    });
    let (stranded, mut violations, mut removals) = (settled.await.is_err(), Vec::new(), Vec::new());
    for store in world.stores() {
        removals.extend(store.removals(&Filter::default(), usize::MAX).await.expect("removals"));
        if stranded {
            let left = (store.depths().await, store.list(Shelf::Queued, &Filter::default(), 0, 3).await);
            violations.push(format!("G1: work is stranded an hour after the last fault: {left:?}"));
        }
    }
    violations.extend(world.ledger.check(&removals));
    violations.extend(outcomes::check(&Vec::from_iter(world.stores()), &world.ledger.deeds()).await);
    violations.extend(billing::check(&world.provider));
    violations.extend(events::check(nodes[1].0.bus(), &world.accounts).await);
    violations.extend(brokers::check(&world.exchange));
    violations.extend(secrets::check(nodes[1].0.bus(), &world.secrets).await);
    violations.extend(agents::check(&world).await);
    violations.extend(outcomes::examine(nodes[1].0.bus()).await);
    Report { trace: [world.ledger.trace(), world.writes.trace()].concat(), crashes, pauses, violations }
}
