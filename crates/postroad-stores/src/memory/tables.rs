//! The memory store's data. Every map is ordered, so that a seeded run repeats exactly.

use std::collections::{BTreeMap, VecDeque};

use postroad_core::groups::{GroupRecord, Membership, Score};
use postroad_core::ledger::{GateId, Ledger, Line, Terms};
use postroad_core::store::*;
use postroad_core::{Lane, MessageId, NodeId, Result, Timestamp, faults, limits};

use crate::copies::Binding;

/// What a message, and a seen id or a reply, are taken to cost besides their payloads.
pub(super) const ROW_BYTES: usize = 512;
pub(super) const RECORD_BYTES: usize = 64;
/// The record of removals is a log, so it alone drops its oldest entries.
const REMOVALS_KEPT: usize = 100_000;

#[derive(Debug, Default)]
pub(super) struct Tables {
    pub now: Timestamp,
    pub clock_shift: i64,
    pub capacity: usize,
    pub used: usize,
    pub last_seq: i64,
    /// Those that the present call took for its messages, if it commits late.
    pub early_numbers: Option<std::ops::Range<i64>>,
    pub messages: BTreeMap<(Lane, i64), Row>,
    /// Where each queued message is, by when it became news.
    pub arrivals: BTreeMap<i64, (Lane, i64)>,
    pub timers: BTreeMap<(Timestamp, i64), Row>,
    /// With its place in the key that it holds.
    pub dead: BTreeMap<i64, (Row, Option<i64>)>,
    pub holds: BTreeMap<Lane, Hold>,
    pub seen: BTreeMap<MessageId, Timestamp>,
    pub replies: BTreeMap<MessageId, (Timestamp, Reply)>,
    pub removals: VecDeque<Removal>,
    /// Whether each is paused.
    pub queues: BTreeMap<String, bool>,
    pub controls: BTreeMap<String, Controls>,
    /// With whether its subscription is retired.
    pub bindings: Vec<(Binding, bool)>,
    pub nodes: BTreeMap<NodeId, NodeRow>,
    pub leases: BTreeMap<Lane, Slot>,
    pub orders: i64,
    /// The code's terms, and an operator's.
    pub limits: BTreeMap<String, (Terms, Option<Terms>)>,
    pub ledgers: BTreeMap<GateId, (Timestamp, Ledger)>,
    pub groups: BTreeMap<String, GroupRecord>,
    pub scores: BTreeMap<Membership, Score>,
    pub twins: BTreeMap<MessageId, Twin>,
    pub instances: super::instances::InstanceTables,
    pub events: super::events::EventTables,
    pub agents: super::agents::AgentTables,
    pub records: super::records::RecordTables,
    pub tenants: super::tenants::TenantTables,
    pub keys: super::keys::Keys,
}

#[derive(Clone, Debug)]
pub(super) struct Row {
    /// Always with its payload.
    pub message: Stored,
    pub owner: Option<NodeId>,
    pub arrival: i64,
    /// What it counts against the capacity.
    pub charged: usize,
    /// Only of a timer.
    pub line: Option<Line>,
    pub notes: Notes,
}

/// The unique message that waits, and the envelope and body that a later twin has left for it.
#[derive(Debug)]
pub(super) struct Twin {
    pub message: MessageId,
    pub latest: Option<(Option<String>, Vec<u8>)>,
}

#[derive(Debug)]
pub(super) struct Hold {
    pub slot: Lane,
    pub until: Option<Timestamp>,
    pub needs: Option<Lane>,
    pub line: Option<Line>,
}

#[derive(Debug)]
pub(super) struct NodeRow {
    pub beat: Beat,
    pub profile: Profile,
    pub joined: Timestamp,
    pub vitals: Vitals,
    pub offer: Option<(i64, String)>,
    pub until: Option<Timestamp>,
}

impl Row {
    /// As a read returns it, or with `whole`, with any payload.
    pub fn view(&self, whole: bool) -> Stored {
        let size = self.message.payload.as_ref().map_or(0, Payload::size);
        let mut message = Stored { size, ..self.message.clone() };
        message.payload.take_if(|_| size > limits::INLINE_BYTES && !whole);
        message
    }

    pub fn set_history(&mut self, history: History) {
        self.message.payload.get_or_insert_default().history = history;
        (self.message.ran, self.message.crashes, self.message.alone) = (true, 0, 0);
    }
}

pub(super) fn reply_bytes(reply: &Reply) -> usize {
    RECORD_BYTES + reply.body.as_ref().map_or_else(String::len, Vec::len)
}

impl Tables {
    pub fn next_seq(&mut self) -> i64 {
        self.last_seq += 1;
        self.last_seq
    }

    /// As many as any call needs.
    pub fn take_numbers(&mut self) -> std::ops::Range<i64> {
        let first = self.next_seq();
        self.last_seq += 1 << 24;
        first..self.last_seq
    }

    pub fn is_member(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(|row| row.beat.standing.is_member())
    }

    pub fn is_claimed(&self, row: &Row) -> bool {
        row.owner.is_some_and(|owner| self.is_member(owner))
    }

    pub fn lane(&self, lane: Lane, from: i64) -> impl Iterator<Item = &Row> {
        self.messages.range((lane, from)..=(lane, i64::MAX)).map(|(_, row)| row)
    }

    /// The lanes that hold messages, of a base lane and its tenants.
    pub fn occupied(&self, base: Lane) -> impl Iterator<Item = Lane> {
        let first = move |from| {
            Some(self.messages.range((from, 0)..).next()?.0.0).filter(|lane| *lane <= base.last())
        };
        std::iter::successors(first(base), move |lane| first(Lane(lane.0.checked_add(1)?)))
    }

    /// Puts a row at the back of its lane.
    pub fn enqueue(&mut self, mut row: Row) {
        row.message.seq = self.next_seq();
        self.put(row);
    }

    /// Puts a row at its own place, as news.
    pub fn put(&mut self, mut row: Row) {
        let place = (row.message.lane, row.message.seq);
        (row.arrival, row.owner, row.line) = (self.next_seq(), None, None);
        self.arrivals.insert(row.arrival, place);
        self.messages.insert(place, row);
    }

    /// Makes a row a timer, and returns its place among them.
    pub fn schedule(&mut self, mut row: Row) -> (Timestamp, i64) {
        row.message.seq = self.next_seq();
        let place = (row.message.due, row.message.seq);
        self.timers.insert(place, Row { owner: None, ..row });
        place
    }

    pub fn take(&mut self, lane: Lane, seq: i64) -> Option<Row> {
        let row = self.messages.remove(&(lane, seq))?;
        self.arrivals.remove(&row.arrival);
        Some(row)
    }

    /// The message, if `node` holds it.
    pub fn held(&self, node: NodeId, receipt: &Receipt) -> Option<&Row> {
        let row = self.messages.get(&(receipt.lane, receipt.seq))?;
        (row.message.id == receipt.id && (receipt.keyed.is_some() || row.owner == Some(node))).then_some(row)
    }

    pub fn check_room(&self, needed: usize, freed: usize) -> Result<()> {
        if needed > freed && self.used + needed - freed > self.capacity {
            let message = format!("the memory store has used {} of its {} bytes", self.used, self.capacity);
            return Err(faults::STORE_FULL.error(message));
        }
        Ok(())
    }

    pub fn check_leases(&self, mut leases: impl Iterator<Item = Lease>) -> Result<()> {
        if leases.all(|lease| self.leases.get(&lease.slot).is_some_and(|slot| slot.lease == lease)) {
            return Ok(());
        }
        Err(faults::MEMBERSHIP_LOST.error("a lease has passed to another node"))
    }

    /// Lets go of a row that has been taken out, and records why.
    pub fn record_removal(&mut self, row: Row, reason: &str) {
        self.used -= row.charged;
        let Stored { id, address, .. } = row.message;
        if self.removals.len() == REMOVALS_KEPT {
            self.removals.pop_front();
        }
        let reason = reason.into();
        self.removals.push_back(Removal {
            at: self.now,
            reason,
            id,
            queue: address.queue,
            name: address.name,
        });
    }

    pub fn forget_reply(&mut self, request: MessageId) {
        self.used -= self.replies.remove(&request).map_or(0, |(_, reply)| reply_bytes(&reply));
    }

    pub fn sweep(&mut self, limit: usize) -> usize {
        let now = self.now;
        let seen = self.seen.extract_if(.., |_, until| *until <= now).take(limit).count();
        let replies: Vec<_> =
            self.replies.extract_if(.., |_, (until, _)| *until <= now).take(limit).collect();
        self.used -=
            seen * RECORD_BYTES + replies.iter().map(|(_, (_, reply))| reply_bytes(reply)).sum::<usize>();
        let forgotten = |_: &_, node: &mut NodeRow| node.until.is_some_and(|until| until <= now);
        let nodes = self.nodes.extract_if(.., forgotten).take(limit).count();
        self.end_leases("", |tables, slot| slot.owner.is_some_and(|node| !tables.nodes.contains_key(&node)));
        let old = self.removals.iter().take_while(|removal| removal.at <= now.minus(REMOVAL_RETENTION));
        let removals = old.take(limit).count();
        self.removals.drain(..removals);
        self.ledgers.retain(|_, (until, _)| *until > now);
        self.groups.retain(|_, group| group.ended.is_none_or(|ended| ended.plus(GROUP_RETENTION) > now));
        if !self.twins.is_empty() {
            let waiting = self.waiting_unique();
            self.twins.retain(|_, twin| waiting.contains(&twin.message));
        }
        seen.max(replies.len())
            .max(self.records.sweep(now, limit))
            .max(nodes)
            .max(removals)
            .max(self.sweep_instances(limit))
    }
}
