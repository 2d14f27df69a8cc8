//! Who holds the permits of a limit, or of one value of it, and how they are shared out.
//!
//! A permit is a *slot*, which comes back when its step ends, and a *token*, which comes back one period after it
//! was spent. So no window of that length has more steps than there are tokens, whatever the nodes' clocks say.
//! A node holds a stock of both, and goes on using what it *keeps* while it trades: nothing is ever taken from it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{MessageId, NodeId, Priority, Timestamp, hash};

/// The levels of demand: a stock in advance, and then each priority.
pub const LEVELS: usize = 1 + Priority::ALL.len();
/// What a node wants counts for this long. One that waits asks more often.
const WISH: Duration = Duration::from_secs(2);
/// Where there are too few permits for each node to have one, a node keeps its turn for this long.
const TURN: Duration = Duration::from_secs(1);
/// Spent tokens are kept in about so many runs.
const RUNS: u32 = 64;
/// A ledger that nobody has written for this long has no holder left, since holders trade every minute.
const ABANDONED: Duration = Duration::from_secs(3600);

/// What a limit allows. It is a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    /// So many steps in any such period.
    pub rate: Option<(u32, Duration)>,
    pub concurrency: Option<u32>,
}

impl Terms {
    pub const LONGEST_PERIOD: Duration = Duration::from_secs(366 * 86_400);

    pub fn is_closed(self) -> bool {
        self.concurrency == Some(0) || self.rate.is_some_and(|(steps, _)| steps == 0)
    }

    pub fn period(self) -> Duration {
        self.rate.map_or(Duration::ZERO, |(_, period)| period)
    }

    pub fn mistake(self) -> Option<&'static str> {
        let usable = Duration::from_millis(1)..=Self::LONGEST_PERIOD;
        self.rate
            .filter(|(_, period)| !usable.contains(period))
            .map(|_| "its period must be from 1 ms to a year")
    }
}

impl fmt::Display for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rate = self.rate.map(|(steps, period)| format!("{steps} in {period:?}"));
        let parts = Vec::from_iter(rate.into_iter().chain(self.concurrency.map(|n| format!("{n} at once"))));
        f.write_str(&if parts.is_empty() { "no bound".into() } else { parts.join(", ") })
    }
}

/// A limit, or one value of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GateId(pub MessageId);

impl GateId {
    pub fn whole(limit: &str) -> Self {
        Self(MessageId::derive(&["limit", limit]))
    }

    pub fn of_value(limit: &str, tenant: Option<&str>, value: &str) -> Self {
        Self(MessageId::derive(&["limit", limit, tenant.unwrap_or(""), value]))
    }
}

/// What a message that was put off waits for. It is a stored format, and a collision only wakes a message early.
///
/// A limit's lines are positive: 23 bits for the limit, 37 for the value, and 3 for the priority, the highest first.
/// A group's are negative: those of members in the lower half, and those of seals in the upper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line(pub i64);

impl Line {
    const OF_A_LIMIT: i64 = (1 << 40) - 1;
    const OF_SEALS: i64 = 1 << 62;

    /// The first and the last line of a limit.
    pub fn of_limit(limit: &str) -> (Self, Self) {
        Self(hash(&[limit]) & i64::MAX).family()
    }

    /// The first line of a gate, given that of its limit.
    pub fn of_gate(self, gate: GateId) -> Self {
        Self(self.0 | gate.0.uuid().as_u128() as i64 & Self::OF_A_LIMIT & !7)
    }

    pub fn at(self, priority: Priority) -> Self {
        Self(self.0 | (Priority::Highest as i64 - priority as i64))
    }

    /// The last line of this one's gate.
    pub fn last(self) -> Self {
        Self(self.0 | 7)
    }

    /// The first and the last line of this one's limit or group.
    pub fn family(self) -> (Self, Self) {
        let rest = if self.0 < 0 { 0 } else { Self::OF_A_LIMIT };
        (Self(self.0 & !rest), Self(self.0 | rest))
    }

    /// That of a paused group's members.
    pub fn of_members(group: &str) -> Self {
        Self(hash(&["members", group]) & !7 & !Self::OF_SEALS | i64::MIN)
    }

    /// The first and the last of each range of lines that has the members of any group but these.
    pub fn of_members_except<'a>(groups: impl Iterator<Item = &'a str>) -> Vec<(Self, Self)> {
        let skipped = BTreeSet::from_iter(groups.map(Self::of_members));
        let firsts = [i64::MIN].into_iter().chain(skipped.iter().map(|line| line.0 + 1));
        let ends = skipped.iter().map(|line| line.0).chain([i64::MIN | Self::OF_SEALS]);
        firsts
            .zip(ends)
            .filter(|(first, end)| first < end)
            .map(|(first, end)| (Self(first), Self(end - 1)))
            .collect()
    }

    /// That of the messages that have sealed a group.
    pub fn of_seals(group: &str) -> Self {
        Self(hash(&["seals", group]) & !7 | Self::OF_SEALS | i64::MIN)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stock {
    pub slots: u32,
    pub tokens: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bid {
    pub gate: GateId,
    /// The place of its limit in the trade.
    pub limit: usize,
    /// What the node may go on using, whatever the answer.
    pub keeps: Stock,
    /// The tokens that it has spent and not told of, and how long before the call it spent the last.
    pub spent: (u32, Duration),
    /// What it has a use for at each level, with what is in use.
    pub wants: [Stock; LEVELS],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Never less than was kept.
    pub holds: Stock,
    /// It is to begin no step that takes it past this, and to give the rest back.
    pub share: Stock,
    /// If no token is left for it: how long until one comes back.
    pub next_token: Option<Duration>,
    /// Another node's turn is about to end.
    pub changing_hands: bool,
    pub terms: Terms,
}

/// It is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    holders: BTreeMap<i64, Holder>,
    /// Runs of tokens, oldest first, each with when its last was spent.
    spent: Vec<(Timestamp, u32)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct Holder {
    /// That of its last trade.
    serial: u64,
    holds: Stock,
    /// The levels at which it wants anything, each with its slots and tokens.
    wants: Vec<(usize, u32, u32)>,
    asked: Timestamp,
    /// When its last turn began.
    served: Timestamp,
}

/// One node's trade, as a store sees it.
#[derive(Clone, Copy, Debug)]
pub struct Market<'a> {
    pub node: NodeId,
    pub serial: u64,
    pub members: &'a [NodeId],
    pub now: Timestamp,
}

impl Ledger {
    pub fn decode(stored: &str) -> Self {
        serde_json::from_str(stored).unwrap_or_default()
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Until when it must be kept, if at all.
    pub fn needed_until(&self, terms: Terms, now: Timestamp) -> Option<Timestamp> {
        let last = if self.holders.is_empty() { self.spent.last()?.0 } else { now.plus(ABANDONED) };
        Some(last.plus(terms.period()))
    }

    /// The slots that members hold, if they are bounded, and the tokens that were spent in the last period.
    pub fn in_use(&self, terms: Terms, members: &[NodeId], now: Timestamp) -> Stock {
        let holders = self.holders.iter().filter(|(node, _)| members.contains(&NodeId(**node)));
        let spent = self.spent.iter().filter(|(at, _)| at.plus(terms.period()) > now);
        Stock {
            slots: terms.concurrency.map_or(0, |_| sum(holders.map(|(_, holder)| holder.holds.slots))),
            tokens: sum(spent.map(|(_, n)| *n)),
        }
    }

    pub fn trade(&mut self, market: Market<'_>, terms: Terms, bid: &Bid) -> Grant {
        let Market { node, serial, members, now } = market;
        // A node that is gone may have spent all that it had.
        let gone = self.holders.extract_if(.., |other, _| !members.contains(&NodeId(*other)));
        let lost = sum(gone.map(|(_, holder)| holder.holds.tokens));
        self.spend(bid.spent.0, now.minus(bid.spent.1), terms);
        self.spend(lost, now, terms);
        self.spent.retain(|(at, _)| at.plus(terms.period()) > now);

        let me = self.holders.entry(node.0).or_default();
        // A trade that was given up may still arrive, after a later one.
        if serial < me.serial {
            return Grant::default();
        }
        let wants = bid.wants.iter().enumerate().filter(|(_, want)| **want != Stock::default());
        me.wants = wants.map(|(level, want)| (level, want.slots, want.tokens)).collect();
        (me.serial, me.holds, me.asked) = (serial, bid.keeps, now);

        let slots = terms.concurrency.unwrap_or(u32::MAX);
        let spent = sum(self.spent.iter().map(|(_, count)| *count));
        let tokens = terms.rate.map_or(u32::MAX, |(steps, _)| steps.saturating_sub(spent));
        let share = Stock {
            slots: self.share(node, slots, now, |(_, slots, _)| *slots),
            tokens: self.share(node, tokens, now, |(.., tokens)| *tokens),
        };
        let others =
            || self.holders.iter().filter(|(other, _)| **other != node.0).map(|(_, other)| other.holds);
        let free_tokens = tokens.saturating_sub(sum(others().map(|held| held.tokens)));
        let holds = Stock {
            slots: share
                .slots
                .min(slots.saturating_sub(sum(others().map(|held| held.slots))))
                .max(bid.keeps.slots),
            tokens: share.tokens.min(free_tokens).max(bid.keeps.tokens),
        };
        let me = self.holders.entry(node.0).or_default();
        me.holds = holds;
        let may_begin = holds.slots.min(share.slots).min(holds.tokens).min(share.tokens) > 0;
        let gains = holds.slots > bid.keeps.slots || terms.rate.is_some() && holds.tokens > bid.keeps.tokens;
        if may_begin && gains && !me.is_in_turn(now) {
            me.served = now;
        }
        self.holders
            .retain(|_, holder| holder.holds != Stock::default() || holder.wishes(now).next().is_some());
        // What others hold may come free at any time, so then a long wait is not certain.
        let next_token = self.spent.first().map(|(at, _)| at.plus(terms.period()).since(now));
        let next_token = next_token.filter(|wait| tokens == 0 || free_tokens == 0 && *wait <= TURN);
        let changing_hands = tokens > 0
            && self.holders.iter().any(|(other, holder)| *other != node.0 && holder.is_in_turn(now));
        Grant { holds, share, next_token, changing_hands, terms }
    }

    fn spend(&mut self, count: u32, at: Timestamp, terms: Terms) {
        if count == 0 || terms.rate.is_none() {
            return;
        }
        let run = |at: Timestamp| at.micros() as u128 / (terms.period() / RUNS).as_micros().max(1);
        let place = self.spent.partition_point(|(earlier, _)| run(*earlier) < run(at));
        match self.spent.get_mut(place).filter(|(last, _)| run(*last) == run(at)) {
            Some((last, before)) => (*last, *before) = (at.max(*last), before.saturating_add(count)),
            None => self.spent.insert(place, (at, count)),
        }
    }

    /// A node's part of `left`: the higher levels first, and within one, as evenly as the wants allow.
    fn share(
        &self,
        node: NodeId,
        mut left: u32,
        now: Timestamp,
        part: impl Fn(&(usize, u32, u32)) -> u32,
    ) -> u32 {
        let mut turns = Vec::from_iter(&self.holders);
        turns.sort_by_key(|(_, holder)| (!holder.is_in_turn(now), holder.served));
        let mut mine = 0;
        for level in (0..LEVELS).rev() {
            let want = |holder: &Holder| holder.wishes(now).find(|wish| wish.0 == level).map_or(0, &part);
            let mut wants = Vec::from_iter(turns.iter().map(|(node, holder)| (**node, want(holder))));
            wants.retain(|(_, want)| *want > 0);
            while !wants.is_empty() && left > 0 {
                let each = (left / wants.len() as u32).max(1);
                wants.retain_mut(|(other, want)| {
                    let given = each.min(*want).min(left);
                    (*want, left) = (*want - given, left - given);
                    mine += if *other == node.0 { given } else { 0 };
                    *want > 0
                });
            }
        }
        mine
    }
}

impl Holder {
    fn is_in_turn(&self, now: Timestamp) -> bool {
        now < self.served.plus(TURN)
    }

    fn wishes(&self, now: Timestamp) -> impl Iterator<Item = &(usize, u32, u32)> {
        self.wants.iter().filter(move |_| self.asked.plus(WISH) > now)
    }
}

fn sum(counts: impl Iterator<Item = u32>) -> u32 {
    counts.fold(0, u32::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];
    const NORMAL: usize = 1 + Priority::Normal as usize;

    fn both(count: u32) -> Stock {
        Stock { slots: count, tokens: count }
    }

    fn bid(keeps: Stock, spent: u32, level: usize, want: u32) -> Bid {
        let mut wants = [Stock::default(); LEVELS];
        wants[level] = both(want);
        Bid { gate: GateId::whole("l"), limit: 0, keeps, spent: (spent, Duration::ZERO), wants }
    }

    fn at(node: usize, millis: i64) -> Market<'static> {
        let now = Timestamp::from(1_000_000_000 + millis * 1000);
        Market { node: NODES[node], serial: millis as u64, members: &NODES, now }
    }

    #[test]
    fn a_higher_priority_is_served_first_and_equals_share_evenly() {
        let (mut ledger, terms) = (Ledger::default(), Terms { concurrency: Some(10), rate: None });
        assert_eq!(ledger.trade(at(0, 0), terms, &bid(both(0), 0, NORMAL, 100)).holds.slots, 10);
        assert_eq!(ledger.trade(at(1, 1), terms, &bid(both(0), 0, NORMAL, 100)).holds.slots, 0);
        assert_eq!(ledger.trade(at(2, 2), terms, &bid(both(0), 0, NORMAL + 1, 4)).share.slots, 4);
        let busy = ledger.trade(at(0, 3), terms, &bid(both(10), 0, NORMAL, 100));
        assert_eq!((busy.holds.slots, busy.share.slots), (10, 3));
        ledger.trade(at(0, 4), terms, &bid(both(3), 0, NORMAL, 100));
        assert_eq!(ledger.trade(at(1, 5), terms, &bid(both(0), 0, NORMAL, 100)).holds.slots, 3);
        assert_eq!(ledger.trade(at(2, 6), terms, &bid(both(0), 0, NORMAL + 1, 4)).holds.slots, 4);
    }

    #[test]
    fn nodes_take_turns_at_a_single_slot() {
        let (mut ledger, terms) = (Ledger::default(), Terms { concurrency: Some(1), rate: None });
        let (mut keeps, mut turns) = ([0; 3], [0; 3]);
        for tick in 0..300 {
            let node = tick % 3;
            let grant =
                ledger.trade(at(node, tick as i64 * 30), terms, &bid(both(keeps[node]), 0, NORMAL, 9));
            keeps[node] = grant.holds.slots.min(grant.share.slots);
            turns[node] += keeps[node];
        }
        assert!(turns.iter().all(|turns| *turns >= 20), "{turns:?}");
    }

    #[test]
    fn nodes_take_turns_at_a_single_token() {
        let terms = Terms { concurrency: None, rate: Some((1, Duration::from_secs(1))) };
        let (mut ledger, mut held, mut steps) = (Ledger::default(), [Stock::default(); 3], [0; 3]);
        for tick in 0..1_000 {
            let (node, Stock { slots, tokens }) = (tick % 3, held[tick % 3]);
            steps[node] += tokens;
            let bid = bid(Stock { slots, tokens: 0 }, tokens, NORMAL, 9);
            held[node] = ledger.trade(at(node, tick as i64 * 30), terms, &bid).holds;
        }
        assert!(steps.iter().all(|steps| *steps >= 8), "{steps:?}");
    }

    #[test]
    fn a_dead_nodes_slots_come_back_at_once_and_its_tokens_after_a_period() {
        let terms = Terms { concurrency: Some(5), rate: Some((8, Duration::from_secs(1))) };
        let mut ledger = Ledger::default();
        ledger.trade(at(0, 0), terms, &bid(both(0), 0, NORMAL, 100));
        let mut without = |millis| {
            ledger.trade(
                Market { members: &NODES[1..], ..at(1, millis) },
                terms,
                &bid(both(0), 0, NORMAL, 100),
            )
        };
        let first = without(5_000);
        assert_eq!(
            (first.holds, first.next_token),
            (Stock { slots: 5, tokens: 0 }, Some(Duration::from_secs(1)))
        );
        assert_eq!([without(5_999).holds.tokens, without(6_000).holds.tokens], [0, 8]);
    }

    #[test]
    fn a_trade_that_arrives_late_takes_nothing_away() {
        let (mut ledger, terms) = (Ledger::default(), Terms { concurrency: Some(2), rate: None });
        ledger.trade(at(0, 10), terms, &bid(both(0), 0, NORMAL, 2));
        ledger.trade(Market { serial: 9, ..at(0, 11) }, terms, &bid(both(0), 0, NORMAL, 0));
        assert_eq!(ledger.trade(at(1, 12), terms, &bid(both(0), 0, NORMAL, 2)).holds.slots, 0);
    }

    #[test]
    fn no_window_has_more_steps_than_the_rate_and_the_ledger_stays_small() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let most = rng.u32(1..300);
            let terms = Terms { concurrency: None, rate: Some((most, Duration::from_secs(1))) };
            let (mut ledger, mut held, mut steps) = (Ledger::default(), [0; 3], Vec::new());
            for millis in (0..10_000).step_by(5) {
                let node = rng.usize(..3);
                let spent = rng.u32(0..=held[node]);
                steps.extend((0..spent).map(|_| millis));
                let bid = bid(both(held[node] - spent), spent, rng.usize(1..LEVELS), rng.u32(0..200));
                held[node] = ledger.trade(at(node, millis), terms, &bid).holds.tokens;
                ledger = Ledger::decode(&ledger.encode());
                assert!(ledger.spent.len() <= RUNS as usize + 2);
            }
            assert!(
                steps.windows(most as usize + 1).all(|run| run[most as usize] - run[0] >= 1000),
                "seed {seed}"
            );
            assert!(steps.len() as u32 >= most * 8, "seed {seed}");
        }
    }
}
