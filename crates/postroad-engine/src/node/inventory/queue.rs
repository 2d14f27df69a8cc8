//! One queue's messages in memory: which runs next, and how many more are worth fetching.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use postroad_core::{Lane, Priority, Timestamp, limits};
use tokio::time::Instant;

use super::{Job, Ticket};
use crate::wiring::Route;

/// A node fetches about as much as its workers get through in this time, so that slow work stays in the store
/// for other nodes.
const AHEAD: Duration = Duration::from_millis(100);
/// The least that is read ahead in the slots for each worker, since a key's followers occupy none.
const FOLLOWERS: usize = 32;

/// A number for each way of holding messages: claimed for plain handlers, claimed for batch handlers, and keyed.
pub(super) type Shares = [usize; 3];
pub(super) const KEYED: usize = 2;

type Order = (Reverse<Priority>, i64, Lane);

pub(super) struct Queue {
    pub name: String,
    /// The lanes of its plain handlers, and those of its batch handlers.
    pub open: [Vec<Lane>; 2],
    /// The others follow it in number.
    pub first_slot: Lane,
    pub paused: bool,
    /// Until when its lanes are read along with the news, since more is likely to come.
    pub warm_until: Option<Instant>,
    /// Some lane of it may be unread. It spares idle queues a look at every cursor.
    pub behind: bool,
    concurrency: usize,
    /// The most messages that one of its steps takes.
    batch: usize,
    running: usize,
    /// A moving average of the time that a worker spends on a message.
    cost: Option<Duration>,
    pub counts: Shares,
    /// The messages that can start: those with no key, and the first of each key that is not running.
    ready: BTreeMap<Order, Job>,
    pub keys: BTreeMap<Lane, Key>,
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
    (Reverse(receipt.lane.priority()), receipt.seq, receipt.lane)
}

fn key_of(job: &Job) -> Option<Lane> {
    job.ticket.receipt.keyed.map(|keyed| keyed.key)
}

impl Queue {
    pub fn new(name: &str, concurrency: usize, routes: &[&Arc<Route>]) -> Self {
        Self {
            name: name.to_owned(),
            open: [false, true].map(|batch| {
                let routes = routes.iter().filter(|route| route.batch == batch);
                routes.flat_map(|route| Priority::ALL.map(|p| Lane::open(&route.address, p))).collect()
            }),
            first_slot: Lane::slot(name, Lane(0)),
            paused: false,
            warm_until: None,
            behind: true,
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
            ready: BTreeMap::new(),
            keys: BTreeMap::new(),
        }
    }

    pub fn held(&self) -> usize {
        self.counts.iter().sum()
    }

    pub fn count(&mut self, job: &Job, change: isize) {
        let keyed = job.ticket.receipt.keyed.is_some();
        let count = &mut self.counts[if keyed { KEYED } else { usize::from(job.ticket.route.batch) }];
        *count = count.saturating_add_signed(change);
    }

    /// How many messages it should hold when its share of memory is `most`.
    pub fn windows(&self, most: usize) -> Shares {
        let ahead = self.cost.map_or(0, |cost| (AHEAD.as_nanos() / cost.as_nanos().max(1)) as usize);
        let each = ahead.saturating_add(self.batch);
        let window = |each: usize| self.concurrency.saturating_mul(each).min(most).max(self.concurrency);
        [window(ahead.saturating_add(1)), window(each), window(each.max(FOLLOWERS))]
    }

    /// A key with this many followers is too hot: a few like it would fill the window and leave workers idle.
    pub fn too_hot(&self, most: usize) -> usize {
        (self.windows(most)[KEYED] / self.concurrency).max(self.batch.min(most / 4)).max(1)
    }

    pub fn is_starved(&self) -> bool {
        self.ready.is_empty() && self.running < self.concurrency
    }

    pub fn slowed(&mut self, cost: Duration) {
        self.cost = Some(cost);
    }

    pub fn worker_done(&mut self, messages: usize, took: Duration) {
        self.running -= 1;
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

    pub fn peek(&self) -> Option<&Ticket> {
        self.ready.values().next().filter(|_| self.running < self.concurrency).map(|job| &*job.ticket)
    }

    pub fn start(&mut self, now: Timestamp) -> Vec<Job> {
        let Some((_, first)) = self.ready.pop_first() else { return Vec::new() };
        self.running += 1;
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
        jobs.extend(self.ready.extract_if(.., |_, job| joins(job)).take(limit - 1).map(|(_, job)| job));
        for index in 0..jobs.len() {
            let Some(key) = key_of(&jobs[index]).and_then(|key| self.keys.get_mut(&key)) else { continue };
            while let Some(follower) = key.followers.pop_front_if(|job| joins(job)) {
                jobs.push(follower);
            }
        }
        jobs
    }
}
