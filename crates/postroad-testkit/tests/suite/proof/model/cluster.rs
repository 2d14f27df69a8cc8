//! Members, their slots, and named leases.

use postroad_testkit::conformance::*;

use super::*;

impl Model {
    pub(super) async fn join(&mut self) {
        // Evicting a node ends the sessions with its id: those of other tests, and those of the handle that has joined.
        let node = self.entropy.node_id();
        let handles = [address("m"), address("n"), subscriber("app/s", "n")];
        let profile = Profile { solo: self.is_solo, ..profile("app", &handles) };
        self.nodes.push((node, None, Vec::new()));
        let process = self.rig.another().await;
        self.answer(("join", node), &process.join(node, &profile).await);
        process.close().await;
        self.answer("take", &self.rig.take(node, &slots(), &[]).await);
    }

    pub(super) async fn cluster(&mut self) {
        let (node, slot) = (self.node(), [slot_of(self.any(&["a", "b"]))]);
        match self.below(6) {
            0 | 1 => self.join().await,
            2 => self.answer(("give up", node), &self.rig.give_up(node, &slot).await),
            3 => self.answer(("take", node), &self.rig.take(node, &slots(), &[open("n")]).await),
            4 => {
                let count = self.any(&[None, Some(0), Some(1)]);
                self.answer(("evict", node, count), &self.rig.pulse(self.node()).evict(node, count).await);
            }
            _ => {
                let mut beats = self.rig.pulse(node).beat(self.one_in(4), &Vitals::default()).await.unwrap();
                beats.sort_by_key(|beat| beat.node);
                self.note(("beat", node, beats));
            }
        }
        self.answer(
            "members",
            &self.rig.members().await.map(|all| Vec::from_iter(all.into_iter().map(|it| it.0))),
        );
        let slots = self.rig.slots(&slot).await.unwrap();
        self.note(Vec::from_iter(slots.into_iter().map(|slot| Slot { doubt: 0, ..slot })));
    }

    pub(super) async fn agents(&mut self) {
        let (node, name) = (self.node(), self.any(&[LEADER, "agent://a", "agent://b"]).to_owned());
        let (lease, token) = self.recent(&self.tokens).unwrap_or_default();
        match self.below(8) {
            0..3 => {
                let (token, names) =
                    self.rig.acquire("app", node, std::slice::from_ref(&name)).await.unwrap();
                self.note(("acquire", node, &name, names.first().map(|_| token)));
                self.tokens.extend(names.into_iter().map(|name| (name, token)));
            }
            3 => self.answer(
                ("relinquish", &lease, token),
                &self.rig.relinquish("app", &[(lease.clone(), token)], "").await,
            ),
            4 => {
                let placement = Placement { uri: "agent://a".into(), node: Some(node), why: "so".into() };
                self.answer(("place", token), &self.rig.place("app", token, &[placement], &[]).await);
            }
            5 => {
                let mark = self.any(&[
                    Mark::Paused(true),
                    Mark::Paused(false),
                    Mark::Pin(Some("x".into())),
                    Mark::Failures(2, None),
                ]);
                self.answer(("mark", &name, &mark), &self.rig.mark("app", &name, &mark).await);
            }
            6 if self.one_in(3) => self.answer("raise", &self.rig.raise_tokens(token + 5).await),
            _ => {
                let write = Effects { lease: Some(Lease::named("app", &lease, token)), ..Effects::default() };
                self.answer(
                    ("write", &lease, token),
                    &self.rig.begin().await.unwrap().commit(node, &[write]).await,
                );
            }
        }
        self.answer("board", &self.rig.board("app", None).await);
    }
}
