//! The handlers that are in use. To the inventory, a paused type is one that the node has no handler for: its open
//! lanes are not read, and a key that comes to one of its messages is parked.

use std::collections::{BTreeMap, BTreeSet};

use postroad_core::store::Controls;
use postroad_core::{Address, Lane, Priority};

use super::Inventory;

impl Inventory {
    /// Brings a queue's handlers and open lanes in line with its controls.
    pub(super) fn set_handlers(&mut self, index: usize) {
        let queue = &mut self.queues[index];
        let before = BTreeSet::from_iter(std::mem::take(&mut queue.open).into_iter().flatten());
        self.homes.retain(|lane, _| !before.contains(lane));
        self.unscanned.retain(|lane, _| !before.contains(lane));
        let named = queue.routes.iter().filter(|route| route.address.name != Address::ANY);
        let learnt =
            queue.any.iter().flat_map(|route| queue.learnt.iter().map(move |address| (address, route)));
        self.routes.retain(|address, _| address.queue != queue.name);
        for (address, route) in named.map(|route| (&route.address, route)).chain(learnt) {
            if !queue.controls.paused_types.contains(&address.name) {
                let (way, lanes) = (usize::from(route.batch), Priority::ALL.map(|p| Lane::open(address, p)));
                queue.open[way].extend(lanes);
                self.homes.extend(lanes.map(|lane| (lane, (index, way))));
                self.routes.insert(address.clone(), route.clone());
            }
        }
        self.drop_cursors(&before);
    }

    /// Takes in the controls that came with a page, and returns whether any type was paused or resumed.
    pub fn take_controls(&mut self, controls: &BTreeMap<String, Controls>) -> bool {
        let mut changed = false;
        for index in 0..self.queues.len() {
            let (queue, none) = (&mut self.queues[index], Controls::default());
            let new = controls.get(&queue.name).unwrap_or(&none);
            if *new == queue.controls {
                continue;
            }
            queue.waiting().for_each(|job| job.delivery.history_kept = new.history());
            if std::mem::replace(&mut queue.controls, new.clone()).paused_types != new.paused_types {
                self.hand_back_waiting(index, |_| true);
                self.set_handlers(index);
                self.rescan(&self.queues[index].open.concat().into_iter().collect());
                self.learn_anew();
                changed = true;
            }
        }
        changed
    }

    /// Each with its queue first.
    pub fn paused_types(&self) -> BTreeSet<(String, String)> {
        let paused = self.queues.iter().flat_map(|queue| {
            queue.controls.paused_types.iter().map(|name| (queue.name.clone(), name.clone()))
        });
        paused.collect()
    }
}
