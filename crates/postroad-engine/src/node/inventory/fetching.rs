//! What to ask of the store next, and what to make of its answers.

use std::cmp::Reverse;
use std::time::Duration;

use postroad_core::store::*;
use postroad_core::{Lane, NodeId, SLOTS};
use tokio::time::Instant;

use super::queue::{KEYED, Queue, Shares};
use super::{Inventory, Job, Ticket};
use crate::Delivery;
use crate::node::intake::Request;
use crate::wiring::handler_lane;

/// The messages held in each way that a node's busy queues share. One gets at most half.
const HELD: usize = 8_192;
const WARM: Duration = Duration::from_secs(5);
/// How many messages of a slot share the suspicion of its first.
const SUSPECTS: usize = 64;
/// And for how long.
const INHERITED: Duration = Duration::from_secs(30);

impl Inventory {
    /// Forgets what only the last call's answer had to be checked against.
    pub fn begin_call(&mut self) {
        for message in self.departed.drain(..) {
            self.known.remove(&message);
        }
        self.rewound.clear();
        self.diverted = self.moves.iter().map(|(aside, _)| aside.key).collect();
    }

    /// The next thing to tell the store, which must be told before it is asked for more.
    pub fn owed(&mut self, now: Instant) -> Option<Request> {
        if !self.releases.is_empty() {
            return Some(Request::Release(std::mem::take(&mut self.releases)));
        }
        if !self.moves.is_empty() {
            return Some(Request::MoveAside(self.moves.iter().map(|(aside, _)| *aside).collect()));
        }
        Some(self.take_left_slots(now)).filter(|slots| !slots.is_empty()).map(Request::GiveUp)
    }

    pub fn release_failed(&mut self, releases: Vec<(Receipt, bool)>) {
        self.releases.extend(releases);
    }

    /// Notes that the first `count` moves have been made.
    pub fn moved(&mut self, count: usize) {
        self.departed.extend(self.moves.drain(..count).map(|(aside, id)| (aside.seq, id)));
        self.check_holds = true;
    }

    /// Reads the open lanes from their starts, where the claims of nodes that are gone lie.
    pub fn rewind_open_lanes(&mut self) {
        let lanes: Vec<_> = self.queues.iter().flat_map(|queue| queue.open.concat()).collect();
        lanes.into_iter().for_each(|lane| self.rewind(lane, Cursor::START));
    }

    fn share(&self) -> usize {
        HELD / self.queues.iter().filter(|queue| queue.held() > 0).count().max(2)
    }

    fn cursor(&self, lane: Lane) -> Cursor {
        Cursor { lane, from: self.cursors.get(&lane).copied().unwrap_or(Cursor::END) }
    }

    fn read_slots<'a>(&'a self, queue: &Queue) -> impl Iterator<Item = Lease> + 'a {
        let slots = self.slots.range(queue.first_slot..Lane(queue.first_slot.0 + i64::from(SLOTS)));
        slots.filter(|(_, slot)| slot.is_read()).map(|(_, slot)| slot.lease)
    }

    fn is_behind(&self, queue: &Queue) -> bool {
        let mut lanes =
            queue.open.iter().flatten().copied().chain(self.read_slots(queue).map(|lease| lease.slot));
        queue.behind && lanes.any(|lane| self.cursor(lane).from != Cursor::END)
    }

    /// How many more messages a queue should fetch now.
    ///
    /// A busy queue waits until it has room for a worthwhile page; with `any`, a little room will do.
    fn room(&self, queue: &Queue, share: usize, any: bool) -> Shares {
        if queue.paused || self.draining {
            return [0; 3];
        }
        let room = |window: usize, held: usize| {
            let room = window.saturating_sub(held);
            if room >= window / 4 || (any && queue.is_starved()) { room } else { 0 }
        };
        let windows = queue.windows(share);
        let unused = |way: usize| queue.open.get(way).is_some_and(Vec::is_empty);
        std::array::from_fn(|way| if unused(way) { 0 } else { room(windows[way], queue.counts[way]) })
    }

    pub fn has_room(&self) -> bool {
        let share = self.share();
        self.queues.iter().any(|queue| queue.paused || self.room(queue, share, true) != [0; 3])
    }

    /// The next read, and whether it has a lane that is known to be unread.
    pub fn plan_read(&self, node: NodeId, any_room: bool, now: Instant) -> (Read, bool) {
        let mut read = Read { node, since: None, follow: Vec::new(), claim: Vec::new() };
        let (share, mut unread) = (self.share(), false);
        for queue in &self.queues {
            let warm = queue.warm_until.is_some_and(|until| now < until);
            let room = if warm || queue.behind { self.room(queue, share, any_room) } else { [0; 3] };
            let keyed = room[KEYED];
            let wanted = |cursor: &Cursor| warm || cursor.from != Cursor::END;
            for (open, claims) in queue.open.iter().zip(room).filter(|(_, claims)| *claims > 0) {
                let mut lanes: Vec<_> = open.iter().map(|lane| self.cursor(*lane)).filter(wanted).collect();
                lanes.sort_by_key(|cursor| (Reverse(cursor.lane.priority()), cursor.from));
                unread |= lanes.iter().any(|cursor| cursor.from != Cursor::END);
                read.claim.extend((!lanes.is_empty()).then_some(Claim { lanes, limit: claims }));
            }
            if keyed > 0 {
                let slots: Vec<_> =
                    self.read_slots(queue).map(|lease| self.cursor(lease.slot)).filter(wanted).collect();
                let behind = slots.iter().filter(|cursor| cursor.from != Cursor::END).count();
                unread |= behind > 0;
                let among = |cursor: &Cursor| if cursor.from == Cursor::END { slots.len() } else { behind };
                read.follow.extend(slots.iter().map(|cursor| (*cursor, keyed.div_ceil(among(cursor)))));
            }
        }
        (read, unread)
    }

    /// Takes in a page. Returns whether it brought or passed anything.
    pub fn take_page(&mut self, page: Page, now: Instant) -> bool {
        let mut progress = !page.messages.is_empty();
        if page.reset {
            self.rewind_open_lanes();
            self.slots
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|slot| self.rewind(slot, Cursor::START));
        }
        for news in &page.news {
            if let Some(queue) = self.lower(news.lane, news.from) {
                (queue.warm_until, progress) = (Some(now + WARM), true);
            }
        }
        for moved in page.cursors.iter().filter(|cursor| !self.rewound.contains(&cursor.lane)) {
            if let Some(cursor) = self.cursors.get_mut(&moved.lane) {
                progress |= std::mem::replace(cursor, moved.from) != moved.from;
            }
        }
        let share = self.share();
        let hot: Vec<_> = self.queues.iter().map(|queue| queue.too_hot(share)).collect();
        for message in page.messages {
            let Some(&queue) = self.homes.get(&message.lane) else { continue };
            if self.known.contains(&(message.seq, message.id)) {
                continue;
            }
            match self.slots.get(&message.lane).map(|slot| slot.lease) {
                Some(_) if self.rewound.contains(&message.lane) => {}
                Some(lease) => self.take_keyed(queue, lease, message, hot[queue], now),
                None => self.admit(queue, message, None, now),
            }
        }
        for index in 0..self.queues.len() {
            let behind = self.is_behind(&self.queues[index]);
            let queue = &mut self.queues[index];
            queue.behind = behind;
            let paused = page.paused.contains(&queue.name);
            self.check_holds |= std::mem::replace(&mut queue.paused, paused) != paused;
            if paused || self.draining {
                self.hand_back_waiting(index, |_| true);
            }
        }
        progress
    }

    fn take_keyed(&mut self, queue: usize, lease: Lease, message: Stored, too_hot: usize, now: Instant) {
        let key = message.key_lane.unwrap_or(Lane(message.lane.0 | i64::MIN));
        let in_memory = self.queues[queue].keys.get_mut(&key);
        let blocked = message.held || self.diverted.contains(&key);
        let handled = self.routes.contains_key(&message.address);
        if handled
            && !blocked
            && in_memory.as_ref().is_none_or(|key| !key.has_hold && key.followers.len() < too_hot)
        {
            return self.admit(queue, message, Some(Keyed { key, lease }), now);
        }
        // Only a key's first message can park it: what comes before must still run.
        let needs = (!handled && !blocked && in_memory.is_none()).then(|| handler_lane(&message.address));
        in_memory.into_iter().for_each(|key| key.has_hold = true);
        self.divert(Aside { key, lease, seq: message.seq, needs }, message.id);
    }

    fn admit(&mut self, queue: usize, mut message: Stored, keyed: Option<Keyed>, now: Instant) {
        let Some(route) = self.routes.get(&message.address).cloned() else { return };
        let mut suspicion = message.crashes;
        if let Some(slot) = keyed.and_then(|keyed| self.slots.get_mut(&keyed.lease.slot)) {
            message.ran |= message.seq <= slot.doubt;
            slot.suspicion = match slot.suspicion {
                (level, _) if message.crashes > level => (message.crashes, SUSPECTS),
                (level, left @ 1..) => (level, left - 1),
                _ => (0, 0),
            };
            suspicion = suspicion.max(slot.suspicion.0);
            if suspicion > message.crashes.max(1) {
                self.inherited_until.get_or_insert(now + INHERITED);
            }
        }
        if message.alone > 0 {
            self.acquit_others(now);
            suspicion = u32::MAX;
        } else if self.acquitted_until.is_some_and(|until| now < until) {
            suspicion = 0;
        }
        let receipt = Receipt { lane: message.lane, seq: message.seq, id: message.id, keyed };
        let batch = if route.batch { route.policy.batch_size } else { 1 };
        self.known.insert((message.seq, message.id));
        let ticket = Ticket { receipt, route, queue, batch, suspicion, begun: false, turn: 0, admitted: now };
        self.queues[queue].admit(Job { ticket: Box::new(ticket), delivery: Delivery::new(message) });
    }

    /// The next resume, and whether it leaves out a queue for lack of room.
    pub fn plan_resume(&self) -> (Resume, bool) {
        let share = self.share();
        let mut resume =
            Resume { slots: Vec::new(), skip: self.diverted.iter().copied().collect(), rows_per_key: 1 };
        let mut partial = false;
        for queue in self.queues.iter().filter(|queue| !queue.paused) {
            let room = queue.windows(share)[KEYED].saturating_sub(queue.counts[KEYED]);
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

    /// Takes in resumed keys. Returns whether any can run.
    pub fn take_resumed(&mut self, resumed: Resumed, now: Instant) -> bool {
        let mut any = false;
        for (slot, messages) in resumed.keys {
            let (Some(held), Some(&queue), Some(first)) =
                (self.slots.get(&slot), self.homes.get(&slot), messages.first())
            else {
                continue;
            };
            let (keyed, read_to) = (Keyed { key: first.lane, lease: held.lease }, self.cursor(slot).from);
            let busy = self.diverted.contains(&keyed.key) || self.queues[queue].keys.contains_key(&keyed.key);
            if busy
                || self.draining
                || messages.iter().any(|message| self.known.contains(&(message.seq, message.id)))
            {
                continue;
            }
            if first.seq < read_to && !self.routes.contains_key(&first.address) {
                let needs = Some(handler_lane(&first.address));
                self.divert(Aside { key: keyed.key, lease: keyed.lease, seq: first.seq, needs }, first.id);
            }
            for message in messages {
                if message.seq >= read_to || !self.routes.contains_key(&message.address) {
                    break;
                }
                self.admit(queue, message, Some(keyed), now);
                any = true;
            }
        }
        any
    }
}
