//! Messages that leave through a relay and come back through a listener, over a broker that has outages, fails single
//! frames, loses its confirmations, delivers again what it has been told is stored, and lets keys overtake each other.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use postroad::testing::MemoryQueue;
use postroad::transport::{Frame, Receiver, Sender, Settlement, Shipped, Terms, Transport, Trouble};
use postroad::{App, Endpoint, Listener, Message, Outgoing, Policy, Relay, Result, Step};
use postroad_core::lock;
use postroad_stores::memory::MemoryConnection;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::World;
use crate::billing::insist;
use crate::guests::APART;
use crate::link::Link;

const SENDS: u64 = 120;
const KEYS: u64 = 6;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "shipped", queue = "inbound")]
struct Cargo(u64);

#[derive(Debug)]
pub(crate) struct Exchange {
    queue: MemoryQueue,
    /// What has committed on the far side, by key.
    landed: Mutex<BTreeMap<u64, Vec<u64>>>,
}

impl Default for Exchange {
    fn default() -> Self {
        Self { queue: MemoryQueue::new("exchange"), landed: Mutex::default() }
    }
}

impl Exchange {
    pub fn is_empty(&self) -> bool {
        self.queue.frames().is_empty()
    }
}

/// The broker, as one process reaches it.
#[derive(Clone)]
struct Reached(MemoryQueue, Arc<Link>);

#[async_trait]
impl Transport for Reached {
    fn describe(&self) -> String {
        self.0.describe()
    }

    async fn sender(&self, _: &Terms) -> Result<Box<dyn Sender>, Trouble> {
        Ok(Box::new(self.clone()))
    }

    async fn receiver(&self, terms: &Terms) -> Result<Box<dyn Receiver>, Trouble> {
        let (inner, link) = (self.0.receiver(terms).await?, self.1.clone());
        Ok(Box::new(Shuffled { inner, link, delivered: Vec::new(), unsettled: 0 }))
    }
}

struct Shuffled {
    inner: Box<dyn Receiver>,
    link: Arc<Link>,
    delivered: Vec<Frame>,
    unsettled: usize,
}

#[async_trait]
impl Receiver for Shuffled {
    async fn receive(&mut self, most: usize, wait: Duration) -> Result<Vec<Frame>, Trouble> {
        let mut frames = self.inner.receive(most, wait).await?;
        self.link.travel().await?;
        self.unsettled = frames.len();
        // Those of earlier calls are all stored, or this receiver would have been dropped.
        let earlier = self.delivered.len() as u64;
        self.delivered.extend(frames.iter().cloned());
        while earlier > 0 && self.link.mishap(10) {
            let again = self.delivered[self.link.below(earlier) as usize].clone();
            frames.insert(self.link.below(frames.len() as u64 + 1) as usize, again);
        }
        let salt = self.link.below(1_000).to_string();
        let rank = |frame: &Frame| {
            postroad_core::hash(&[&salt, frame.key.as_ref().or(frame.id.as_ref()).map_or("", |it| it)])
        };
        frames.sort_by_key(rank);
        Ok(frames)
    }

    async fn settle(&mut self, _: &[Settlement]) -> Result<(), Trouble> {
        self.link.travel().await?;
        self.inner.settle(&vec![Settlement::Stored; self.unsettled]).await
    }
}

#[async_trait]
impl Sender for Reached {
    async fn send(&self, frames: &[&Frame]) -> Vec<Shipped> {
        let mut results = Vec::new();
        for frame in frames {
            let published = self
                .1
                .travel()
                .await
                .map_err(Trouble::failed)
                .and_then(|()| self.0.publish((*frame).clone()));
            results.push(published.and(self.1.travel().await.map_err(Trouble::hung_up)).map(|()| None));
        }
        results
    }
}

async fn land(exchange: &Arc<Exchange>, Cargo(number): Cargo, step: &mut Step) -> Result {
    let exchange = exchange.clone();
    let landed = move || lock(&exchange.landed).entry(number % KEYS).or_default().push(number);
    step.connection::<MemoryConnection>().await?.on_commit(landed);
    Ok(())
}

pub(crate) fn define(app: App, exchange: &Arc<Exchange>, link: &Arc<Link>) -> App {
    let endpoint = Endpoint::custom(Reached(exchange.queue.clone(), link.clone()));
    let policy = Policy::new().backoff(Duration::from_millis(100), Duration::from_secs(2)).batch_size(20);
    app.relay(Relay::queue("outbound", endpoint.clone()).policy(policy))
        // What a listener detains for a braked tenant does not outlast a crash, and nor would its order.
        .listen(Listener::new("exchange", endpoint).through_main_store())
        .handle_with(Arc::new(exchange.clone()), land)
}

pub(crate) async fn send(world: Arc<World>) {
    let node = world.sender().await;
    for number in 0..SENDS {
        sleep(Duration::from_millis(world.below(8) / 7 * world.below(3_000))).await;
        if world.below(10) == 0 {
            world.exchange.queue.set_down(world.below(3) == 0);
        }
        let (key, message) =
            (number % KEYS, Outgoing::new(&Cargo(number)).queue("outbound").id(number.to_string()));
        let message = if key > 0 { message.key(key.to_string()) } else { message };
        let message = if key % 2 == 0 { message.tenant(APART) } else { message };
        insist(|| node.bus().send(message.clone())).await;
    }
    world.exchange.queue.set_down(false);
}

pub(crate) fn check(exchange: &Exchange) -> Vec<String> {
    let mut landed = lock(&exchange.landed).clone();
    // These have no key.
    landed.entry(0).or_default().sort_unstable();
    let wrong = (0..KEYS)
        .filter(|key| landed.get(key) != Some(&Vec::from_iter((*key..SENDS).step_by(KEYS as usize))));
    wrong.map(|key| format!("G12: beyond the broker, the key {key} has {:?}", landed.get(&key))).collect()
}
