//! Nodes with many tenant stores, on virtual time. Each node's calls to each store can be counted and broken.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad::{App, Mode, Node, Tenant};
use postroad_core::Timestamp;
use postroad_stores::memory::Memory;
use tokio::time::{Instant, sleep};

use crate::engine::wire::{Wire, memory, start_wired};

pub const SECOND: Duration = Duration::from_secs(1);

pub struct Estate {
    pub main: Memory,
    pub stores: BTreeMap<String, Memory>,
    /// A process that only sends.
    pub sender: Member,
}

pub struct Member {
    pub node: Node,
    pub main: Arc<Wire>,
    pub wires: Arc<BTreeMap<String, Arc<Wire>>>,
}

impl Estate {
    /// With the tenants `t0`, `t1` and so on, each in a store of its name.
    pub async fn new(tenants: usize) -> Self {
        let store = |n| (format!("t{n}"), Memory::new(usize::MAX, Timestamp::default()));
        let (main, stores) = (memory(), BTreeMap::from_iter((0..tenants).map(store)));
        let sender = join(App::new("sender").mode(Mode::SendOnly), &main, &stores).await;
        for name in stores.keys() {
            sender.node.bus().add_tenant(Tenant::new(name).in_database(name)).await.unwrap();
        }
        Self { main, stores, sender }
    }

    pub async fn start(&self, app: App) -> Member {
        join(app, &self.main, &self.stores).await
    }

    /// Starts so many nodes, and waits until they have shared the stores out.
    pub async fn cluster(&self, nodes: usize, app: impl Fn() -> App) -> Vec<Member> {
        let mut members = Vec::new();
        for _ in 0..nodes {
            members.push(self.start(app()).await);
        }
        sleep(SECOND * 30).await;
        let owned = Vec::from_iter(members.iter().map(|member| member.metric("postroad_stores_owned")));
        assert_eq!(owned, vec![(self.stores.len() / nodes) as u64; nodes]);
        members
    }

    pub async fn send(&self, tenant: &str, messages: impl IntoIterator<Item = postroad::Outgoing>) {
        self.sender
            .node
            .bus()
            .send_all(messages.into_iter().map(|message| message.tenant(tenant)))
            .await
            .unwrap();
    }
}

async fn join(app: App, main: &Memory, stores: &BTreeMap<String, Memory>) -> Member {
    let wires =
        Arc::new(BTreeMap::from_iter(stores.keys().map(|name| (name.clone(), Arc::<Wire>::default()))));
    let (stores, own) = (stores.clone(), wires.clone());
    let (node, main) =
        start_wired(app.guests_from(move |name| Arc::new(stores[name].through(own[name].clone()))), main)
            .await;
    Member { node, main, wires }
}

impl Member {
    pub fn metric(&self, name: &str) -> u64 {
        self.node.bus().metrics().get(name).unwrap_or(0)
    }

    /// How often it has called the tenant stores, twice for each call that was answered.
    pub fn crossings(&self) -> usize {
        self.wires.values().map(|wire| wire.crossings()).sum()
    }
}

/// How long it takes for `done` to come true.
pub async fn time_until(done: impl Fn() -> bool) -> Duration {
    let started = Instant::now();
    while !done() {
        assert!(started.elapsed() < SECOND * 3_600, "it never came true");
        sleep(SECOND / 200).await;
    }
    started.elapsed()
}

/// Which nodes have run what.
pub type Runs = Arc<Mutex<Vec<(usize, i64)>>>;
