//! One queue's messages in memory: which runs next, and how many more are worth fetching.
//!
//! Tenants take turns, a step each. Priority and age decide among the messages of one tenant.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use postroad_core::store::Controls;
use postroad_core::{Address, Bucket, Lane, Priority, Timestamp, limits};
use tokio::time::Instant;

use super::cursors::Unread;
use super::gated::Gated;
use super::{Job, Ticket};
use crate::wiring::Route;

/// A node fetches about as much as its workers get through in this time, so that slow work stays in the store
/// for other nodes.
const AHEAD: Duration = Duration::from_millis(100);
/// The least that is read ahead in the slots for each worker, since a key's followers occupy none.
const FOLLOWERS: usize = 32;
/// How long a tenant stays warm after its last news, and how many do.
const WARM: Duration = Duration::from_secs(5);
const WARM_TENANTS: usize = 4;

/// A number for each way of holding messages: claimed for plain handlers, claimed for batch handlers, and keyed.
pub(super) type Shares = [usize; 3];
pub(super) const KEYED: usize = 2;

type Order = (Bucket, Reverse<Priority>, i64, Lane);

pub(super) struct Queue {
    pub name: String,
    /// The lanes of its plain handlers, and those of its batch handlers, but for paused types.
    pub open: [Vec<Lane>; 2],
    pub slots: RangeInclusive<Lane>,
    pub paused: bool,
    pub controls: Controls,
    /// Those of paused types too.
    pub routes: Vec<Arc<Route>>,
    /// The one that takes every type, and the addresses that it has been found to have.
    pub any: Option<Arc<Route>>,
    pub learnt: BTreeSet<Address>,
    /// The tenants whose lanes are all read along with the news, since more is likely to come, and until when.
    pub warm: VecDeque<(Bucket, Instant)>,
    pub unread: [Unread; 3],
    /// The last page had news for a tenant that was caught up.
    pub has_newcomer: bool,
    /// Its workers, and how many of them this store may have.
    workers: usize,
    concurrency: usize,
    /// The most messages that one of its steps takes.
    pub batch: usize,
    running: usize,
    /// A moving average of the time that a worker spends on a message.
    cost: Option<Duration>,
    pub counts: Shares,
    /// The same counts for each tenant that holds anything.
    tenants: BTreeMap<Bucket, Shares>,
    /// How many of the keyed messages came from their keys' own lanes.
    pub resumed: usize,
    /// The next step goes to this tenant, or to the first after it that has a message ready.
    turn: Bucket,
    /// The messages that can start: those with no key, and the first of each key that is not running.
    ready: BTreeMap<Order, Job>,
    pub keys: BTreeMap<Lane, Key>,
    pub gated: Gated,
    /// How many messages are worth having in the line of a limit that has one.
    pub room_at_gate: usize,
}

/// A key that has a message ready, running or being committed.
pub(super) struct Key {
    pub slot: Lane,
    pub followers: VecDeque<Job>,
    /// More of its messages may be waiting aside.
    pub has_hold: bool,
}

fn order(job: &Job) -> Order {
    let receipt = job.ticket.receipt;
    (receipt.home().bucket(), Reverse(receipt.lane.priority()), receipt.seq, receipt.lane)
}

/// A place in the order that is before all of a tenant's messages.
fn front(tenant: Bucket) -> Order {
    (tenant, Reverse(Priority::Highest), i64::MIN, Lane(i64::MIN))
}

pub(super) fn way_of(job: &Job) -> usize {
    if job.ticket.receipt.keyed.is_some() { KEYED } else { usize::from(job.ticket.route.batch) }
}

fn key_of(job: &Job) -> Option<Lane> {
    job.ticket.receipt.keyed.map(|keyed| keyed.key)
}

impl Queue {
    pub fn new(name: &str, concurrency: usize, routes: &[&Arc<Route>]) -> Self {
        Self {
            name: name.to_owned(),
            open: Default::default(),
            controls: Controls::default(),
            routes: routes.iter().copied().cloned().collect(),
            any: routes.iter().copied().find(|route| route.address.name == Address::ANY).cloned(),
            learnt: BTreeSet::new(),
            slots: Lane::slot(name, Lane(0))..=Lane::slot(name, Lane(i64::MAX)),
            paused: false,
            warm: VecDeque::new(),
            unread: Default::default(),
            has_newcomer: false,
            workers: concurrency,
            concurrency,
            batch: routes
                .iter()
                .filter(|route| route.batch)
                .map(|route| route.policy.batch_size)
                .max()
                .unwrap_or(1),
            running: 0,
            cost: None,
            counts: [0; 3],
            tenants: BTreeMap::new(),
            resumed: 0,
            turn: 0,
            ready: BTreeMap::new(),
            keys: BTreeMap::new(),
            gated: Gated::default(),
            room_at_gate: usize::MAX,
        }
    }

    pub fn narrow(&mut self, parts: usize) {
        self.concurrency = self.workers.div_ceil(parts);
    }

    pub fn held(&self) -> usize {
        self.counts.iter().sum()
    }

    /// How many messages count against its window in one way.
    pub fn in_window(&self, way: usize) -> usize {
        self.counts[way].saturating_sub(self.gated.beside(way))
    }

    pub fn has_backlog(&self) -> bool {
        self.held() > 0 && self.unread.iter().any(|unread| !unread.is_empty())
    }

    pub fn held_by(&self, tenant: Bucket) -> Shares {
        self.tenants.get(&tenant).copied().unwrap_or_default()
    }

    pub fn count(&mut self, job: &Job, change: isize) {
        let (receipt, add) =
            (job.ticket.receipt, |count: &mut usize| *count = count.saturating_add_signed(change));
        let way = way_of(job);
        add(&mut self.counts[way]);
        if receipt.lane.is_key() {
            add(&mut self.resumed);
        }
        let held = self.tenants.entry(receipt.home().bucket()).or_default();
        add(&mut held[way]);
        if *held == [0; 3] {
            self.tenants.remove(&receipt.home().bucket());
        }
    }

    /// Whether more than one tenant has messages here, or had news a moment ago.
    pub fn is_shared(&self) -> bool {
        let warm = self.warm.iter().map(|(tenant, _)| *tenant);
        let mut tenants =
            warm.chain(self.tenants.keys().copied()).chain(self.unread.iter().flat_map(Unread::tenants));
        tenants.next().is_some_and(|first| tenants.any(|other| other != first))
    }

    pub fn is_behind(&self, tenant: Bucket) -> bool {
        self.unread.iter().any(|unread| unread.of(tenant).next().is_some())
    }

    /// Whether a tenant that had news a moment ago has no backlog.
    pub fn has_calm_tenant(&self) -> bool {
        self.warm.iter().any(|(tenant, _)| !self.is_behind(*tenant))
    }

    pub fn warm_up(&mut self, tenant: Bucket, now: Instant) {
        self.warm.retain(|(other, _)| *other != tenant);
        self.warm.push_front((tenant, now + WARM));
        self.warm.truncate(WARM_TENANTS);
    }

    /// Notes that the read that was last planned has been answered.
    pub fn was_read(&mut self, now: Instant) {
        self.warm.retain(|(_, until)| now < *until);
        self.unread.iter_mut().for_each(|unread| unread.turn = unread.next_turn);
    }

    /// How many messages it should hold when its share of memory is `most`.
    pub fn windows(&self, most: usize) -> Shares {
        let ahead = self.cost.map_or(0, |cost| (AHEAD.as_nanos() / cost.as_nanos().max(1)) as usize);
        let each = ahead.saturating_add(self.batch);
        let most = if self.gated.is_empty() {
            most
        } else {
            most.min(self.room_at_gate.saturating_mul(2).max(self.batch).max(32))
        };
        let window = |each: usize| self.concurrency.saturating_mul(each).min(most).max(self.concurrency);
        [window(ahead.saturating_add(1)), window(each), window(each.max(FOLLOWERS))]
    }

    /// A key with this many followers is too hot: a few like it would fill the window and leave workers idle.
    pub fn too_hot(&self, most: usize) -> usize {
        (self.windows(most)[KEYED] / self.concurrency).max(self.batch.min(most / 4)).max(1)
    }

    pub fn is_half_idle(&self) -> bool {
        !self.has_ready() && self.running * 2 < self.concurrency
    }

    pub fn has_ready(&self) -> bool {
        !(self.ready.is_empty() && self.gated.granted.is_empty())
    }

    pub fn is_starved(&self) -> bool {
        !self.has_ready() && self.running < self.concurrency
    }

    pub fn is_quicker(&self, than: Duration) -> bool {
        self.cost.is_some_and(|cost| cost.saturating_mul(self.batch.try_into().unwrap_or(u32::MAX)) < than)
    }

    pub fn slowed(&mut self, cost: Duration) {
        self.cost = Some(cost);
    }

    pub fn worker_done(&mut self, messages: usize, took: Option<Duration>) {
        self.running -= 1;
        let Some(took) = took else { return };
        let each = took / messages.max(1) as u32;
        self.cost = Some(self.cost.map_or(each, |cost| cost - cost / 8 + each / 8));
    }

    pub fn admit(&mut self, job: Job) {
        self.count(&job, 1);
        if let Some(keyed) = job.ticket.receipt.keyed {
            if let Some(key) = self.keys.get_mut(&keyed.key) {
                return key.followers.push_back(job);
            }
            let has_hold = job.ticket.receipt.lane.is_key();
            self.keys.insert(keyed.key, Key { slot: keyed.lease.slot, followers: VecDeque::new(), has_hold });
        }
        self.ready.insert(order(&job), job);
    }

    /// Returns a message whose step did not end it. A keyed one is ready again after `advance`.
    pub fn put_back(&mut self, job: Job) {
        match key_of(&job).and_then(|key| self.keys.get_mut(&key)) {
            Some(key) => key.followers.push_front(job),
            None => drop(self.ready.insert(order(&job), job)),
        }
    }

    pub fn take_followers(&mut self, key: Lane) -> VecDeque<Job> {
        self.keys.get_mut(&key).map(|key| std::mem::take(&mut key.followers)).unwrap_or_default()
    }

    /// Makes a key's next message ready. Returns whether it has none in memory, but may have some aside.
    pub fn advance(&mut self, key: Lane) -> bool {
        let Some(next) = self.keys.get_mut(&key).and_then(|key| key.followers.pop_front()) else {
            return self.keys.remove(&key).is_some_and(|key| key.has_hold);
        };
        self.ready.insert(order(&next), next);
        false
    }

    /// Takes out messages that have not started. Of a key, `which` must pick all or none.
    pub fn take_waiting(&mut self, which: impl Fn(&Job) -> bool) -> Vec<Job> {
        let mut jobs = Vec::new();
        for key in self.keys.values_mut().filter(|key| key.followers.front().is_some_and(&which)) {
            jobs.extend(key.followers.drain(..));
        }
        for (_, job) in self.ready.extract_if(.., |_, job| which(job)) {
            key_of(&job).and_then(|key| self.keys.remove(&key));
            jobs.push(job);
        }
        jobs
    }

    pub fn waiting(&mut self) -> impl Iterator<Item = &mut Job> {
        self.ready.values_mut().chain(self.keys.values_mut().flat_map(|key| &mut key.followers))
    }

    fn next(&self) -> Option<(&Order, &Job)> {
        self.ready.range(front(self.turn)..).next().or_else(|| self.ready.first_key_value())
    }

    pub fn peek(&self) -> Option<&Ticket> {
        let next = || self.gated.granted.front().map(|jobs| &jobs[0]).or_else(|| Some(self.next()?.1));
        (self.running < self.concurrency).then(next).flatten().map(|job| &*job.ticket)
    }

    pub fn start(&mut self, now: Timestamp) -> Vec<Job> {
        if let Some(mut jobs) = self.gated.granted.pop_front() {
            (self.running, jobs[0].ticket.granted) = (self.running + 1, None);
            return jobs;
        }
        let next = self.next().map(|(order, _)| *order);
        let Some(((bucket, ..), first)) = next.and_then(|order| self.ready.remove_entry(&order)) else {
            return Vec::new();
        };
        (self.running, self.turn) = (self.running + 1, bucket + 1);
        let most = |job: &Job| {
            let expired = job.delivery.stored.expires.is_some_and(|expires| expires <= now);
            if expired { 1 } else { job.ticket.batch.min(job.ticket.company()) }
        };
        let (limit, company) = (most(&first), first.ticket.company());
        if limit == 1 {
            return vec![first];
        }

        // A batch has one handler and one tenant, and of each key, its first messages in order.
        let (route, tenant) = (first.ticket.route.clone(), first.delivery.stored.tenant.clone());
        let (mut count, mut bytes) = (1, first.delivery.stored.size);
        let mut joins = |job: &Job| {
            let size = job.delivery.stored.size;
            let joins = (count < limit && most(job) >= limit && job.ticket.company() >= company)
                && (Arc::ptr_eq(&job.ticket.route.call, &route.call) && job.delivery.stored.tenant == tenant)
                && bytes + size <= limits::BATCH_BYTES;
            if joins {
                (count, bytes) = (count + 1, bytes + size);
            }
            joins
        };
        let mut jobs = vec![first];
        let others = self.ready.extract_if(front(bucket)..front(bucket + 1), |_, job| joins(job));
        jobs.extend(others.take(limit - 1).map(|(_, job)| job));
        for index in 0..jobs.len() {
            let Some(key) = key_of(&jobs[index]).and_then(|key| self.keys.get_mut(&key)) else { continue };
            // One that was read in a later era may be the earlier message.
            let keyed = jobs[index].ticket.receipt.keyed;
            let is_next = |job: &Job| job.ticket.receipt.keyed.map(|it| it.era) == keyed.map(|it| it.era);
            while let Some(follower) = key.followers.pop_front_if(|job| is_next(job) && joins(job)) {
                jobs.push(follower);
            }
        }
        jobs
    }
}
