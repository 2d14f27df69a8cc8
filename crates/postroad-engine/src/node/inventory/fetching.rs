//! What the store is owed, and what to make of its answers.

use std::time::Duration;

use postroad_core::store::*;
use postroad_core::{Bucket, Lane};
use tokio::time::Instant;

use super::{Inventory, Job, Ticket};
use crate::Delivery;
use crate::node::intake::Request;
use crate::wiring::handler_lane;

/// How many messages of a slot's lane share the suspicion of its first.
const SUSPECTS: usize = 64;
/// And for how long.
const INHERITED: Duration = Duration::from_secs(30);
/// How many queues have their lanes read along with the news. Each adds to the cost of every read.
const WARM_QUEUES: usize = 4;

impl Inventory {
    /// Forgets what only the last call's answer had to be checked against.
    pub fn begin_call(&mut self) {
        for message in self.departed.drain(..) {
            self.known.remove(&message);
        }
        self.rewound.clear();
        self.unscanned.values_mut().for_each(|asked| *asked = true);
        self.diverted = self.moves.iter().map(|aside| aside.key).collect();
    }

    /// The next thing to tell the store, which must be told before it is asked for more.
    pub fn owed(&mut self, now: Instant, slots_too: bool) -> Option<Request> {
        if !self.releases.is_empty() {
            return Some(Request::Release(std::mem::take(&mut self.releases)));
        }
        if !self.moves.is_empty() {
            return Some(Request::MoveAside(self.moves.clone()));
        }
        slots_too.then(|| self.take_left_slots(now)).filter(|slots| !slots.is_empty()).map(Request::GiveUp)
    }

    pub fn release_failed(&mut self, releases: Vec<(Receipt, bool)>) {
        self.releases.extend(releases);
    }

    /// Notes that the first `count` moves have been made.
    pub fn moved(&mut self, count: usize) {
        self.departed.extend(self.moves.drain(..count).map(|aside| (aside.seq, aside.id)));
        self.check_holds = true;
    }

    /// Takes in a page. Returns whether it brought or passed anything.
    pub fn take_page(&mut self, page: Page, now: Instant) -> bool {
        let mut progress = !page.messages.is_empty();
        self.unscanned.retain(|_, asked| !*asked);
        self.era = page.era;
        if page.reset {
            self.hand_back_all();
            self.rewind_open_lanes();
            self.rescan(&self.slots.keys().copied().collect());
        }
        self.queues.iter_mut().for_each(|queue| queue.has_newcomer = false);
        for news in &page.news {
            self.hear_of(news.lane);
            // What a scan finds is no sign that more will come.
            if let Some((queue, _)) = self.reader_of(news.lane).filter(|_| news.from != Cursor::START) {
                let tenant = news.lane.bucket();
                self.queues[queue].has_newcomer |= !self.queues[queue].is_behind(tenant);
                self.warm_up(queue, tenant, now);
            }
            progress |= self.lower(news.lane, news.from);
        }
        for moved in page.cursors {
            if !self.is_rewound(moved.lane) && self.cursor(moved.lane) != moved {
                progress |= self.set_cursor(moved);
            }
        }
        let share = self.share();
        let hot: Vec<_> = self.queues.iter().map(|queue| queue.too_hot(share)).collect();
        for message in page.messages {
            let Some(&(queue, _)) = self.homes.get(&message.lane.base()) else { continue };
            if self.known.contains(&(message.seq, message.id)) {
                continue;
            }
            match self.slots.get(&message.lane.base()).map(|slot| slot.lease) {
                Some(_) if self.is_rewound(message.lane) => {}
                Some(lease) => self.take_keyed(queue, lease, message, hot[queue], now),
                None => self.admit(queue, message, None, now),
            }
        }
        for index in 0..self.queues.len() {
            let queue = &mut self.queues[index];
            queue.was_read(now);
            let paused = page.paused.contains(&queue.name);
            self.check_holds |= std::mem::replace(&mut queue.paused, paused) != paused;
            if paused || self.draining {
                self.hand_back_waiting(index, |_| true);
            }
        }
        self.learn_more_if_idle();
        progress
    }

    /// Hears of a message, and returns whether this node reads its lane. If so, the next read brings it.
    pub fn expect(&mut self, lane: Lane, now: Instant) -> bool {
        self.reader_of(lane).map(|(queue, _)| self.warm_up(queue, lane.bucket(), now)).is_some()
            || self.is_stranger(lane)
    }

    fn warm_up(&mut self, queue: usize, tenant: Bucket, now: Instant) {
        self.queues[queue].warm_up(tenant, now);
        self.warm.retain(|other| *other != queue);
        self.warm.push_front(queue);
        self.warm
            .drain(WARM_QUEUES.min(self.warm.len())..)
            .for_each(|cooled| self.queues[cooled].warm.clear());
    }

    fn take_keyed(&mut self, queue: usize, lease: Lease, message: Stored, too_hot: usize, now: Instant) {
        let (key, home) = (message.key_lane.unwrap_or(Lane(message.lane.0 | i64::MIN)), message.lane);
        let handled = self.route(queue, &message.address).is_some();
        let in_memory = self.queues[queue].keys.get_mut(&key);
        let blocked = message.held || self.diverted.contains(&key);
        if handled
            && !blocked
            && in_memory.as_ref().is_none_or(|key| !key.has_hold && key.followers.len() < too_hot)
        {
            return self.admit(queue, message, Some(Keyed { key, home, lease, era: self.era }), now);
        }
        // Only a key's first message can park it: what comes before must still run.
        let needs = (!handled && !blocked && in_memory.is_none()).then(|| handler_lane(&message.address));
        in_memory.into_iter().for_each(|key| key.has_hold = true);
        self.divert(Aside { key, home, lease, seq: message.seq, id: message.id, needs });
    }

    fn admit(&mut self, queue: usize, mut message: Stored, keyed: Option<Keyed>, now: Instant) {
        let Some(route) = self.route(queue, &message.address).cloned() else { return };
        let mut suspicion = message.crashes;
        if let Some(Keyed { home, lease, .. }) = keyed
            && let Some(slot) = self.slots.get_mut(&lease.slot)
        {
            message.ran |= message.seq <= slot.doubt;
            let (level, left) = match slot.suspicion.remove(&home).unwrap_or_default() {
                (level, _) if message.crashes > level => (message.crashes, SUSPECTS),
                (level, left @ 1..) => (level, left - 1),
                _ => (0, 0),
            };
            slot.suspicion.extend((level > 0).then_some((home, (level, left))));
            suspicion = suspicion.max(level);
            if suspicion > message.crashes.max(1) {
                self.inherited_until.get_or_insert(now + INHERITED);
            }
        }
        // A relay runs none of the user's code, and one that was delivered must not become a dead letter.
        if route.relays {
            suspicion = 0;
        } else if message.alone > 0 {
            self.acquit_others(now);
            suspicion = u32::MAX;
        } else if self.acquitted_until.is_some_and(|until| now < until) {
            suspicion = 0;
        }
        let receipt = message.receipt(keyed);
        let batch = if route.batch { route.policy.batch_size } else { 1 };
        self.known.insert((message.seq, message.id));
        let ticket = Ticket {
            receipt,
            route,
            queue,
            batch,
            suspicion,
            begun: false,
            turn: 0,
            admitted: now,
            suit: None,
            pass: None,
            granted: None,
            fate: None,
        };
        let delivery =
            Delivery { history_kept: self.queues[queue].controls.history(), ..Delivery::new(message) };
        self.queues[queue].admit(Job { ticket: Box::new(ticket), delivery: Box::new(delivery) });
    }

    /// Takes in resumed keys. Returns whether any can run.
    pub fn take_resumed(&mut self, resumed: Resumed, now: Instant) -> bool {
        let mut any = false;
        for (slot, messages) in resumed.keys {
            let (Some(held), Some(&(queue, _)), Some(first)) =
                (self.slots.get(&slot), self.homes.get(&slot), messages.first())
            else {
                continue;
            };
            let home = slot.for_tenant(first.tenant.as_deref());
            let keyed = Keyed { key: first.lane, home, lease: held.lease, era: self.era };
            let read_to = self.cursor(home).from;
            let busy = self.diverted.contains(&keyed.key) || self.queues[queue].keys.contains_key(&keyed.key);
            if busy
                || self.draining
                || messages.iter().any(|message| self.known.contains(&(message.seq, message.id)))
            {
                continue;
            }
            if first.seq < read_to && self.route(queue, &first.address).is_none() {
                let needs = Some(handler_lane(&first.address));
                let (seq, id) = (first.seq, first.id);
                self.divert(Aside { key: keyed.key, home, lease: keyed.lease, seq, id, needs });
            }
            for message in messages {
                if message.seq >= read_to || self.route(queue, &message.address).is_none() {
                    break;
                }
                self.admit(queue, message, Some(keyed), now);
                any = true;
            }
        }
        any
    }
}
