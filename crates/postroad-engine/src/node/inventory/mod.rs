//! The messages that a node holds, and where it is in each lane. It does no I/O.
//!
//! Key order rests on three rules:
//!
//! 1. A key has at most one message, or one batch, that is ready, running or being committed.
//! 2. A message in a slot runs only if its key has no hold. Otherwise it is moved aside.
//! 3. A message that was moved aside runs only once its tenant's lane of the slot has been read past it, and
//!    nothing of its key is in memory. So no earlier message of the key can still be in the slot.
//!
//! They hold within one era of the store. A step that outlasts its era must pass the fence's search, and its key is
//! read again however it ends.
//!
//! Steps end while a call to the store is under way, so its answer can be stale. Whatever changed since the
//! call began is remembered until the next one begins, and the answer is checked against that.

mod cursors;
mod fetching;
mod gated;
mod handlers;
mod learning;
mod planning;
mod queue;
mod slots;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use postroad_core::store::{Aside, Era, Receipt};
use postroad_core::{Address, Lane, MessageId, Timestamp};
use tokio::time::Instant;

use self::learning::Learning;
use self::queue::{KEYED, Queue};
use self::slots::HeldSlot;
use crate::Delivery;
use crate::limits::{Pass, Suit};
use crate::wiring::{Route, Wiring};

/// A claimed message that has waited this long for a worker is handed back, for another node to run.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const ACQUITTAL: Duration = Duration::from_secs(10);

/// Its parts are boxed, since it is moved through maps, tasks and groups.
pub(super) struct Job {
    pub ticket: Box<Ticket>,
    pub delivery: Box<Delivery>,
}

pub(super) struct Ticket {
    pub receipt: Receipt,
    pub route: Arc<Route>,
    pub queue: usize,
    /// The largest batch that it may be in. It halves when a batch fails.
    batch: usize,
    /// How many crashes it may have had a part in.
    pub suspicion: u32,
    /// A handler has begun on it, and the store does not know.
    pub begun: bool,
    /// In a test harness, its place among the runs that have begun.
    pub turn: u64,
    admitted: Instant,
    /// On the first ticket of a step: what it is to wait for, then its place in line, and when it got its permits.
    pub suit: Option<Box<Suit>>,
    pub pass: Option<Pass>,
    granted: Option<Instant>,
    /// In a relay's step that commits: how it has ended, if not as handled.
    pub fate: Option<Fate>,
}

impl Ticket {
    /// How many steps the whole node may run while this one does. One crash can happen to anyone.
    pub fn company(&self) -> usize {
        match self.suspicion {
            0 | 1 => usize::MAX,
            2 => 4,
            _ => 1,
        }
    }
}

/// How a step ended, for the messages that were in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Handled,
    /// Gone from the queue without being handled. A key goes on.
    Removed,
    /// Gone from the node until a retry or a replay. A key waits for it.
    KeyHeld,
    /// The store says that this node does not hold them, or not all.
    Lost,
    /// Still held, and to be run again.
    Again,
    /// Still held, and to be run again in smaller batches.
    Split,
}

#[derive(Default)]
pub(super) struct Inventory {
    queues: Vec<Queue>,
    /// The queues that had news last, the latest first.
    warm: VecDeque<usize>,
    /// For every base lane that the node may read, its queue and the way that its messages are held.
    homes: HashMap<Lane, (usize, usize)>,
    /// Those whose types are not paused.
    routes: HashMap<Address, Arc<Route>>,
    learning: Learning,
    /// That of the last page, and so of the cursors.
    era: Option<Era>,
    /// Base lanes whose tenants are not all known, each with whether it was so when the present call began.
    unscanned: BTreeMap<Lane, bool>,
    slots: BTreeMap<Lane, HeldSlot>,
    /// Spares a walk of all slots before every call.
    any_leaving: bool,
    /// Every message that is held, and those in `departed`.
    known: HashSet<(i64, MessageId)>,
    /// Messages that were let go since the present call began.
    departed: Vec<(i64, MessageId)>,
    /// Lanes whose cursors were set back since the present call began.
    rewound: BTreeSet<Lane>,
    /// Keys with messages in `moves`, or that got a hold since the present call began.
    diverted: BTreeSet<Lane>,
    moves: Vec<Aside>,
    releases: Vec<(Receipt, bool)>,
    /// Lanes that are not read, since enough of their messages wait for a limit.
    shut: BTreeSet<Lane>,
    /// Some key may be due to resume.
    pub check_holds: bool,
    acquitted_until: Option<Instant>,
    /// When messages stop sharing the suspicion of the first in their slot, so that slow ones do not run alone for hours.
    inherited_until: Option<Instant>,
    draining: bool,
    /// The node's busy guests, if this is one.
    stores: usize,
}

impl Inventory {
    pub fn new(wiring: &Wiring) -> Self {
        let mut inventory = Self::default();
        for (index, (name, routes)) in wiring.by_queue().into_iter().enumerate() {
            inventory.homes.extend(Lane::slots(name).map(|slot| (slot, (index, KEYED))));
            inventory.queues.push(Queue::new(name, wiring.workers(name), &routes));
            inventory.set_handlers(index);
        }
        inventory.rewind_open_lanes();
        inventory
    }

    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    /// The next message of a queue to run, if it has a free worker.
    pub fn peek(&self, queue: usize) -> Option<&Ticket> {
        self.queues[queue].peek()
    }

    /// Whether a queue has a message that waits for a worker.
    pub fn has_waiting(&self, queue: usize) -> bool {
        self.queues[queue].has_ready()
    }

    /// Whether most of a queue's workers are free for what comes next.
    pub fn has_spare_workers(&self, queue: usize) -> bool {
        !self.draining && self.queues[queue].is_half_idle()
    }

    /// Whether a queue's steps have lately taken less than this.
    pub fn is_quicker(&self, queue: usize, than: Duration) -> bool {
        self.queues[queue].is_quicker(than)
    }

    /// Takes the next message or batch of a queue, and a worker for it.
    pub fn start(&mut self, queue: usize, now: Timestamp) -> Vec<Job> {
        self.queues[queue].start(now)
    }

    /// Frees a worker, which spent `took` on `messages` if it began on them.
    pub fn worker_done(&mut self, queue: usize, messages: usize, took: Option<Duration>) {
        self.queues[queue].worker_done(messages, took);
    }

    /// Whether a step that has not ended its messages is not to run again here.
    pub fn is_stopped(&self, jobs: &[Job]) -> bool {
        let queue = &self.queues[jobs[0].ticket.queue];
        self.draining
            || queue.paused
            || jobs.iter().any(|job| queue.controls.paused_types.contains(job.delivery.name()))
    }

    /// Those of the messages that it holds, in order.
    pub fn ids(&self) -> Vec<MessageId> {
        Vec::from_iter(BTreeSet::from_iter(self.known.iter().map(|(_, id)| *id)))
    }

    /// Takes in the end of one step.
    pub fn finish(&mut self, jobs: Vec<Job>, fate: Fate) {
        let Some(index) = jobs.first().map(|job| job.ticket.queue) else { return };
        let (half, stopped, mut keys) = (jobs.len().div_ceil(2), self.is_stopped(&jobs), Vec::new());
        for mut job in jobs.into_iter().rev() {
            let mut fate = job.ticket.fate.take().filter(|_| fate == Fate::Handled).unwrap_or(fate);
            // Its commit may have been undone, and the reads of this era have passed over it as one that is held.
            if let Some(keyed) = job.ticket.receipt.keyed.filter(|keyed| keyed.era != self.era) {
                self.rewind(keyed.home, job.ticket.receipt.seq);
                fate = Fate::Lost;
            }
            keys.extend(job.ticket.receipt.keyed.map(|keyed| (keyed.key, fate)));
            match fate {
                Fate::Again | Fate::Split if stopped => self.hand_back(job),
                Fate::Again => self.queues[index].put_back(job),
                Fate::Split => {
                    job.ticket.batch = half;
                    self.queues[index].put_back(job);
                }
                Fate::Lost => self.hand_back(job),
                Fate::Handled | Fate::Removed | Fate::KeyHeld => self.forget(&job),
            }
        }
        // A key shares the fate of the message that holds it, and otherwise that of its last.
        keys.sort_by_key(|(key, fate)| (*key, *fate != Fate::KeyHeld));
        keys.dedup_by_key(|(key, _)| *key);
        for (key, fate) in keys {
            // A key whose first message is handed back must not go on with the next.
            if matches!((fate, stopped), (Fate::KeyHeld | Fate::Lost, _) | (Fate::Again | Fate::Split, true))
            {
                self.check_holds = true;
                for follower in self.queues[index].take_followers(key) {
                    match (fate, follower.ticket.receipt) {
                        (Fate::KeyHeld, Receipt { lane, seq, id, keyed: Some(keyed), .. })
                            if !lane.is_key() =>
                        {
                            self.queues[index].count(&follower, -1);
                            self.divert(Aside { key, home: lane, lease: keyed.lease, seq, id, needs: None });
                            self.releases
                                .extend(follower.ticket.begun.then_some((follower.ticket.receipt, true)));
                        }
                        _ => self.hand_back(follower),
                    }
                }
                self.diverted.extend((fate == Fate::KeyHeld).then_some(key));
            }
            self.check_holds |= self.queues[index].advance(key);
        }
        if fate == Fate::Lost {
            // If it was purged, so may all be that was read along with it.
            self.hand_back_waiting(index, |_| true);
        }
    }

    /// Hands back the claims that wait too long, as when quick messages give way to slow ones, and ends
    /// suspicion that has lasted long enough.
    pub fn shed(&mut self, now: Instant) {
        if self.inherited_until.take_if(|until| now >= *until).is_some() {
            self.slots.values_mut().for_each(|slot| slot.suspicion.clear());
            let waiting =
                self.queues.iter_mut().flat_map(Queue::waiting).filter(|job| job.delivery.stored.alone == 0);
            waiting
                .for_each(|job| job.ticket.suspicion = job.ticket.suspicion.min(job.delivery.stored.crashes));
        }
        for index in 0..self.queues.len() {
            // Other queues and nodes may have workers for those permits.
            self.queues[index]
                .dissolve(false, |job| job.ticket.granted.is_some_and(|at| now - at >= LONGEST_WAIT));
            let waited =
                |job: &Job| job.ticket.receipt.keyed.is_none() && now - job.ticket.admitted >= LONGEST_WAIT;
            let jobs = self.queues[index]
                .take_waiting(|job| waited(job) && job.ticket.suspicion < 2 && !job.ticket.begun);
            if !jobs.is_empty() {
                self.queues[index].slowed(LONGEST_WAIT);
            }
            jobs.into_iter().for_each(|job| self.hand_back(job));
        }
    }

    /// Takes no more work, and hands back all that has not started.
    pub fn drain(&mut self) {
        self.draining = true;
        self.hand_back_all();
    }

    pub fn hand_back_all(&mut self) {
        (0..self.queues.len()).for_each(|queue| self.hand_back_waiting(queue, |_| true));
    }

    pub fn is_draining(&self) -> bool {
        self.draining
    }

    /// Whether nothing at all is left to run, hand back or give up.
    pub fn is_empty(&self) -> bool {
        self.is_idle() && self.slots.is_empty()
    }

    /// Whether it holds no message.
    pub fn is_idle(&self) -> bool {
        self.queues.iter().all(|queue| queue.held() == 0) && self.releases.is_empty()
    }

    fn hand_back_waiting(&mut self, queue: usize, which: impl Fn(&Job) -> bool) {
        self.queues[queue].dissolve(true, &which);
        self.queues[queue].take_waiting(which).into_iter().for_each(|job| self.hand_back(job));
    }

    /// Lets go of a message that is still in the store, so that it is read again, here or elsewhere.
    fn hand_back(&mut self, job: Job) {
        if job.ticket.begun || job.ticket.receipt.keyed.is_none() {
            self.releases.push((job.ticket.receipt, job.ticket.begun));
        }
        self.forget(&job);
        self.rewind(job.ticket.receipt.lane, job.ticket.receipt.seq);
    }

    fn forget(&mut self, job: &Job) {
        self.queues[job.ticket.queue].count(job, -1);
        self.departed.push((job.ticket.receipt.seq, job.ticket.receipt.id));
    }

    fn divert(&mut self, aside: Aside) {
        self.known.insert((aside.seq, aside.id));
        self.diverted.insert(aside.key);
        self.moves.push(aside);
    }

    /// A message was running alone in the last crash, so it is the only suspect, here and in the next pages.
    fn acquit_others(&mut self, now: Instant) {
        self.acquitted_until = Some(now + ACQUITTAL);
        let innocent =
            self.queues.iter_mut().flat_map(Queue::waiting).filter(|job| job.delivery.stored.alone == 0);
        innocent.for_each(|job| job.ticket.suspicion = 0);
    }
}
