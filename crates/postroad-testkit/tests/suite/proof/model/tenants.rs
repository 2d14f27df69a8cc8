//! The register of tenants, and what passes between stores.

use super::*;

impl Model {
    pub(super) async fn tenants(&mut self) {
        let (before, store) = (self.rig.tidings(0).await.unwrap(), self.any(&["x", "y"]));
        let tenant = TenantRecord {
            name: self.any(&["a", "B", "é"]).into(),
            store: store.into(),
            location: Location::Schema(format!("s{}", self.below(3))),
            state: self.any(&[TenantState::Active, TenantState::Disabled, TenantState::Removed]),
        };
        let edition = before.edition - i64::from(self.one_in(4));
        self.answer(&tenant, &self.rig.enlist(&tenant, edition).await);
        self.answer("tenants", &self.rig.tenants().await);
        let nudges = [(StoreId::of(store), self.any(&[Wake::MESSAGES, Wake::TIMERS]))];
        self.answer(nudges, &self.rig.nudge(&nudges).await);
        let after = self.rig.tidings(before.number).await.unwrap();
        self.note((after.edition != before.edition, after.nudges));
        self.answer("name", &self.rig.identify(self.any(&[None, Some(store)])).await);
        let most = self.any(&[None, Some(1_000)]);
        self.answer(most, &self.rig.set_depth_limit("q", most).await);
        self.answer("depths", &self.rig.depth_limits().await);
        self.answer("rules", &self.rig.rules().await);
    }

    pub(super) async fn receive(&mut self) {
        let letters = self.letters(1 + self.below(2));
        let receipt = |n: usize| MessageId::derive(&["receipt", &n.to_string()]);
        let first = self.below(5);
        let (letters, settled) =
            (Vec::from_iter((first..).map(receipt).zip(letters)), [receipt(6 - first.min(2))]);
        self.answer(("receive", first), &self.rig.receive(&letters, &settled, self.delay()).await);
    }
}
