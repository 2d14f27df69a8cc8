//! Sends, reads, commits, timers and holds, as a node would make them, and what an operator does meanwhile.

use postroad_core::groups::{Halt, Membership, Score};
use postroad_core::ledger::Line;
use postroad_testkit::conformance::*;

use super::*;

const SHELVES: [Shelf; 3] = [Shelf::Queued, Shelf::Timers, Shelf::Dead];

/// Both buckets of each.
fn with_tenant(bases: impl IntoIterator<Item = Lane>) -> Vec<Cursor> {
    let lanes = bases.into_iter().flat_map(|base| [base, base.for_tenant(Some("t"))]);
    lanes.map(|lane| Cursor { lane, from: Cursor::START }).collect()
}

impl Model {
    fn group(&self) -> Membership {
        Membership { name: format!("g{}", self.below(4)), store: None }
    }

    fn letter(&mut self) -> Letter {
        let mut letter = letter(match self.below(20) {
            0 => vec![b'x'; 4_200],
            1 => b"\xff\0".into(),
            _ => self.sent.len().to_string().into_bytes(),
        });
        let envelope = &mut letter.envelope;
        (envelope.id, envelope.name) = (self.entropy.message_id(), self.any(&["m", "m", "n"]).into());
        (envelope.key, envelope.tenant) =
            (self.any(&[None, None, Some("a"), Some("b")]).map(Into::into), self.tenant());
        if envelope.key.is_none() && self.one_in(4) {
            envelope.priority = Priority::High;
        }
        match self.below(12) {
            0 | 1 => {
                (envelope.id, letter.remember) =
                    (MessageId::derive(&[&self.below(4).to_string()]), Some(HOUR * 3 / 2))
            }
            2 => envelope.meta.wants_reply = true,
            3 => letter.to = Destination::Subscribers(Vec::new()),
            4 | 5 => envelope.meta.group = Some(self.group().into()),
            6 if self.one_in(4) => envelope.meta.seals = Some(self.group().into()),
            7 => {
                envelope.id = MessageId::derive(&[&envelope.id.to_string()]);
                envelope.meta.unique =
                    Some(Unique { value: "u".into(), latest: self.one_in(2), longest: None }.into());
            }
            _ => {}
        }
        letter.due = self.one_in(5).then(|| Due::After(self.delay()));
        letter.expires = self.one_in(8).then(|| Due::After(self.delay()));
        self.sent.push(letter.envelope.id);
        letter
    }

    pub(super) fn letters(&mut self, count: usize) -> Vec<Letter> {
        let letters = Vec::from_iter((0..count).map(|_| self.letter()));
        letters.iter().for_each(|letter| self.note(letter));
        letters
    }

    pub(super) async fn send(&mut self) {
        let letters = self.letters(1 + self.below(3));
        self.answer("send", &self.rig.send(&letters, None).await);
    }

    /// Writes down the messages that have changed, and the order of all.
    pub(super) async fn note_shelves(&mut self) {
        let (mut all, mut order, written) = (Vec::new(), Vec::new(), self.transcript.len());
        for shelf in SHELVES {
            for Entry { message, claimed, .. } in self.rig.entries(shelf).await {
                self.note((shelf, plain(&message), claimed));
                order.push(message.id.uuid().as_bytes()[15]);
            }
        }
        all.extend(self.transcript.drain(written..));
        all.push(format!("{order:?}"));
        self.transcript.extend(all.iter().filter(|line| !self.shelves.contains(line)).cloned());
        self.shelves = all;
    }

    async fn leases(&self, node: NodeId) -> Vec<Lease> {
        let slots = self.rig.slots(&slots()).await.unwrap();
        slots.into_iter().filter(|slot| slot.owner == Some(node)).map(|slot| slot.lease).collect()
    }

    fn take_in(&mut self, node: NodeId, leases: &[Lease], mut messages: Vec<Stored>) {
        messages.sort_by_key(|message| (message.lane, message.seq));
        for message in messages {
            self.note(plain(&message));
            let keyed = message.key_lane.map(|key| {
                let slot = Lane::slot("q", key);
                let lease = *leases.iter().find(|lease| lease.slot == slot).unwrap();
                Keyed { key, home: slot.for_tenant(message.tenant.as_deref()), lease, era: None }
            });
            let receipt = message.receipt(keyed);
            self.held.retain(|(holder, _, old)| (*holder, old.seq) != (node, receipt.seq));
            self.held.push((node, message, receipt));
        }
    }

    pub(super) async fn read(&mut self) {
        let node = self.node();
        let (leases, limit) = (self.leases(node).await, 1 + self.below(4));
        let open = [(Priority::High, "m"), (Priority::Normal, "m"), (Priority::Normal, "n")];
        let lanes = with_tenant(open.map(|(priority, name)| Lane::open(&address(name), priority)));
        let follow =
            with_tenant(leases.iter().map(|lease| lease.slot)).into_iter().map(|it| (it, limit)).collect();
        let queued = self.rig.shelf(Shelf::Queued).await;
        let (_, mark, before) = self.nodes.iter_mut().find(|(id, ..)| *id == node).unwrap();
        let read =
            Read { node, since: mark.clone(), follow, claim: vec![Claim { lanes, limit }], scan: Vec::new() };
        let page = self.rig.read(&read).await;
        if !self.rig.members().await.unwrap().iter().any(|(member, _)| *member == node) {
            // It need not be told while there is nothing for it.
            return assert!(
                page.map_or_else(|error| error.is(faults::MEMBERSHIP_LOST), |page| page.messages.is_empty())
            );
        }
        let page = page.unwrap();
        // A store may tell more than this.
        let is_new = |new: &&Stored| !before.iter().any(|old| (old.lane, old.seq) == (new.lane, new.seq));
        for new in
            queued.iter().filter(|it| mark.is_some() && !page.reset && !it.lane.is_key()).filter(is_new)
        {
            assert!(
                page.news.iter().any(|news| news.lane == new.lane && news.from <= new.seq),
                "no news of {new:?}"
            );
        }
        (*mark, *before) = (Some(page.mark), queued);
        self.note(("read", node, limit, page.paused, page.controls));
        self.take_in(node, &leases, page.messages);
    }

    /// One that its node may begin, or believes so. A key's messages run in order, and not from its slot while it is held.
    async fn runnable(&mut self) -> Option<(NodeId, Stored, Receipt)> {
        let queued = self.rig.shelf(Shelf::Queued).await;
        let is_first = |(_, message, _): &(NodeId, Stored, Receipt)| {
            let ahead = |other: &Stored| other.key_lane == message.key_lane && other.seq < message.seq;
            let is_aside = |other: &Stored| other.key_lane == message.key_lane && other.lane != message.lane;
            message.key_lane.is_none()
                || !message.held
                    && !queued.iter().any(ahead)
                    && (message.lane.is_key() || !queued.iter().any(is_aside))
        };
        let picked = self.recent(&Vec::from_iter(self.held.iter().filter(|it| is_first(it)).cloned()))?;
        // Now and then it is tried again, as after a lost answer.
        if !self.one_in(6) {
            self.held.retain(|held| *held != picked);
        }
        Some(picked)
    }

    pub(super) async fn commit(&mut self) {
        let Some((node, message, receipt)) = self.runnable().await else { return };
        let (meta, mut effects) = (message.meta().unwrap(), Effects::default());
        if let Some(unique) = &meta.unique {
            let twins =
                unique.id("q", &message.address.name, message.tenant.as_deref(), message.key.as_deref());
            self.answer(("end wait", message.id), &self.rig.end_waits(&[(receipt, twins)]).await);
        }
        let outcome = match self.below(14) {
            0 | 1 => retry(self.any(&[Duration::ZERO, self.delay()])),
            2 | 3 => dead(self.one_in(2)),
            4 => Outcome::Removed("expired"),
            5 => Outcome::Alone(1 + self.below(2) as u32),
            6 => Outcome::PutOff { delay: self.delay(), line: Line::of_limit("l").0 },
            7 => {
                return self.answer(
                    ("release", node, message.id),
                    &self.rig.release(node, &[(receipt, self.one_in(2))]).await,
                );
            }
            8 => {
                let notes = Notes { progress: Some("1".into()), ..Notes::default() };
                self.answer(
                    ("notes", node, message.id),
                    &self.rig.write_notes(node, &[receipt], &notes).await,
                );
                return self.answer("noted", &self.rig.notes(message.id, Some(receipt)).await);
            }
            9 => return self.park(node, receipt).await,
            _ => {
                effects.letters = self.letters(self.below(3));
                effects.cancels.extend(self.recent(&self.sent).filter(|_| self.one_in(4)));
                let reply = Reply { request: message.id, body: Ok(b"1".into()), keep: Some(5_400) };
                effects.replies.extend(meta.wants_reply.then_some(reply));
                effects
                    .scores
                    .extend(meta.group.map(|group| (*group, Score { done: 1, ..Score::default() })));
                Outcome::Done
            }
        };
        self.note(("commit", node, message.id, &outcome, &effects.cancels));
        effects.outcomes.push((receipt, outcome));
        let committed = match self.one_in(2) {
            true => self.rig.commit(node, &[effects]).await,
            false => self.rig.begin().await.unwrap().commit(node, &[effects]).await,
        };
        // Nor is it said which fault comes first if it would also add to a closed group.
        self.note(("committed", committed.ok()));
    }

    /// Moves the first message of a key out of its slot, or resumes the keys that are due.
    pub(super) async fn hold(&mut self) {
        let in_slots =
            self.held.iter().filter(|(_, message, _)| message.key.is_some() && !message.lane.is_key());
        if let Some((_, message, receipt)) =
            in_slots.min_by_key(|(_, it, _)| it.seq).cloned().filter(|_| self.one_in(2))
        {
            let Keyed { key, home, lease, .. } = receipt.keyed.unwrap();
            let aside = Aside {
                key,
                home,
                lease,
                seq: message.seq,
                id: message.id,
                needs: self.one_in(5).then(|| open("n")),
            };
            self.held.retain(|(_, _, held)| *held != receipt);
            return self.answer(("aside", message.id, aside.needs), &self.rig.move_aside(&[aside]).await);
        }
        let node = self.node();
        let leases = self.leases(node).await;
        if self.one_in(3) {
            self.answer("unpark", &self.rig.unpark(&slots(), &[open("n")]).await);
        }
        let slots = leases.iter().map(|lease| (*lease, 100)).collect();
        let resumed = self
            .rig
            .resume(&Resume { slots, skip: Vec::new(), rows_per_key: 1 + self.below(3) })
            .await
            .unwrap();
        self.note(("resume", node));
        self.take_in(node, &leases, resumed.keys.into_iter().flat_map(|(_, messages)| messages).collect());
    }

    pub(super) async fn fire(&mut self) {
        let Fired { count, late, .. } = self.rig.fire(1 + self.below(4)).await.unwrap();
        self.note(("fire", count, minutes(late)));
        self.answer("fold", &self.rig.fold(&|_, _| None).await);
        self.answer("groups", &self.rig.groups(None, "", true, 10).await);
    }

    pub(super) async fn operate(&mut self) {
        let filter = match self.below(4) {
            0 => Filter { name: Some("n".into()), ..Filter::default() },
            1 => Filter { tenant: Some("t".into()), ..Filter::default() },
            2 => Filter { id: self.recent(&self.sent), ..Filter::default() },
            _ => Filter::default(),
        };
        let (shelf, limit) = (self.any(&SHELVES), 1 + self.below(3));
        match self.below(9) {
            // Which ones it takes first is open.
            0 => self.answer(("purge", shelf, &filter), &self.rig.purge(shelf, &filter, 1_000).await),
            1..4 => self.answer(("replay", &filter, limit), &self.rig.replay(&filter, limit).await),
            4 => self
                .answer(("count", shelf, &filter), &self.rig.count(shelf, &filter).await.map(|it| it.count)),
            5 => {
                self.answer("pause", &self.rig.set_paused("q", self.one_in(3)).await);
                let control = self.any(&[Control::Pause("n".into()), Control::Resume("n".into())]);
                self.answer(&control, &self.rig.control("q", control.clone()).await);
            }
            6 if self.one_in(6) => self.answer("retire", &self.rig.retire("app/s", None).await),
            _ => {
                for depth in self.rig.depths().await.unwrap() {
                    self.note((minutes(depth.oldest_ready), Depth { oldest_ready: Duration::ZERO, ..depth }));
                }
                self.answer(
                    "causes",
                    &self.rig.causes(&Filter::default(), 100).await.map(|mut all| {
                        all.sort_by_key(|it| (it.queue.clone(), it.name.clone(), it.id));
                        all
                    }),
                );
                let mut removals = self.rig.removals(&Filter::default(), 1_000).await.unwrap();
                removals
                    .sort_by_key(|it| (it.id, it.queue.clone(), it.name.clone(), it.at, it.reason.clone()));
                let mut replies = self.rig.replies(&self.sent).await.unwrap();
                replies.sort_by_key(|it| it.request);
                replies.dedup();
                self.note((removals, replies));
            }
        }
    }

    pub(super) async fn steer(&mut self) {
        let (Some(id), group) = (self.recent(&self.sent), self.group()) else { return };
        match self.below(6) {
            0 => self.answer(("cancel", id), &self.rig.cancel(&[id], None).await),
            1 => self.answer(("withdraw", id), &self.rig.withdraw(Pick::Message(id), 100).await),
            2 => self.answer(("withdraw", &group), &self.rig.withdraw(Pick::Members(&group), 100).await),
            3 => {
                let due = Due::After(self.any(&[Duration::ZERO, self.delay()]));
                self.answer(("reschedule", id, due), &self.rig.reschedule(id, due).await);
            }
            4 => {
                let halt = self.any(&[Halt::None, Halt::Paused, Halt::Cancelled]);
                self.answer(("steer", &group, halt), &self.rig.steer_group(&group, halt).await);
            }
            _ => {
                let Orders { halted, limits, withdrawn } = self.rig.orders(&self.sent).await.unwrap();
                self.note((halted, limits, Vec::from_iter(withdrawn.into_iter().map(|(_, id)| id))));
            }
        }
    }
}
