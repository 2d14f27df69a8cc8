//! Assigns agents to nodes.
//!
//! Agents that move as one form a unit, and units that are interchangeable form a kind (`units`). The plan settles how
//! many of each kind every node runs (`spread`, `trades`), and only then which. So no agent moves twice in one plan, and
//! none leaves a node to make room for its like.

use std::fmt;

use postroad_core::NodeId;

use super::spread::{Room, Spread};
use super::trades::trade;
use super::units::{Kind, Unit, gather};

/// A node that may run agents now.
#[derive(Clone, Debug)]
pub struct Member {
    pub id: NodeId,
    pub name: String,
    pub load: Option<u8>,
}

/// An agent that should run.
#[derive(Clone, Copy, Debug)]
pub struct Wanted<'a> {
    /// `scheme://name`.
    pub uri: &'a str,
    pub affinity: Option<&'a str>,
    /// The members that have its code.
    pub capable: &'a [NodeId],
    /// Store upkeep, for which an overloaded node beats none.
    pub essential: bool,
    /// Where it is now, which need not be a member.
    pub node: Option<NodeId>,
    /// A node's id as displayed, or its name.
    pub pin: Option<&'a str>,
    pub paused: bool,
}

/// The loads at which a node sheds and receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lines {
    /// A node sheds at this load and above.
    pub overload: u8,
    /// A node receives when it is at least this far below `overload`.
    pub margin: u8,
    /// The most that a node sheds of one scheme in one evaluation. An affinity counts as one.
    pub batch: usize,
}

impl Default for Lines {
    fn default() -> Self {
        Self { overload: 90, margin: 10, batch: 1 }
    }
}

impl Lines {
    /// The highest load at which a node receives.
    pub(super) fn receive(self) -> u8 {
        self.overload.saturating_sub(self.margin.max(1))
    }
}

/// Where one agent should run, if anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision {
    pub node: Option<NodeId>,
    pub why: Why,
}

/// The reason for a [`Decision`]. It displays as a clause for an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Why {
    Stays,
    Unplaced,
    NodeGone,
    CodeGone,
    Pinned,
    Affinity,
    Shed,
    Evened,
    /// It has a node, whether it moves or not, but not the one that it is pinned to.
    PinUnmet,
    Paused,
    NoCode,
    NoCommonNode,
    NoHeadroom,
}

impl Why {
    /// Whether the agent has no node for want of headroom.
    pub fn waits(self) -> bool {
        self == Self::NoHeadroom
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stays => "nothing calls for a move",
            Self::Unplaced => "it had no node",
            Self::NodeGone => "its node left or stopped taking agents",
            Self::CodeGone => "its node no longer has its code",
            Self::Pinned => "an operator pinned it, or an agent of its affinity, there",
            Self::Affinity => "it goes with the agents of its affinity",
            Self::Shed => "its node was overloaded",
            Self::Evened => "the move evens out the spread",
            Self::PinUnmet => {
                "the node it is pinned to is absent, lacks its code, or would split its affinity"
            }
            Self::Paused => "an operator paused it",
            Self::NoCode => "no node that takes agents has its code",
            Self::NoCommonNode => "no node has the code of both it and the other agents of its affinity",
            Self::NoHeadroom => "no node has headroom",
        })
    }
}

/// One decision for each agent, in order.
///
/// `lines` is `None` when placing by capacity is off. When it is on, running agents are shed or evened out only if
/// `periodic`, so that evaluations between two load readings do not act on one reading twice.
pub fn plan(
    members: &[Member],
    agents: &[Wanted<'_>],
    lines: Option<Lines>,
    periodic: bool,
) -> Vec<Decision> {
    let mut members: Vec<&Member> = members.iter().collect();
    members.sort_by_key(|member| member.id);
    members.dedup_by_key(|member| member.id);

    let mut decisions = vec![Decision { node: None, why: Why::NoHeadroom }; agents.len()];
    let kinds = gather(&members, agents, |agent, why| decisions[agent].why = why);

    let mut spread = Spread::new(&members, &kinds, lines);
    spread.place();
    match lines {
        None => {
            spread.even_out();
            while trade(&mut spread) {
                spread.even_out();
            }
        }
        Some(lines) if periodic => {
            spread.shed(lines.batch);
            spread.even_out();
        }
        Some(_) => {}
    }

    for ((kind, units), counts) in kinds.iter().zip(&spread.has) {
        for (unit, node) in seat(kind, units, counts.clone(), &spread.room) {
            let id = members[node].id;
            for &index in &unit.agents {
                let agent = &agents[index];
                let why = match (agent.node, unit.home) {
                    _ if unit.pin_unmet.contains(&index) => Why::PinUnmet,
                    (Some(old), _) if old == id => Why::Stays,
                    _ if unit.pinned && unit.home.is_none() => Why::Pinned,
                    (_, Some(home)) if home == node => Why::Affinity,
                    (_, Some(home)) if spread.room[home] == Room::Overloaded => Why::Shed,
                    (_, Some(_)) => Why::Evened,
                    (None, _) => Why::Unplaced,
                    (Some(old), _) if members.binary_search_by_key(&old, |m| m.id).is_err() => Why::NodeGone,
                    (Some(old), _) if !agent.capable.contains(&old) => Why::CodeGone,
                    _ => Why::Affinity,
                };
                decisions[index] = Decision { node: Some(id), why };
            }
        }
    }
    decisions
}

/// Gives units the `seats` that each node has for their kind, leaving as many as possible where they are.
fn seat<'a>(kind: &Kind, units: &'a [Unit], mut seats: Vec<i64>, room: &[Room]) -> Vec<(&'a Unit, usize)> {
    // Shedding takes from one end of the order and evening out from the other, so that what a node gets back once it
    // has recovered is not what it shed.
    let sheds = |unit: &&Unit| unit.home.is_some_and(|home| room[home] == Room::Overloaded);
    let (mut seated, mut moving) = (Vec::new(), Vec::new());
    for unit in units.iter().filter(|unit| !sheds(unit)).chain(units.iter().rev().filter(sheds)) {
        match unit.home {
            Some(home) if seats[home] > 0 => {
                seats[home] -= 1;
                seated.push((unit, home));
            }
            _ => moving.push(unit),
        }
    }
    let free = kind.nodes.iter().flat_map(|&node| (0..seats[node]).map(move |_| node));
    seated.extend(moving.into_iter().zip(free));
    seated
}
