//! The agent of a reader in one store: what it knows, and what it does in one turn.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use postroad_core::readers::{ReaderKind, ReaderState};
use postroad_core::store::Era;
use postroad_core::{Result, Timestamp, after};
use tokio::time::Instant;

use super::lane::Lane;
use super::{Definition, records};
use crate::Lease;
use crate::context::Context;

/// How long it goes on from what it knows of its record and of the store's clock.
const TRUSTED: Duration = Duration::from_secs(10);
/// How often a rebuild's first shard looks at the others.
const GLANCE: Duration = Duration::from_millis(100);
/// In heartbeats.
const LONGEST_BACKOFF: u32 = 30;

pub(super) struct Worker {
    pub context: Arc<Context>,
    pub definition: Arc<Definition>,
    /// A test harness has none.
    pub lease: Option<Lease>,
    /// Its place among the definition's agents. It has each stored shard that is this, modulo their number.
    pub index: u32,
    pub state: ReaderState,
    /// By shard, and by whether it is a rebuild's.
    pub lanes: BTreeMap<(usize, bool), Lane>,
    /// The one in which the lanes' events were read.
    pub era: Option<Era>,
    /// Its failures in a row at the work that has no lane, and when it may try again.
    pub setback: Option<(u32, Instant)>,
    /// The store's time when the state was read, and this node's.
    read: (Timestamp, Instant),
    /// The store's orders when the state was read, unless that is known to be stale.
    orders: Option<i64>,
    /// The shards whose former owners it has fenced out.
    taken: BTreeSet<usize>,
}

impl Worker {
    pub async fn start(
        context: Arc<Context>,
        definition: &Arc<Definition>,
        index: u32,
        lease: Option<Lease>,
    ) -> Result<Self> {
        let state = definition.declare(&context, false).await?;
        let (lanes, era, setback, orders, taken) = Default::default();
        let (definition, read) = (definition.clone(), (Timestamp::default(), Instant::now()));
        Ok(Self { context, definition, lease, index, state, lanes, era, setback, read, orders, taken })
    }

    pub fn now(&self) -> Timestamp {
        self.read.0.plus(self.read.1.elapsed())
    }

    /// Has the state read again before the next turn.
    pub fn doubt(&mut self) {
        self.orders = None;
    }

    pub async fn reload(&mut self) -> Result<()> {
        let name = &self.definition.name;
        let state =
            records::load(&self.context, name).await?.ok_or_else(|| records::missing(&self.context, name))?;
        records::check_kind(&state, self.definition.kind)?;
        self.read = (records::now(&self.context).await?, Instant::now());
        // Anything but its own note of an obstacle is a reason to try again at once.
        let essence = |state: &ReaderState| {
            let mut record = state.record.clone();
            record.rebuild.iter_mut().for_each(|rebuild| rebuild.obstacle = None);
            record.version = 0;
            record
        };
        if essence(&state) != essence(&self.state) {
            (self.lanes, self.setback) = Default::default();
        }
        self.state = state;
        Ok(())
    }

    pub fn shards(&self) -> impl Iterator<Item = usize> + use<> {
        (self.index as usize..self.state.checkpoints.len()).step_by(self.definition.shards as usize)
    }

    /// When to try again after so many failures in a row.
    pub fn retry_at(&self, failures: u32) -> Instant {
        let heartbeat = self.context.wiring.settings.heartbeat;
        let backoff = (heartbeat / 8 * (1 << failures.min(16))).min(heartbeat * LONGEST_BACKOFF);
        after(self.context.entropy.jitter(backoff))
    }

    /// Does a bounded piece of work, and returns whether there may be more at once.
    pub async fn turn(&mut self) -> Result<bool> {
        let turned = Box::pin(self.work()).await;
        turned.inspect_err(|_| self.doubt())
    }

    async fn work(&mut self) -> Result<bool> {
        let tip = self.context.tip().await?;
        if std::mem::replace(&mut self.era, tip.era) != tip.era {
            self.lanes.clear();
            self.doubt();
        }
        if self.orders != Some(tip.orders) || self.read.1.elapsed() > TRUSTED || self.watches_others() {
            self.reload().await?;
            self.orders = Some(tip.orders);
        }
        let mut moved = false;
        for shard in self.shards() {
            if self.lease.is_some() && !self.taken.contains(&shard) {
                // A lease is no fence in a tenant's store, but a checkpoint's version is.
                self.note(shard, self.state.checkpoints[shard].clone(), None).await?;
                self.taken.insert(shard);
            }
            if self.state.record.paused {
                continue;
            }
            if self.definition.kind == ReaderKind::Materialized {
                return self.refresh().await;
            }
            moved |= self.follow(shard, tip.head).await?;
            moved |= self.replay(shard).await?;
        }
        if self.index == 0 && !self.state.record.paused {
            moved |= self.tend(tip.head).await?;
        }
        Ok(moved || tip.more)
    }

    fn watches_others(&self) -> bool {
        let record = &self.state.record;
        let waits = record.rebuild.is_some() && self.state.open_errors() == 0
            || record.shards < self.definition.shards;
        self.index == 0 && record.shards > 1 && !record.paused && waits
    }

    /// When it has something to do, though no event comes.
    pub fn due(&self) -> Instant {
        let retries = self.lanes.values().filter_map(|lane| lane.retry).chain(self.setback.map(|(_, at)| at));
        let glance = (self.watches_others() && self.state.record.rebuild.is_some()).then(|| after(GLANCE));
        let times = retries.chain(glance).chain(self.refresh_at()).filter(|at| *at > Instant::now());
        times.fold(after(self.context.poll_interval()), Instant::min)
    }
}
