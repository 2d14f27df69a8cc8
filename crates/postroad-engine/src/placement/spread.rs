//! Decides how many units of each kind every node runs, one unit at a time.
//!
//! Unevenness is the sum of the squares of each scheme's count on each node and, where that ties, of the nodes' totals.
//! Evening out makes only moves that lower it. So it ends, and its result leaves a second evaluation nothing to do.

use std::cmp::Reverse;

use super::plan::{Lines, Member};
use super::units::{Kind, Unit};

/// What a node's load allows, from the best place for an agent to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Room {
    Headroom,
    NoReading,
    /// Between the lines: it neither receives nor gives.
    Full,
    Overloaded,
}

pub(super) struct Spread<'a> {
    pub kinds: &'a [(Kind, Vec<Unit>)],
    pub room: Vec<Room>,
    /// Units by kind and node, before the plan.
    pub had: Vec<Vec<i64>>,
    /// Units by kind and node, as planned so far.
    pub has: Vec<Vec<i64>>,
    /// Agents by scheme and node.
    pub counts: Vec<Vec<i64>>,
    /// Agents by node.
    pub totals: Vec<i64>,
    /// Each node's reading, where it counts.
    loads: Vec<Option<u8>>,
    /// The load that each node can gain and still receive, less what is on its way there.
    spare: Vec<f64>,
    /// The load that an agent is reckoned to bring from each node: an equal part of all that the node has.
    share: Vec<f64>,
}

impl<'a> Spread<'a> {
    pub fn new(members: &[&Member], kinds: &'a [(Kind, Vec<Unit>)], lines: Option<Lines>) -> Self {
        let nodes = members.len();
        let schemes = kinds.iter().flat_map(|(kind, _)| &kind.schemes).map(|(scheme, _)| scheme + 1).max();
        let mut spread = Self {
            kinds,
            room: vec![Room::Headroom; nodes],
            had: Vec::new(),
            has: vec![vec![0; nodes]; kinds.len()],
            counts: vec![vec![0; nodes]; schemes.unwrap_or(0)],
            totals: vec![0; nodes],
            loads: members.iter().map(|member| lines.and(member.load)).collect(),
            spare: vec![f64::INFINITY; nodes],
            share: vec![0.0; nodes],
        };
        for (kind, (_, units)) in kinds.iter().enumerate() {
            for home in units.iter().filter_map(|unit| unit.home) {
                spread.add(kind, home, 1);
            }
        }
        spread.had = spread.has.clone();
        let Some(lines) = lines else { return spread };
        for (node, &Member { load, .. }) in members.iter().copied().enumerate() {
            spread.room[node] = match load {
                None => Room::NoReading,
                Some(load) if load >= lines.overload => Room::Overloaded,
                Some(load) if load > lines.receive() => Room::Full,
                Some(_) => Room::Headroom,
            };
            spread.spare[node] =
                load.map_or(f64::INFINITY, |load| f64::from(lines.receive()) - f64::from(load));
            spread.share[node] =
                f64::from(load.unwrap_or(lines.overload)) / spread.totals[node].max(1) as f64;
        }
        spread
    }

    /// Finds a node for every unit that has none and may have one.
    pub fn place(&mut self) {
        for (index, (kind, units)) in self.kinds.iter().enumerate() {
            let targets = self.targets(index, if kind.insists { Room::Overloaded } else { Room::NoReading });
            for _ in units.iter().filter(|unit| unit.home.is_none()) {
                let Some(to) = self.emptiest(index, targets.iter().copied()) else { break };
                self.add(index, to, 1);
            }
        }
    }

    /// Moves up to `batch` units of each scheme off every overloaded node, to nodes that receive.
    pub fn shed(&mut self, batch: usize) {
        let mut shed = vec![vec![0; self.totals.len()]; self.counts.len()];
        // Backwards, so that a lone agent goes before a whole affinity.
        for (index, (kind, _)) in self.kinds.iter().enumerate().rev() {
            let targets = self.targets(index, Room::NoReading);
            for &from in &kind.nodes {
                while self.room[from] == Room::Overloaded
                    && self.has[index][from] > 0
                    && kind.schemes.iter().all(|&(scheme, _)| shed[scheme][from] < batch)
                    && let Some(to) = self.emptiest(index, targets.iter().copied())
                {
                    self.shift(index, from, to);
                    kind.schemes.iter().for_each(|&(scheme, _)| shed[scheme][from] += 1);
                }
            }
        }
    }

    /// Moves units until no single move makes the spread more even.
    pub fn even_out(&mut self) {
        // The plainly needed moves come first, as they make many of the others needless.
        for plain_only in [true, false] {
            let mut moved = true;
            while std::mem::take(&mut moved) {
                // Backwards, since lone agents fill a gap exactly, where an affinity overshoots in some scheme.
                for kind in (0..self.kinds.len()).rev() {
                    let targets = self.targets(kind, Room::NoReading);
                    while let Some((from, to)) = self.evening_move(kind, &targets, plain_only) {
                        self.shift(kind, from, to);
                        moved = true;
                    }
                }
            }
        }
    }

    /// The move of a unit that evens out most. A plain one evens out its schemes, from a node that has most of them.
    fn evening_move(&self, index: usize, targets: &[usize], plain_only: bool) -> Option<(usize, usize)> {
        let kind = &self.kinds[index].0;
        let (squares, size) = (kind.schemes.iter().map(|(_, count)| count * count).sum::<i64>(), kind.size());
        let evens = |from, to| {
            let (from, to) = (self.crowding(index, from), self.crowding(index, to));
            if plain_only { to.0 + squares < from.0 } else { (to.0 + squares, to.1 + size) < from }
        };
        let mut givers = kind.nodes.iter().copied().filter(|&node| self.room[node] <= Room::NoReading);
        let mut sources: Vec<usize> = givers.clone().filter(|&from| self.has[index][from] > 0).collect();
        if plain_only {
            let most = sources.iter().map(|&from| self.crowding(index, from).0).max()?;
            if givers.any(|node| self.crowding(index, node).0 > most) {
                return None;
            }
        }
        let emptiest = self.emptiest(index, targets.iter().copied())?;
        sources.retain(|&from| evens(from, emptiest));
        sources.sort_by_cached_key(|&from| Reverse(self.crowding(index, from)));
        sources.into_iter().find_map(|from| {
            // Otherwise a node that has shed its way down to the receiving line is sent straight back over the other.
            let fits = targets.iter().copied().filter(|&to| self.share[from] * size as f64 <= self.spare[to]);
            self.emptiest(index, fits).filter(|&to| evens(from, to)).map(|to| (from, to))
        })
    }

    /// The nodes of a kind that have the best room among them, unless that is worse than `worst`.
    fn targets(&self, kind: usize, worst: Room) -> Vec<usize> {
        let nodes = self.kinds[kind].0.nodes.iter().copied();
        let best = nodes.clone().map(|node| self.room[node]).fold(worst, Room::min);
        nodes.filter(|&node| self.room[node] == best).collect()
    }

    fn emptiest(&self, kind: usize, nodes: impl Iterator<Item = usize>) -> Option<usize> {
        nodes.min_by_key(|&node| (self.crowding(kind, node), self.loads[node]))
    }

    /// How much a node runs of a kind's schemes, and in all.
    fn crowding(&self, kind: usize, node: usize) -> (i64, i64) {
        let schemes = self.kinds[kind].0.schemes.iter();
        (schemes.map(|&(scheme, count)| count * self.counts[scheme][node]).sum(), self.totals[node])
    }

    fn shift(&mut self, kind: usize, from: usize, to: usize) {
        self.add(kind, from, -1);
        self.add(kind, to, 1);
        self.spare[to] -= self.share[from] * self.kinds[kind].0.size() as f64;
    }

    pub fn add(&mut self, kind: usize, node: usize, units: i64) {
        self.has[kind][node] += units;
        for &(scheme, count) in &self.kinds[kind].0.schemes {
            self.counts[scheme][node] += units * count;
            self.totals[node] += units * count;
        }
    }
}
