//! The keyring, named limits and the audit log.

use postroad_core::ledger::{Bid, GateId, Line, Stock, Terms};

use super::*;

impl Model {
    pub(super) async fn keyring(&mut self) {
        let (subject, version) =
            (Subject { tenant: self.tenant(), name: self.any(&["p", "q"]).into() }, 1 + self.below(3) as i64);
        let key = RingKey {
            version,
            made: Timestamp::default(),
            max_age: HOUR,
            root: "r".into(),
            wrapped: "w".into(),
        };
        self.answer(("add", version), &self.rig.add_to_ring(&key, None).await);
        let keys = [(subject.clone(), DataKey { version, wrapped: self.below(100).to_string() })];
        let replaces = self.any(&[None, None, Some(1), Some(2)]);
        self.answer((&keys, replaces), &self.rig.put_data_keys(&keys, replaces, None).await);
        let marks = [
            SubjectMark::Hold(Some("law")),
            SubjectMark::Hold(None),
            SubjectMark::Erase("asked"),
            SubjectMark::Verified,
        ];
        let mark = self.any(&marks);
        self.answer(mark, &self.rig.mark_subject(&subject, mark).await);
        self.answer("retire", &self.rig.retire_key(1 + self.below(2) as i64).await);
        self.answer("ring", &self.rig.ring(None).await);
        self.answer("uses", &self.rig.key_uses().await);
        let lists = [
            SubjectList::Erased { after: 0 },
            SubjectList::Unverified { after: 0 },
            SubjectList::Held { after: None },
            SubjectList::WrappedBy { version, after: None },
        ];
        let which = self.any(&lists);
        self.answer(which, &self.rig.list_subjects(which, 2).await);
    }

    pub(super) async fn records(&mut self) {
        let (why, arguments) = (self.tenant(), self.below(100).to_string());
        let number =
            self.rig.audit(&Change { who: "é".into(), why, action: "a".into(), arguments }).await.unwrap();
        if self.one_in(2) {
            self.answer("conclude", &self.rig.conclude(number, "1").await);
        }
        let log = self.rig.audit_log(number + self.below(2) as i64, 1 + self.below(3)).await.unwrap();
        self.note(Vec::from_iter(log.into_iter().map(|entry| Audited { number: 0, ..entry })));
    }

    pub(super) async fn limits(&mut self) {
        let terms = || Terms { rate: None, concurrency: Some(1 + self.below(3) as u32) };
        let (limits, set, node) = ([("l".to_owned(), terms())], self.one_in(3).then(terms), self.node());
        self.answer(&limits, &self.rig.declare_limits(&limits).await);
        self.answer(set, &self.rig.set_limit("l", set).await);
        let wanted = Stock { slots: self.below(3) as u32, tokens: 0 };
        let (keeps, spent) = Default::default();
        let bid =
            Bid { gate: GateId::whole("l"), limit: 0, keeps, spent, wants: std::array::from_fn(|_| wanted) };
        let grants = self.rig.trade(node, self.transcript.len() as u64, &limits, &[bid]).await;
        self.answer(("trade", node, wanted), &grants.map(|grants| grants[0].holds));
        self.answer("recall", &self.rig.recall(&[(Line::of_limit("l").0, 1 + self.below(2))]).await);
        self.answer("limits", &self.rig.limits().await);
    }
}
