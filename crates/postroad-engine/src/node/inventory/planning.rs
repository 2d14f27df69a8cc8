//! What to ask of the store next: how much room each queue has, and which tenants get it.
//!
//! Tenants with unread lanes take turns at a queue's window. A busy one may fill it, so there is as much room again
//! to *spare*, from which a tenant that holds next to nothing gets a few messages at a time.

use std::cmp::Reverse;

use postroad_core::store::*;
use postroad_core::{Bucket, Lane, NodeId};

use super::Inventory;
use super::queue::{KEYED, Queue};

/// The messages held in each way that a node's busy queues share. One gets at most half.
const HELD: usize = 8_192;
/// The least part of that which a store gets, however many are busy.
const HELD_IN_A_STORE: usize = 512;
/// The rows of a page, in each way, while a tenant that is caught up shares a queue. It waits for that page.
const SHARED_PAGE: usize = 128;
/// The most tenants that take their turn in one read.
const TURNS: usize = 32;

/// How many more messages a queue should fetch now, in one way.
#[derive(Default)]
struct Room {
    free: usize,
    spare: usize,
    /// What a tenant gets in one turn when room is short.
    few: usize,
    /// The most rows in a page, while tenants share the queue.
    page: Option<usize>,
}

impl Inventory {
    pub(super) fn share(&self) -> usize {
        (HELD / self.stores.max(1)).max(HELD_IN_A_STORE)
            / self.queues.iter().filter(|queue| queue.held() > 0).count().max(2)
    }

    /// Has a tenant store leave room for the node's other busy ones. Together they may ask for twice its workers,
    /// and one for half, so that it cannot keep them all if it hangs.
    pub fn share_with(&mut self, stores: usize) {
        if std::mem::replace(&mut self.stores, stores.max(1)) != self.stores {
            self.queues.iter_mut().for_each(|queue| queue.narrow((stores / 2).max(2)));
        }
    }

    /// Whether it holds messages, and knows of more in the store.
    pub fn has_backlog(&self) -> bool {
        self.queues.iter().any(Queue::has_backlog)
    }

    /// Whether a queue has a backlog, and a tenant that had news a moment ago has none.
    pub fn has_backlog_beside_calm(&self) -> bool {
        self.queues.iter().any(|queue| queue.has_backlog() && queue.has_calm_tenant())
    }

    fn read_slots<'a>(&'a self, queue: &Queue) -> impl Iterator<Item = Lease> + 'a {
        self.slots.range(queue.slots.clone()).filter(|(_, slot)| slot.is_read()).map(|(_, slot)| slot.lease)
    }

    /// A busy queue waits until it has room for a worthwhile page; with `any`, a little room will do.
    fn room(&self, queue: &Queue, way: usize, share: usize, any: bool) -> Room {
        if queue.paused || self.draining || queue.open.get(way).is_some_and(Vec::is_empty) {
            return Room::default();
        }
        let (window, shared) = (queue.windows(share)[way], queue.is_shared());
        let page =
            shared.then(|| if queue.has_newcomer || queue.has_calm_tenant() { SHARED_PAGE } else { window });
        let least = page.unwrap_or(window).min(window / 4);
        let worthwhile = |room: usize| if room >= least || (any && queue.is_starved()) { room } else { 0 };
        // Resumed keys are left out, or those of a busy tenant could take the spare room too.
        let read = queue.in_window(way).saturating_sub(if way == KEYED { queue.resumed } else { 0 });
        Room {
            free: worthwhile(window.saturating_sub(queue.in_window(way))),
            spare: if shared { worthwhile((2 * window).saturating_sub(read)) } else { 0 },
            few: queue.batch.clamp(16, 64).min(window / 8).max(1),
            page,
        }
    }

    pub fn has_room(&self) -> bool {
        let share = self.share();
        let has_room =
            |queue| (0..=KEYED).map(|way| self.room(queue, way, share, true)).any(|r| r.free + r.spare > 0);
        self.queues.iter().any(|queue| queue.paused || has_room(queue))
    }

    /// The next read, and whether it has a lane that is known to be unread. While backlogs are `yielding`, a shared
    /// queue offers only its spare room.
    pub fn plan_read(&mut self, node: NodeId, any_room: bool, yielding: bool) -> (Read, bool) {
        let scan = self.unscanned.keys().copied().collect();
        let mut read = Read { node, since: None, follow: Vec::new(), claim: Vec::new(), scan };
        let share = self.share();
        for index in 0..self.queues.len() {
            for way in 0..=KEYED {
                let queue = &self.queues[index];
                let idle = queue.warm.is_empty() && queue.unread[way].is_empty();
                let mut room = if idle { Room::default() } else { self.room(queue, way, share, any_room) };
                if yielding && room.spare > 0 {
                    room.free = 0;
                }
                let last = self.plan_turns(queue, way, &room, &mut read);
                let unread = &mut self.queues[index].unread[way];
                unread.next_turn = last.map_or(unread.turn, |last| last + 1);
            }
        }
        let mut cursors = read
            .follow
            .iter()
            .map(|(cursor, _)| cursor)
            .chain(read.claim.iter().flat_map(|claim| &claim.lanes));
        let unread = cursors.any(|cursor| cursor.from != Cursor::END) || !read.scan.is_empty();
        (read, unread)
    }

    /// Splits the room among the tenants whose turn it is, and returns the last of them.
    fn plan_turns(&self, queue: &Queue, way: usize, room: &Room, read: &mut Read) -> Option<Bucket> {
        if room.free + room.spare == 0 {
            return None;
        }
        let is_hungry = |tenant: Bucket| room.spare > 0 && queue.held_by(tenant)[way] * 2 < room.few;
        let may_read = |tenant: &Bucket| room.free > 0 || is_hungry(*tenant);
        let has_lanes = |tenant: &Bucket| self.unread(queue, way, *tenant).next().is_some();
        let most = (room.free.max(room.spare) / room.few).clamp(1, TURNS);
        let turns = Vec::from_iter(queue.unread[way].tenants().filter(may_read).filter(has_lanes).take(most));

        let among = if turns.is_empty() { queue.warm.len().max(1) } else { turns.len() };
        let part = room.free.div_ceil(among);
        let part = room.page.map_or(part, |page| part.min((page / among).max(room.few)));
        let warm = queue.warm.iter().map(|(tenant, _)| *tenant).filter(|tenant| !turns.contains(tenant));
        for tenant in turns.iter().copied().chain(warm.filter(may_read)) {
            let limit = if is_hungry(tenant) { part.max(room.few) } else { part };
            let mut lanes = self.lanes(queue, way, tenant);
            lanes.retain(|cursor| !self.shut.contains(&cursor.lane));
            if way != KEYED {
                lanes.sort_by_key(|cursor| (Reverse(cursor.lane.priority()), cursor.from));
                read.claim.push(Claim { lanes, limit });
                continue;
            }
            let (all, mut behind) = (lanes.len(), lanes.iter().filter(|c| c.from != Cursor::END).count());
            if room.page.is_some() && behind > limit {
                // Each lane gives at least one row, so only the oldest are read.
                lanes.sort_by_key(|cursor| cursor.from);
                lanes.drain(limit..behind);
                behind = limit;
            }
            let among = |cursor: &Cursor| if cursor.from == Cursor::END { all } else { behind };
            read.follow.extend(lanes.iter().map(|cursor| (*cursor, limit.div_ceil(among(cursor)))));
        }
        turns.last().copied()
    }

    fn unread(&self, queue: &Queue, way: usize, tenant: Bucket) -> impl Iterator<Item = Cursor> {
        let is_read = |cursor: &Cursor| self.slots.get(&cursor.lane.base()).is_none_or(|slot| slot.is_read());
        queue.unread[way].of(tenant).filter(is_read).filter(|cursor| !self.shut.contains(&cursor.lane))
    }

    /// The lanes to read for a tenant: those that are unread, or all while it is warm.
    fn lanes(&self, queue: &Queue, way: usize, tenant: Bucket) -> Vec<Cursor> {
        let cursor = |base: Lane| self.cursor(base.in_bucket(tenant));
        match queue.open.get(way) {
            _ if queue.warm.iter().all(|(warm, _)| *warm != tenant) => {
                self.unread(queue, way, tenant).collect()
            }
            Some(open) => open.iter().copied().map(cursor).collect(),
            None => self.read_slots(queue).map(|lease| cursor(lease.slot)).collect(),
        }
    }

    /// The next resume, and whether it leaves out a queue for lack of room.
    pub fn plan_resume(&self) -> (Resume, bool) {
        let share = self.share();
        let mut resume =
            Resume { slots: Vec::new(), skip: self.diverted.iter().copied().collect(), rows_per_key: 1 };
        let mut partial = false;
        for queue in self.queues.iter().filter(|queue| !queue.paused) {
            // Tenants that live on the spare room may keep the window full for good.
            let held = if queue.is_shared() {
                queue.resumed.min(queue.in_window(KEYED))
            } else {
                queue.in_window(KEYED)
            };
            let room = queue.windows(share)[KEYED].saturating_sub(held);
            partial |= room == 0;
            if room > 0 {
                let slots: Vec<_> = self.read_slots(queue).collect();
                // Few slots have keys due at once, so each may take more than an even part.
                resume.slots.extend(slots.iter().map(|lease| (*lease, room.div_ceil(slots.len().min(8)))));
                resume.skip.extend(queue.keys.iter().filter(|(_, key)| key.has_hold).map(|(lane, _)| *lane));
                resume.rows_per_key = resume.rows_per_key.max(queue.too_hot(share));
            }
        }
        (resume, partial)
    }
}
