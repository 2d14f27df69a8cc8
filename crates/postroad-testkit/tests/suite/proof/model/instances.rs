//! Instances, their correlations, and the messages that are parked on those.

use postroad_testkit::conformance::instances::{correlation, parked, record};

use super::*;

impl Model {
    fn correlation(&self) -> &'static str {
        self.any(&["x", "y", "z"])
    }

    pub(super) async fn park(&mut self, node: NodeId, receipt: Receipt) {
        let name = self.correlation();
        let (transaction, found) = self.rig.open(&[Sought::Correlation(correlation(name))]).await.unwrap();
        let outcomes = vec![(receipt, parked(&[name], found.now.plus(self.delay())))];
        let effects = Effects { outcomes, changes: Some(Box::default()), ..Effects::default() };
        self.answer(("park", node, receipt.id, name), &transaction.commit(node, &[effects]).await);
    }

    pub(super) async fn instance(&mut self) {
        let (claimed, known) = (correlation(self.correlation()), self.recent(&self.instances));
        let id = known.filter(|_| !self.one_in(3)).unwrap_or_else(|| InstanceId(self.entropy.message_id()));
        let (transaction, found) =
            self.rig.open(&[Sought::Instance(id), Sought::Correlation(claimed)]).await.unwrap();
        self.note(&found);
        let (old, mut changes) = (found.records.get(&id), Changes::default());
        if old.map_or(known != Some(id), |old| old.until.is_none()) {
            let mut new =
                old.cloned().unwrap_or_else(|| Record { id, tenant: self.tenant(), ..record(found.now) });
            (new.stamp, new.updated, new.state) =
                (self.entropy.bits() as i64, found.now, self.below(100).to_string());
            if self.one_in(3) {
                (new.status, new.until) =
                    (Status::Completed, Some(found.now.plus(self.any(&[Duration::ZERO, self.delay()]))));
            }
            // Now and then it has missed an owner.
            let from = found.owners.get(&claimed).copied().filter(|_| !self.one_in(5));
            let to = Some(id).filter(|_| from != Some(id));
            changes.transfers.extend(self.one_in(2).then_some((claimed, Transfer { from, to })));
            changes
                .pages
                .extend(self.one_in(3).then(|| (id, self.below(2) as u32, self.below(100).to_string())));
            changes.records.push((old.map(|old| old.stamp), new));
            self.instances.push(id);
        }
        self.note(&changes);
        let effects = Effects { changes: Some(changes.into()), ..Effects::default() };
        self.answer("changed", &transaction.commit(self.node(), &[effects]).await);
        self.answer("pages", &self.rig.pages(id).await);
        let filter =
            InstanceFilter { finished: self.one_in(2), tenant: self.tenant(), ..InstanceFilter::default() };
        self.answer(&filter, &self.rig.instances(&filter, None, 3).await);
    }
}
