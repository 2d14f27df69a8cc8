//! What is to come for a node, also in the queues of which it takes every type.

use std::collections::BTreeSet;

use postroad_core::store::{Outlook, Rules};
use postroad_core::{Lane, Priority, Result};

use crate::context::Context;

impl Context {
    /// The open lanes of these queues that have work which is not paused.
    pub async fn lanes_in(&self, queues: &[&str], rules: &Rules) -> Result<BTreeSet<Lane>> {
        let queues = Vec::from_iter(queues.iter().copied().filter(|queue| !rules.pauses_queue(queue)));
        let mut pending = if queues.is_empty() { Vec::new() } else { self.store.pending(&queues).await? };
        pending.retain(|address| !rules.pauses(&address.queue, &address.name));
        Ok(pending
            .iter()
            .flat_map(|address| Priority::ALL.map(|priority| Lane::open(address, priority)))
            .collect())
    }

    /// In these lanes, and in all of these queues.
    pub async fn outlook(&self, mut lanes: Vec<Lane>, queues: &[&str], rules: &Rules) -> Result<Outlook> {
        let found = self.lanes_in(queues, rules).await?;
        lanes.extend(&found);
        let outlook = self.store.outlook(&lanes).await?;
        // A step may have sent a new type just before it ended.
        Ok(Outlook {
            busy: outlook.busy || !self.lanes_in(queues, rules).await?.is_subset(&found),
            ..outlook
        })
    }

    pub async fn own_outlook(&self, rules: &Rules) -> Result<Outlook> {
        self.outlook(self.wiring.lanes(rules), &Vec::from_iter(self.wiring.whole_queues()), rules).await
    }
}
