//! Agents that record where they run, and that fail the test if two nodes run one at once.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad::{Agent, App, Lease, Node, Result};
use postroad_core::store::LEADER;
use postroad_testkit::eventually;

pub const QUICK: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub struct Crew {
    /// By URI, the name of its node.
    running: Mutex<BTreeMap<String, (String, Lease)>>,
    starts: Mutex<Vec<(String, i64)>>,
    overlaps: Mutex<Vec<String>>,
    pub members: Mutex<Vec<String>>,
}

struct Running(Arc<Crew>, String);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.running.lock().unwrap().remove(&self.1);
    }
}

impl Crew {
    /// With a family `crew://0`, `crew://1` and so on.
    pub fn new(members: usize) -> Arc<Self> {
        Arc::new(Self {
            members: Mutex::new((0..members).map(|n| n.to_string()).collect()),
            ..Self::default()
        })
    }

    pub fn app(self: &Arc<Self>, node: &str) -> App {
        App::new("crew").node_name(node).agent(self.family("crew", node)).while_leading(self.work(node))
    }

    /// For real time. A busy machine evicts nobody.
    pub fn quick(self: &Arc<Self>, node: &str) -> App {
        self.app(node).heartbeat(QUICK, Duration::from_secs(600))
    }

    pub fn family(self: &Arc<Self>, scheme: &str, node: &str) -> Agent {
        let crew = self.clone();
        Agent::family(
            scheme,
            move || std::future::ready(Ok(crew.members.lock().unwrap().clone())),
            self.work(node),
        )
    }

    /// It takes a moment to stop.
    pub fn work(
        self: &Arc<Self>,
        node: &str,
    ) -> impl Fn(Lease) -> futures_util::future::BoxFuture<'static, Result> + Send + Sync + use<> {
        let (crew, node) = (self.clone(), node.to_owned());
        move |lease| {
            let uri = lease.uri().to_owned();
            crew.starts.lock().unwrap().push((uri.clone(), lease.token()));
            if crew.running.lock().unwrap().insert(uri.clone(), (node.clone(), lease.clone())).is_some() {
                crew.overlaps.lock().unwrap().push(uri.clone());
            }
            let running = Running(crew.clone(), uri);
            Box::pin(async move {
                lease.stopping().await;
                tokio::time::sleep(Duration::from_millis(30)).await;
                drop(running);
                Ok(())
            })
        }
    }

    pub fn node_of(&self, uri: &str) -> Option<String> {
        assert!(self.overlaps.lock().unwrap().is_empty(), "{:?} ran twice at once", self.overlaps);
        self.running.lock().unwrap().get(uri).map(|(node, _)| node.clone())
    }

    pub fn leader(&self) -> Option<String> {
        self.node_of(LEADER)
    }

    pub async fn lease(&self, uri: &str) -> Lease {
        eventually(&format!("{uri} runs"), async || self.node_of(uri).is_some()).await;
        self.running.lock().unwrap()[uri].1.clone()
    }

    pub async fn runs_on(&self, uri: &str, node: Option<&str>) {
        eventually(&format!("{uri} runs on {node:?}"), async || self.node_of(uri).as_deref() == node).await;
    }

    /// How many agents each node runs, like `a2 b1`.
    pub fn spread(&self) -> String {
        self.leader();
        let mut counts = BTreeMap::<_, usize>::new();
        for (_, (node, _)) in self.running.lock().unwrap().iter().filter(|(uri, _)| *uri != LEADER) {
            *counts.entry(node.clone()).or_default() += 1;
        }
        Vec::from_iter(counts.iter().map(|(node, count)| format!("{node}{count}"))).join(" ")
    }

    pub async fn spreads(&self, spread: &str) {
        eventually(&format!("the spread is {spread}"), async || self.spread() == spread).await;
    }

    /// The token of each of its starts.
    pub fn tokens(&self, uri: &str) -> Vec<i64> {
        self.starts.lock().unwrap().iter().filter(|(of, _)| of == uri).map(|(_, token)| *token).collect()
    }

    pub fn starts(&self) -> usize {
        self.starts.lock().unwrap().iter().filter(|(uri, _)| uri != LEADER).count()
    }
}

pub fn gauge(node: &Node, name: &str) -> Option<u64> {
    node.bus().metrics().get(&format!("postroad_{name}"))
}

pub fn seconds(seconds: u64) -> tokio::time::Sleep {
    tokio::time::sleep(Duration::from_secs(seconds))
}
