//! A store in memory, for tests, simulations and work that may be lost with its process.
//!
//! It is bounded, and refuses a send when it is full. Its clock is tokio's, so a paused runtime controls it.

mod agents;
mod census;
mod cluster;
mod events;
mod examination;
mod groups;
mod inspection;
mod instances;
mod keys;
mod messages;
mod overlay;
mod permits;
mod reading;
mod records;
mod tables;
mod tenants;
mod tracking;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use postroad_core::store::*;
use postroad_core::{NodeId, Result, Timestamp, lock};
use tokio::sync::broadcast;
use tokio::time::Instant;

pub use self::messages::MemoryConnection;
use self::tables::Tables;
use crate::StoreOptions;

const DEFAULT_CAPACITY: usize = 256 << 20;

/// What lies between a node and the store. A simulation uses it to delay calls, and to lose them or their answers.
#[async_trait]
pub trait Network: Send + Sync + std::fmt::Debug {
    /// Awaited before each call.
    async fn cross(&self) -> Result<()>;

    /// Awaited after it.
    async fn cross_back(&self) -> Result<()> {
        self.cross().await
    }

    /// How long the next send or commit takes from numbering its messages to making them visible.
    fn lateness(&self) -> Option<Duration> {
        None
    }

    /// If the next commit is to fail at once and arrive nonetheless: after how long.
    fn strays(&self) -> Option<Duration> {
        None
    }

    /// Whether the next notification arrives.
    fn notifies(&self) -> bool {
        true
    }
}

#[derive(Clone, Debug)]
pub struct Memory {
    shared: Arc<Shared>,
    network: Option<Arc<dyn Network>>,
}

#[derive(Debug)]
struct Shared {
    tables: Mutex<Tables>,
    started: (Instant, Timestamp),
    wakes: broadcast::Sender<Wake>,
}

impl Memory {
    /// A store of `capacity` bytes whose clock starts at `now`.
    pub fn new(capacity: usize, now: Timestamp) -> Self {
        let tables = Mutex::new(Tables { capacity, ..Tables::default() });
        let shared = Shared { tables, started: (Instant::now(), now), wakes: broadcast::channel(64).0 };
        Self { shared: Arc::new(shared), network: None }
    }

    pub(crate) fn open(options: &StoreOptions) -> Result<Self> {
        let capacity = match &options.parts().1[..] {
            [] => Some(DEFAULT_CAPACITY),
            [(key, bytes)] if key == "capacity" => bytes.parse().ok(),
            _ => None,
        };
        let capacity = capacity.ok_or_else(|| options.unusable("its only parameter is capacity=BYTES"))?;
        Ok(Self::new(capacity, SystemTime::now().into()))
    }

    /// The same store, reached through `network`.
    pub fn through(&self, network: Arc<dyn Network>) -> Self {
        Self { shared: self.shared.clone(), network: Some(network) }
    }

    /// For a checker, which must not wait.
    pub fn is_member(&self, node: NodeId) -> bool {
        lock(&self.shared.tables).is_member(node)
    }

    /// How many ids it remembers, even those whose time is up.
    pub fn seen_ids(&self) -> usize {
        lock(&self.shared.tables).seen.len()
    }

    /// Makes one atomic call. `call` must change nothing if it fails.
    async fn call<T: Send>(&self, call: impl FnOnce(&mut Tables) -> Result<T> + Send) -> Result<T> {
        self.cross().await?;
        self.answer(self.apply(call)).await
    }

    /// The same for one that may send, and so may commit late.
    async fn write<T: Send>(&self, call: impl FnOnce(&mut Tables) -> Result<T> + Send) -> Result<T> {
        self.cross().await?;
        let mut numbers = None;
        if let Some(lateness) = self.network.as_ref().and_then(|network| network.lateness()) {
            numbers = Some(lock(&self.shared.tables).take_numbers());
            tokio::time::sleep(lateness).await;
        }
        let result = self.apply(|tables| {
            tables.early_numbers = numbers;
            (call(tables), tables.early_numbers.take()).0
        });
        self.answer(result).await
    }

    fn apply<T>(&self, call: impl FnOnce(&mut Tables) -> T) -> T {
        let mut tables = lock(&self.shared.tables);
        let (instant, time) = self.shared.started;
        tables.now =
            Timestamp::from(time.plus(instant.elapsed()).micros().saturating_add(tables.clock_shift));
        call(&mut tables)
    }

    async fn cross(&self) -> Result<()> {
        match &self.network {
            Some(network) => network.cross().await,
            // A caller that loops must not keep the thread.
            None => {
                tokio::task::coop::consume_budget().await;
                Ok(())
            }
        }
    }

    async fn answer<T>(&self, result: Result<T>) -> Result<T> {
        match &self.network {
            Some(network) => network.cross_back().await.and(result),
            None => self.cross().await.and(result),
        }
    }
}

#[async_trait]
impl Upkeep for Memory {
    fn kind(&self) -> StoreKind {
        StoreKind::Memory
    }

    fn poll_interval(&self) -> Duration {
        Duration::from_secs(1)
    }

    async fn now(&self) -> Result<Timestamp> {
        self.call(|tables| Ok(tables.now)).await
    }

    async fn shift_clock(&self, micros: i64) -> Result<()> {
        lock(&self.shared.tables).clock_shift = micros;
        Ok(())
    }

    async fn fire_paced(&self, limit: usize, catch_up: Option<usize>) -> Result<Fired> {
        self.call(|tables| {
            let now = tables.now;
            let due = || tables.timers.range(..=(now, i64::MAX)).map(|(place, row)| (*place, &row.message));
            let oldest = due().next();
            let late = oldest.map(|((due, _), _)| now.since(due)).unwrap_or_default();
            let picked: Vec<_> = match catch_up.zip(oldest).filter(|_| late > OVERDUE) {
                None => due().take(limit).collect(),
                Some((most, (_, oldest))) => {
                    let (overdue, fresh): (Vec<_>, Vec<_>) =
                        due().partition(|((due, _), _)| now.since(*due) > OVERDUE);
                    let behind = BTreeSet::from_iter(overdue.iter().filter_map(|(_, timer)| timer.key_lane));
                    let free =
                        |(_, timer): &(_, &Stored)| timer.key_lane.is_none_or(|key| !behind.contains(&key));
                    let same =
                        overdue.iter().filter(|(_, timer)| timer.address.queue == oldest.address.queue);
                    same.copied()
                        .take(most.min(limit))
                        .chain(fresh.into_iter().filter(free).take(limit))
                        .collect()
                }
            };
            let places = Vec::from_iter(picked.into_iter().map(|(place, _)| place));
            for place in &places {
                tables.timers.remove(place).into_iter().for_each(|row| tables.enqueue(row));
            }
            let next = tables.timers.keys().next().map(|(due, _)| due.since(now));
            Ok(Fired { count: places.len(), late, next, scores: !tables.scores.is_empty() })
        })
        .await
    }

    async fn sweep(&self, limit: usize) -> Result<usize> {
        self.call(|tables| Ok(tables.sweep(limit))).await
    }

    async fn pinned_by(&self, _: Duration) -> Result<Option<String>> {
        Ok(None)
    }

    async fn pending_migrations(&self) -> Result<Vec<i64>> {
        Ok(Vec::new())
    }

    async fn migrate(&self, _: Option<i64>) -> Result<(i64, i64)> {
        Ok((0, 0))
    }

    async fn migration_script(&self) -> Result<String> {
        Ok(String::new())
    }

    async fn close(&self) {}
}
