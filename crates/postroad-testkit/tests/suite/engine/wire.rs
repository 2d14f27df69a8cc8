//! Nodes on one memory store, each through a connection that a test can break.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use postroad::{App, Node, faults};
use postroad_core::{Entropy, Timestamp};
use postroad_stores::memory::{Memory, Network};
use tokio::sync::watch;
use tokio::time::sleep;

/// A connection that can be frozen, or be down.
#[derive(Debug, Default)]
pub struct Wire {
    pub frozen: watch::Sender<bool>,
    pub down: watch::Sender<bool>,
    crossings: AtomicUsize,
}

impl Wire {
    pub fn crossings(&self) -> usize {
        self.crossings.load(Relaxed)
    }
}

#[async_trait::async_trait]
impl Network for Wire {
    async fn cross(&self) -> Result<(), postroad::Error> {
        self.crossings.fetch_add(1, Relaxed);
        drop(self.frozen.subscribe().wait_for(|frozen| !frozen).await);
        sleep(Duration::from_millis(1)).await;
        if *self.down.borrow() { Err(faults::STORE_UNAVAILABLE.error("it is down")) } else { Ok(()) }
    }
}

pub fn memory() -> Memory {
    Memory::new(usize::MAX, Timestamp::default())
}

pub async fn start_wired(app: App, store: &Memory) -> (Node, Arc<Wire>) {
    thread_local!(static NODES: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });
    let (wire, seed) = (Arc::new(Wire::default()), NODES.replace(NODES.get() + 1));
    (app.start_on(Arc::new(store.through(wire.clone())), Entropy::seeded(seed)).await.unwrap(), wire)
}
