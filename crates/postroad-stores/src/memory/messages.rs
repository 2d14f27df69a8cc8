//! Sends and commits. Each checks all that can fail before it changes anything.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use postroad_core::groups::{Membership, Score};
use postroad_core::ledger::Line;
use postroad_core::store::*;
use postroad_core::{Address, Error, Letter, MessageId, NodeId, Result, Safeguard, faults};

use super::Memory;
use super::overlay::Overlay;
use super::tables::{Hold, RECORD_BYTES, ROW_BYTES, Row, Tables, reply_bytes};
use crate::copies;
use crate::errors::claim_lost;

/// What a step's transaction is on the memory store: things to do if, and when, it commits.
#[derive(Default)]
pub struct MemoryConnection(Vec<Box<dyn FnOnce() + Send>>);

impl MemoryConnection {
    pub fn on_commit(&mut self, effect: impl FnOnce() + Send + 'static) {
        self.0.push(Box::new(effect));
    }
}

impl std::fmt::Debug for MemoryConnection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("MemoryConnection")
    }
}

pub(super) struct MemoryTransaction {
    pub store: Memory,
    pub connection: MemoryConnection,
    pub overlay: Overlay,
}

impl MemoryTransaction {
    pub fn begin(store: &Memory) -> Box<Self> {
        Box::new(Self {
            store: store.clone(),
            connection: MemoryConnection::default(),
            overlay: Overlay::default(),
        })
    }
}

pub(super) fn joins_nothing() -> Error {
    faults::WRONG_DATABASE.error("the store is in memory, and joins no transaction")
}

pub(super) fn alone(within: Option<&mut AnyConnection>) -> Result<()> {
    within.map_or(Ok(()), |_| Err(joins_nothing()))
}

#[async_trait]
impl Messages for Memory {
    async fn send(&self, letters: &[Letter], within: Option<&mut AnyConnection>) -> Result<Vec<Sent>> {
        alone(within)?;
        self.write(|tables| tables.send(letters.iter())).await
    }

    async fn cancel(&self, ids: &[MessageId], within: Option<&mut AnyConnection>) -> Result<usize> {
        alone(within)?;
        self.call(|tables| Ok(tables.cancel(ids))).await
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>> {
        self.cross().await?;
        Ok(MemoryTransaction::begin(self))
    }

    async fn commit(&self, node: NodeId, steps: &[Effects]) -> Result<Committed> {
        MemoryTransaction::begin(self).commit(node, steps).await
    }

    async fn release(&self, node: NodeId, held: &[(Receipt, bool)]) -> Result<()> {
        self.call(|tables| {
            for (receipt, ran) in held.iter().filter(|(receipt, ran)| *ran || receipt.keyed.is_none()) {
                let mine = tables.held(node, receipt).is_some();
                if let Some(mut row) = mine.then(|| tables.take(receipt.lane, receipt.seq)).flatten() {
                    if *ran {
                        (row.message.ran, row.message.alone) = (true, 0);
                    }
                    tables.put(row);
                }
            }
            Ok(())
        })
        .await
    }

    async fn replies(&self, requests: &[MessageId]) -> Result<Vec<Reply>> {
        self.call(|tables| {
            Ok(requests
                .iter()
                .filter_map(|id| Some(Reply { keep: None, ..tables.replies.get(id)?.1.clone() }))
                .collect())
        })
        .await
    }
}

#[async_trait]
impl Transaction for MemoryTransaction {
    async fn commit(self: Box<Self>, node: NodeId, steps: &[Effects]) -> Result<Committed> {
        let Self { store, connection: MemoryConnection(effects), overlay } = *self;
        let commit = move |tables: &mut Tables, steps: &[Effects]| {
            overlay.check(tables)?;
            let committed = tables.commit(node, steps)?;
            overlay.write(tables);
            effects.into_iter().for_each(|effect| effect());
            Ok(committed)
        };
        let Some(delay) = store.network.as_ref().and_then(|network| network.strays()) else {
            return store.write(|tables| commit(tables, steps)).await;
        };
        let steps = steps.to_vec();
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            store.apply(|tables| commit(tables, &steps))
        });
        Err(faults::STORE_UNAVAILABLE.error("the connection was lost while a commit was on its way"))
    }

    async fn rollback(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// Letters that are known to fit.
struct Sending<'a> {
    rows: Vec<Row>,
    twinnings: BTreeMap<MessageId, copies::Twinning<'a>>,
    /// The groups that they join or seal, each with its new members.
    joined: Vec<(Membership, Score)>,
    /// Each with whether it is the group's one message.
    seals: Vec<(&'a str, bool)>,
    from_abroad: Vec<(Membership, Score)>,
    seen: Vec<(MessageId, postroad_core::Timestamp)>,
    sent: Vec<Sent>,
}

impl Tables {
    fn live_bindings(&self) -> Vec<copies::Binding> {
        self.bindings.iter().filter(|(_, retired)| !retired).map(|(binding, _)| binding.clone()).collect()
    }

    fn prepare<'a>(
        &self,
        bindings: &'a [copies::Binding],
        letters: impl Iterator<Item = &'a Letter>,
        freed: usize,
        cancels: &[MessageId],
    ) -> Result<Sending<'a>> {
        let now = self.now;
        let mut routed: Vec<_> = letters.map(|letter| copies::route(letter, bindings)).collect();
        let given = routed.iter().filter_map(|r| Some((r.given_id()?, now.plus(r.letter.remember?))));
        let replaces = |id: &MessageId| {
            cancels.contains(id) && self.timers.values().any(|row| !row.message.ran && row.message.id == *id)
        };
        let is_new = |id: &MessageId| {
            self.seen.get(id).is_none_or(|until| *until <= now)
                || replaces(id)
                || !Safeguard::Deduplication.stands()
        };
        let seen: Vec<_> = given.filter(|(id, _)| is_new(id)).collect();
        copies::mark_seen(&mut routed, seen.iter().map(|(id, _)| *id).collect::<BTreeSet<_>>());
        let waiting = std::cell::LazyCell::new(|| self.waiting_unique());
        let twin =
            |id: &MessageId| Some(self.twins.get(id)?.message).filter(|message| waiting.contains(message));
        let twinnings = copies::mark_twins(&mut routed, twin);
        copies::mark_late(&mut routed, |group| self.groups.get(&group.name));
        let mut seals = Vec::new();
        for routed in &mut routed {
            let Some((name, is_message)) = routed.seals() else { continue };
            let has_message = seals.contains(&(name, true)) || self.has_message(name);
            routed.repeats = (is_message && has_message).then_some(routed.letter.envelope.id);
            seals.push((name, is_message));
        }
        let joined = self.admit_members(&routed)?;
        let (rows, sent) = copies::rows(&routed, now);
        let row = |new: copies::NewRow<'_>| {
            let payload =
                Payload { meta: new.meta, history: History::default(), body: new.envelope.body.clone() };
            let subscription = new.subscription.map(Into::into);
            let message = Stored {
                lane: new.lane,
                seq: 0,
                id: new.envelope.id,
                address: Address { queue: new.queue.into(), subscription, name: new.name.into() },
                key: new.envelope.key.clone(),
                key_lane: new.key_lane,
                tenant: new.envelope.tenant.clone(),
                sent_at: now,
                due: new.due.unwrap_or(now),
                expires: new.expires,
                held: false,
                ran: false,
                crashes: 0,
                alone: 0,
                size: payload.size(),
                payload: Some(payload),
                hint: Hint::default(),
            };
            let line = new.envelope.meta.seals.as_ref().map(|group| Line::of_seals(&group.name));
            Row {
                charged: ROW_BYTES + message.size,
                message,
                owner: None,
                arrival: 0,
                line,
                notes: Notes::default(),
            }
        };
        let rows: Vec<_> = rows.into_iter().map(row).collect();
        let needed = rows.iter().map(|row| row.charged).sum::<usize>() + seen.len() * RECORD_BYTES;
        self.check_room(needed, freed)?;
        Ok(Sending {
            rows,
            twinnings,
            joined,
            seals,
            from_abroad: copies::scores_from_abroad(&routed),
            seen,
            sent,
        })
    }

    fn store(&mut self, sending: Sending<'_>) -> Vec<Sent> {
        let Sending { rows, twinnings, joined, seals, from_abroad, seen, sent } = sending;
        self.join(&joined, &seals);
        self.score(&from_abroad);
        for (id, until) in seen {
            self.used += self.seen.insert(id, until).map_or(RECORD_BYTES, |_| 0);
        }
        // In a database it would have waited for the transaction of what it repeats, and taken its numbers after that.
        let mut numbers = self.early_numbers.take().filter(|_| !sent.iter().any(|sent| sent.duplicate));
        for mut row in rows {
            self.used += row.charged;
            if row.message.due > self.now {
                self.schedule(row);
            } else {
                row.message.seq =
                    numbers.as_mut().and_then(Iterator::next).unwrap_or_else(|| self.next_seq());
                self.put(row);
            }
        }
        twinnings.into_iter().for_each(|(id, twinning)| self.pair(id, &twinning));
        sent
    }

    fn cancel(&mut self, ids: &[MessageId]) -> usize {
        if ids.is_empty() {
            return 0;
        }
        let cancelled = self.timers.values().filter(|row| !row.message.ran && ids.contains(&row.message.id));
        let cancelled: Vec<_> = cancelled.map(|row| row.view(false)).collect();
        let count = cancelled.len();
        for timer in cancelled {
            self.used -= self.seen.remove(&timer.id).map_or(0, |_| RECORD_BYTES);
            self.remove(Shelf::Timers, timer, "cancelled");
        }
        count
    }

    pub fn send<'a>(&mut self, letters: impl Iterator<Item = &'a Letter>) -> Result<Vec<Sent>> {
        let (bindings, letters) = (self.live_bindings(), Vec::from_iter(letters));
        let sending = self.prepare(&bindings, letters.into_iter(), 0, &[])?;
        Ok(self.store(sending))
    }

    /// Stores the answers to removed messages, whose place they take however full the store is.
    pub fn tell(&mut self, told: &Effects) {
        if let Ok(sending) = self.prepare(&self.live_bindings(), told.letters.iter(), usize::MAX, &[]) {
            self.store(sending);
        }
        told.replies.iter().for_each(|reply| self.reply(reply));
        self.score(&told.scores);
    }

    fn reply(&mut self, reply: &Reply) {
        self.forget_reply(reply.request);
        self.used += reply_bytes(reply);
        self.replies.insert(reply.request, (self.now.plus(reply.retention()), reply.clone()));
    }

    fn commit(&mut self, node: NodeId, steps: &[Effects]) -> Result<Committed> {
        let outcomes = || steps.iter().flat_map(|step| &step.outcomes);
        self.check_leases(steps.iter().flat_map(Effects::leases))?;
        let mut freed = 0;
        for (receipt, outcome) in outcomes() {
            match self.held(node, receipt) {
                Some(row) if *outcome == Outcome::Done => freed += row.charged,
                None if Safeguard::Fence.stands() => return Err(claim_lost()),
                _ => {}
            }
        }
        let cancels: Vec<_> = steps.iter().flat_map(|step| &step.cancels).copied().collect();
        let changes = || steps.iter().filter_map(|step| step.changes.as_deref());
        changes().try_for_each(|changes| self.check_changes(changes, freed))?;
        let bindings = self.live_bindings();
        let sending =
            self.prepare(&bindings, steps.iter().flat_map(|step| &step.letters), freed, &cancels)?;
        let unparked = changes().fold(false, |any, changes| self.write_changes(changes) | any)
            || outcomes()
                .any(|(_, it)| matches!(it, Outcome::Parked { awaits, .. } if self.is_any_owned(awaits)));
        outcomes().for_each(|(receipt, outcome)| self.settle(receipt, outcome));
        // Last, since the others of its batch would put its key off again.
        for (Receipt { keyed, seq, .. }, _) in
            outcomes().filter(|(_, it)| matches!(it, Outcome::PutOff { .. }))
        {
            let is_cancelled =
                |key: &_| self.messages.get(&(*key, *seq)).is_some_and(|row| row.message.is_withdrawn());
            if let Some(key) = keyed.map(|keyed| keyed.key).filter(is_cancelled) {
                self.holds.entry(key).and_modify(|hold| hold.until = Some(self.now));
            }
        }
        self.cancel(&cancels);
        steps.iter().flat_map(|step| &step.replies).for_each(|reply| self.reply(reply));
        let sent = self.store(sending);
        changes().for_each(|changes| self.withdraw(&changes.withdrawn));
        steps.iter().flat_map(|step| &step.history).for_each(|passage| self.records.add(self.now, passage));
        steps.iter().for_each(|step| self.score(&step.scores));
        Ok(Committed { sent, unparked })
    }

    fn settle(&mut self, receipt: &Receipt, outcome: &Outcome) {
        if let (Outcome::Alone(times), Some(row)) =
            (outcome, self.messages.get_mut(&(receipt.lane, receipt.seq)))
        {
            (row.message.alone, row.message.ran) = (*times, true);
            return;
        }
        let Some(mut row) = self.take(receipt.lane, receipt.seq) else { return };
        let mut hold = |keyed: Keyed, until, line| {
            self.holds.insert(keyed.key, Hold { slot: keyed.lease.slot, until, needs: None, line });
        };
        let after = |delay| if row.message.is_withdrawn() { self.now } else { self.now.plus(delay) };
        match outcome {
            Outcome::Done | Outcome::Alone(_) => self.used -= row.charged,
            Outcome::Removed(reason) => self.record_removal(row, reason),
            Outcome::Parked { awaits, until, history } => {
                row.set_history(history.clone());
                (row.message.lane, row.message.ran) = (receipt.home(), false);
                self.park(row, awaits, *until);
            }
            Outcome::Retry { delay, history } => {
                row.message.due = after(*delay);
                row.set_history(history.clone());
                let Some(keyed) = receipt.keyed else {
                    self.schedule(row);
                    return;
                };
                hold(keyed, Some(row.message.due), None);
                row.message.lane = keyed.key;
                self.put(row);
            }
            Outcome::PutOff { delay, line } => {
                let (until, message) = (after(*delay), &mut row.message);
                let Some(keyed) = receipt.keyed else {
                    (message.due, message.ran) = (until, message.ran || message.crashes > 0);
                    (message.crashes, message.alone, row.line) = (0, 0, Some(*line));
                    self.schedule(row);
                    return;
                };
                hold(keyed, Some(until), Some(*line));
                row.message.lane = keyed.key;
                self.put(row);
            }
            Outcome::Dead { hold_key, history } => {
                let held = receipt.keyed.filter(|_| *hold_key).inspect(|keyed| hold(*keyed, None, None));
                row.set_history(history.clone());
                (row.message.lane, row.message.due, row.owner) = (receipt.home(), self.now, None);
                (row.message.seq, row.message.held) = (self.next_seq(), held.is_some());
                self.dead.insert(row.message.seq, (row, held.map(|_| receipt.seq)));
            }
        }
    }
}
