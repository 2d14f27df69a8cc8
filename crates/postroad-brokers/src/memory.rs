//! A broker in this process, for tests and the simulator.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use postroad_core::{after, lock};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::{Frame, PUT_BACK, Receiver, Sender, Settlement, Shipped, Terms, Transport, Trouble};

/// How many frames a queue holds before it takes no more.
const CAPACITY: usize = 1_000_000;

/// A queue in memory, to stand in for a broker's in a test. Its clones are the same queue.
///
/// Its receivers are all given its first frames until one has stored them, so it keeps order with any number.
#[derive(Clone, Debug)]
pub struct MemoryQueue {
    broker: Arc<Broker>,
    name: String,
}

#[derive(Debug, Default)]
struct Broker {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// Each frame by its number, with when it may be delivered.
    queues: BTreeMap<String, BTreeMap<u64, (Frame, Instant)>>,
    published: u64,
    is_down: bool,
}

impl MemoryQueue {
    /// A queue on a new broker.
    pub fn new(name: impl Into<String>) -> Self {
        Self { broker: Arc::default(), name: name.into() }
    }

    /// Another queue on the same broker, as replies need.
    #[must_use]
    pub fn beside(&self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    /// Begins or ends an outage of the broker.
    pub fn set_down(&self, is_down: bool) {
        lock(&self.broker.state).is_down = is_down;
        self.broker.changed.notify_waiters();
    }

    /// Publishes a frame, as another program would.
    pub fn publish(&self, mut frame: Frame) -> Result<(), Trouble> {
        let name = frame.address.take().unwrap_or_else(|| self.name.clone());
        self.with(|state| {
            state.published += 1;
            let queue = state.queues.entry(name).or_default();
            if queue.len() >= CAPACITY {
                return Err("the queue is full".into());
            }
            frame.position = Some(format!("{}/{}", self.name, state.published));
            queue.insert(state.published, (frame, Instant::now()));
            Ok(())
        })?
        .inspect(|()| self.broker.changed.notify_waiters())
    }

    /// The frames that nobody has acknowledged.
    pub fn frames(&self) -> Vec<Frame> {
        let state = lock(&self.broker.state);
        state.queues.get(&self.name).into_iter().flatten().map(|(_, (frame, _))| frame.clone()).collect()
    }

    fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> Result<T, Trouble> {
        let state = &mut *lock(&self.broker.state);
        if state.is_down { Err("the broker is down".into()) } else { Ok(act(state)) }
    }
}

#[async_trait]
impl Transport for MemoryQueue {
    fn describe(&self) -> String {
        format!("memory:{}", self.name)
    }

    async fn sender(&self, _: &Terms) -> Result<Box<dyn Sender>, Trouble> {
        self.with(|_| Box::new(Publisher(self.clone())) as _)
    }

    async fn receiver(&self, _: &Terms) -> Result<Box<dyn Receiver>, Trouble> {
        self.with(|_| Box::new(Reader { queue: self.clone(), unsettled: Vec::new() }) as _)
    }

    fn address(&self) -> Option<String> {
        Some(self.name.clone())
    }
}

struct Publisher(MemoryQueue);

#[async_trait]
impl Sender for Publisher {
    async fn send(&self, frames: &[&Frame]) -> Vec<Shipped> {
        frames.iter().map(|frame| self.0.publish((*frame).clone()).map(|()| None)).collect()
    }

    fn is_open(&self) -> bool {
        self.0.with(|_| ()).is_ok()
    }
}

struct Reader {
    queue: MemoryQueue,
    unsettled: Vec<u64>,
}

#[async_trait]
impl Receiver for Reader {
    async fn receive(&mut self, most: usize, wait: Duration) -> Result<Vec<Frame>, Trouble> {
        let deadline = after(wait);
        loop {
            let (changed, now, frames) =
                (self.queue.broker.changed.notified(), Instant::now(), &mut Vec::new());
            self.queue.with(|state| {
                let all = state.queues.get(&self.queue.name).into_iter().flatten();
                let ready = all.filter(|(_, (_, at))| *at <= now).take(most);
                (self.unsettled, *frames) =
                    ready.map(|(number, (frame, _))| (*number, frame.clone())).unzip();
            })?;
            if !frames.is_empty() || timeout_at(deadline, changed).await.is_err() {
                return Ok(std::mem::take(frames));
            }
        }
    }

    async fn settle(&mut self, settlements: &[Settlement]) -> Result<(), Trouble> {
        self.queue.with(|state| {
            let queue = state.queues.entry(self.queue.name.clone()).or_default();
            for (number, settlement) in self.unsettled.drain(..).zip(settlements) {
                if let Some((frame, _)) = queue.remove(&number).filter(|_| *settlement == Settlement::PutBack)
                {
                    queue.insert(number, (frame, after(PUT_BACK)));
                }
            }
        })
    }

    fn puts_back(&self) -> bool {
        true
    }

    async fn is_drained(&mut self) -> Result<bool, Trouble> {
        self.queue.with(|state| state.queues.get(&self.queue.name).is_none_or(BTreeMap::is_empty))
    }
}
