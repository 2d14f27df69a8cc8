//! The queues of which a node takes every type.
//!
//! An open lane's number hides its address, so the node asks the store which types wait: when it hears of a lane that
//! it does not know, and whenever it reads the open lanes from their starts.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use postroad_core::{Address, Lane};

use super::Inventory;
use crate::wiring::Route;

/// How many types of a queue are read at a time.
const TYPES: usize = 256;
const STRANGERS: usize = 10_000;

#[derive(Default)]
pub(super) struct Learning {
    is_due: bool,
    /// More types wait than are read, so it asks again once those are done.
    has_more: bool,
    /// The open lanes that it has asked about.
    strangers: HashSet<Lane>,
}

impl Inventory {
    pub(super) fn route(&self, queue: usize, address: &Address) -> Option<&Arc<Route>> {
        let queue = &self.queues[queue];
        let any = || queue.any.as_ref().filter(|_| !queue.controls.paused_types.contains(&address.name));
        self.routes.get(address).or_else(any)
    }

    fn learns(&self) -> bool {
        self.queues.iter().any(|queue| queue.any.is_some())
    }

    /// Whether it may be a lane of a type that is yet to be learnt.
    pub(super) fn is_stranger(&self, lane: Lane) -> bool {
        (lane.is_open() && !self.homes.contains_key(&lane.base()))
            && (self.learns() && !self.learning.strangers.contains(&lane.base()))
    }

    pub(super) fn hear_of(&mut self, lane: Lane) {
        if self.learning.strangers.len() >= STRANGERS {
            self.learn_anew();
        }
        self.learning.is_due |= self.is_stranger(lane) && self.learning.strangers.insert(lane.base());
    }

    /// A lane that had nothing when it was asked about may have been emptied by another node.
    pub(super) fn learn_anew(&mut self) {
        self.learning = Learning { is_due: self.learns(), ..Learning::default() };
    }

    pub fn wants_to_learn(&self) -> bool {
        self.learning.is_due
    }

    pub(super) fn learn_more_if_idle(&mut self) {
        let mut queues = self.queues.iter().filter(|queue| queue.any.is_some());
        self.learning.is_due |= self.learning.has_more && queues.any(|queue| queue.held() == 0);
    }

    pub fn learn(&mut self, pending: Vec<Address>) {
        (self.learning.is_due, self.learning.has_more) = (false, false);
        for index in 0..self.queues.len() {
            let queue = &mut self.queues[index];
            let is_read =
                |it: &&Address| it.queue == queue.name && !queue.controls.paused_types.contains(&it.name);
            let waiting = BTreeSet::from_iter(pending.iter().filter(is_read).cloned());
            self.learning.has_more |= waiting.len() > TYPES;
            if waiting.is_subset(&queue.learnt) {
                continue;
            }
            queue.learnt.extend(waiting.iter().cloned());
            if queue.learnt.len() > TYPES {
                queue.learnt = waiting.into_iter().take(TYPES).collect();
                self.learning.strangers.clear();
            }
            self.set_handlers(index);
            self.rescan(&self.queues[index].open.concat().into_iter().collect());
        }
    }
}
