//! The slots that a node holds: taking them on, and handing them over.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use postroad_core::Lane;
use postroad_core::store::{Lease, Slot};
use tokio::time::Instant;

use super::Inventory;

/// How long a slot's other keys stand still for a running step before the handover is put off.
const HANDOVER: Duration = Duration::from_secs(1);
/// How long it is put off.
const PUT_OFF: Duration = Duration::from_secs(10);
/// How many slots begin to leave after one survey. Their keys stand still until the next owner has read them.
const HANDED_AT_ONCE: usize = 256;

pub(super) struct HeldSlot {
    pub lease: Lease,
    pub doubt: i64,
    /// A keyed message has no claim to show that a dead node held it. So the suspicion of the first message in
    /// each tenant's lane falls on so many that follow it.
    pub suspicion: BTreeMap<Lane, (u32, usize)>,
    pub state: State,
    /// How long the next handover waits. It grows while parked keys need the slot to move.
    patience: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Reading,
    /// Waiting since then for its running steps to end.
    Leaving(Instant),
    /// Reading, after a handover that was put off then.
    PutOff(Instant),
}

impl HeldSlot {
    pub fn is_read(&self) -> bool {
        !matches!(self.state, State::Leaving(_))
    }
}

impl Inventory {
    /// Takes in the slots that the store says this node holds. Returns `false` if one has been taken from it.
    pub fn hold_slots(&mut self, held: Vec<(Slot, bool)>, now: Instant) -> bool {
        let leases: BTreeSet<_> = held.iter().map(|(slot, _)| slot.lease).collect();
        if !self.slots.values().all(|slot| leases.contains(&slot.lease)) {
            return false;
        }
        let (mut taken, mut leaving) = (BTreeSet::new(), BTreeSet::new());
        for (Slot { lease, doubt, needs, .. }, keep) in held {
            let slot = self.slots.entry(lease.slot).or_insert_with(|| {
                taken.insert(lease.slot);
                HeldSlot {
                    lease,
                    doubt,
                    suspicion: BTreeMap::new(),
                    state: State::Reading,
                    patience: HANDOVER,
                }
            });
            match slot.state {
                _ if keep => slot.state = State::Reading,
                State::Leaving(_) => {}
                _ if leaving.len() >= HANDED_AT_ONCE && needs.is_empty() => {}
                State::PutOff(since) if now - since < PUT_OFF => {}
                State::Reading | State::PutOff(_) => {
                    slot.state = State::Leaving(now);
                    slot.patience = if needs.is_empty() { HANDOVER } else { slot.patience.saturating_mul(2) };
                    leaving.insert(lease.slot);
                }
            }
        }
        self.rescan(&taken);
        self.check_holds = true;
        if !leaving.is_empty() {
            self.any_leaving = true;
            for queue in 0..self.queues.len() {
                self.hand_back_waiting(queue, |job| leaving.contains(&job.ticket.receipt.home().base()));
            }
        }
        true
    }

    /// Lets go of the leaving slots that have nothing running, and returns them.
    pub(super) fn take_left_slots(&mut self, now: Instant) -> Vec<Lane> {
        if !self.draining && !self.any_leaving {
            return Vec::new();
        }
        let busy: BTreeSet<_> =
            self.queues.iter().flat_map(|queue| queue.keys.values().map(|key| key.slot)).collect();
        let left = self
            .slots
            .extract_if(.., |lane, slot| (self.draining || !slot.is_read()) && !busy.contains(lane));
        let left: BTreeSet<_> = left.map(|(lane, _)| lane).collect();
        self.drop_cursors(&left);
        for slot in self.slots.values_mut() {
            if matches!(slot.state, State::Leaving(since) if now - since >= slot.patience) {
                (slot.state, self.check_holds) = (State::PutOff(now), true);
            }
        }
        self.any_leaving = !self.slots.values().all(HeldSlot::is_read);
        left.into_iter().collect()
    }
}
