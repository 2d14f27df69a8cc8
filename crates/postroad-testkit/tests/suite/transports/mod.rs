//! Relays and listeners: the engine's part on a broker in memory, and each transport on its server.

mod brokers;
mod commands;
mod conformance;
mod foreign;
mod http;
mod intake;
#[cfg(unix)]
mod kills;
mod relaying;
mod replies;
mod statements;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad::async_trait;
use postroad::testing::MemoryQueue;
use postroad::transport::{Frame, Receiver, Sender, Shipped, Terms, Transport, Trouble};
use postroad::{
    App, Bus, Endpoint, Format, Listener, Message, Node, Outgoing, Policy, Relay, Result, Step, faults,
};
use postroad_testkit::servers::{Broker, BrokerKind, Proxy};
use postroad_testkit::{Kind, TestStore, eventually, on_stores, patiently, sighted};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::engine::lab::{AGES, dead, dead_faults, depth, eager, errors, replay, reports, start};

const SECOND: Duration = Duration::from_secs(1);

/// Its key, its number, and padding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Message)]
#[message(name = "note")]
struct Note(Option<String>, u32, String);

fn note(key: &str, n: u32) -> Outgoing {
    padded(key, n, 0)
}

/// On its way to the queue `out`. An empty key is none.
fn padded(key: &str, n: u32, bytes: usize) -> Outgoing {
    let key = Some(key.to_owned()).filter(|key| !key.is_empty());
    let message = Outgoing::new(&Note(key.clone(), n, "x".repeat(bytes))).queue("out");
    key.into_iter().fold(message, Outgoing::key)
}

/// So many, over a few keys.
fn notes(numbers: std::ops::Range<u32>) -> impl Iterator<Item = Outgoing> {
    numbers.map(|n| note(&format!("k{}", n % 7), n))
}

/// A note as another program would write it.
fn raw(id: Option<&str>, key: &str, n: u32) -> Frame {
    let mut frame = Frame::new(format!(r#"["{key}",{n},""]"#));
    let headers = [("postroad-type", Some("note")), ("postroad-id", id), ("postroad-key", Some(key))];
    frame.headers.extend(headers.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into()))));
    frame
}

/// A name that no other test has on a shared broker.
fn fresh_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("q{}", COUNT.fetch_add(1, Relaxed))
}

#[derive(Clone, Debug)]
struct Seen {
    note: Note,
    key: Option<String>,
    tenant: Option<String>,
    header: Option<String>,
    conversation: postroad::MessageId,
    instance: Option<postroad::InstanceId>,
}

/// The service at the far end.
#[derive(Debug, Default)]
struct Far(Mutex<Vec<Seen>>);

impl Far {
    fn new() -> Arc<Self> {
        Arc::default()
    }

    fn app(self: &Arc<Self>) -> App {
        App::new("far").handle_with(self.clone(), Self::handle)
    }

    async fn listen(self: &Arc<Self>, from: impl Into<Endpoint>) -> Node {
        self.app().listen(Listener::new("in", from)).start("memory://").await.unwrap()
    }

    async fn handle(&self, note: Note, step: &mut Step) -> Result<u32> {
        let (it, n, own) = (step.delivery(), note.1, |text: Option<&str>| text.map(String::from));
        if n == 666 {
            return Err(postroad::Failure::permanent("it is unlucky"));
        }
        let (key, tenant, header) = (own(it.key()), own(it.tenant()), own(it.header("Größe")));
        let (conversation, instance) = (it.conversation_id(), it.instance_id());
        self.0.lock().unwrap().push(Seen { note, key, tenant, header, conversation, instance });
        Ok(n * 2)
    }

    fn seen(&self) -> Vec<Seen> {
        self.0.lock().unwrap().clone()
    }

    fn numbers(&self) -> Vec<u32> {
        self.seen().iter().map(|seen| seen.note.1).collect()
    }

    /// Waits for as many, and holds that they are these, once each.
    async fn has(&self, numbers: impl IntoIterator<Item = u32>) {
        let expected = Vec::from_iter(numbers);
        eventually(&format!("{} have come", expected.len()), async || self.numbers().len() >= expected.len())
            .await;
        let mut found = self.numbers();
        found.sort_unstable();
        assert_eq!(found, expected);
    }

    #[track_caller]
    fn is_in_key_order(&self) {
        let mut last = std::collections::BTreeMap::new();
        for Seen { note: Note(key, n, _), tenant, .. } in
            self.seen().into_iter().filter(|it| it.key.is_some())
        {
            assert!(last.insert((key, tenant), n) < Some(n), "{n} is out of order in {:?}", self.numbers());
        }
    }
}

fn near(to: impl Into<Endpoint>) -> App {
    App::new("near").relay(Relay::queue("out", to)).default_policy(eager())
}

async fn relay(to: impl Into<Endpoint>) -> Node {
    near(to).start("memory://").await.unwrap()
}

fn metric(node: &Node, name: &str) -> u64 {
    node.bus().metrics().get(&format!("postroad_{name}")).unwrap_or(0)
}

/// Waits until a link of the node is held up, and the reason has these words.
async fn is_held_up(node: &Node, words: &str) {
    let said = Mutex::new(String::new());
    let has_them = async || {
        let health = node.bus().health().await;
        let check = health.check("transports").unwrap();
        if std::mem::replace(&mut *said.lock().unwrap(), check.message.clone()) != check.message {
            println!("{}", check.message);
        }
        check.fault.is_some() && check.message.contains(words)
    };
    eventually(&format!("it is held up by {words:?}"), has_them).await;
}

async fn is_well(node: &Node) {
    eventually("it works again", async || {
        node.bus().health().await.check("transports").unwrap().fault.is_none()
    })
    .await;
}

/// Sends frames as they are, with no store behind them.
async fn publish(to: &Endpoint, frames: &[Frame]) {
    let transport = to.transport(false).unwrap();
    for frame in frames {
        let sent = async || transport.sender(&Terms::new("raw")).await?.send(&[frame]).await.remove(0);
        eventually("the broker takes it", async || sent().await.inspect_err(|why| println!("{why}")).is_ok())
            .await;
    }
}

type Script = dyn Fn(u32) -> Option<Trouble> + Send + Sync;

/// A transport of a user's own: a queue in memory that fails the notes which its script picks.
#[derive(Clone)]
struct Scripted {
    queue: MemoryQueue,
    script: Arc<Script>,
    /// The numbers of the notes of each call.
    calls: Arc<Mutex<Vec<Vec<u32>>>>,
}

impl Scripted {
    fn new(script: impl Fn(u32) -> Option<Trouble> + Send + Sync + 'static) -> Self {
        Self { queue: MemoryQueue::new("q"), script: Arc::new(script), calls: Arc::default() }
    }

    fn endpoint(&self) -> Endpoint {
        Endpoint::custom(self.clone())
    }

    fn taken(&self) -> Vec<u32> {
        self.queue.frames().iter().map(number).collect()
    }

    fn tries(&self, n: u32) -> usize {
        self.calls.lock().unwrap().iter().filter(|call| call.contains(&n)).count()
    }
}

fn number(frame: &Frame) -> u32 {
    serde_json::from_slice::<Note>(&frame.body).unwrap().1
}

#[async_trait]
impl Transport for Scripted {
    fn describe(&self) -> String {
        "scripted".into()
    }

    async fn sender(&self, _: &Terms) -> Result<Box<dyn Sender>, Trouble> {
        Ok(Box::new(self.clone()))
    }

    async fn receiver(&self, terms: &Terms) -> Result<Box<dyn Receiver>, Trouble> {
        self.queue.receiver(terms).await
    }
}

#[async_trait]
impl Sender for Scripted {
    async fn send(&self, frames: &[&Frame]) -> Vec<Shipped> {
        self.calls.lock().unwrap().push(frames.iter().copied().map(number).collect());
        let sent = |frame: &&Frame| {
            (self.script)(number(frame)).map_or_else(|| self.queue.publish((*frame).clone()), Err)
        };
        frames.iter().map(|frame| sent(frame).map(|()| None)).collect()
    }
}
