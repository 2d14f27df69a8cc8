//! Applies pauses, capabilities, affinities and pins, which leaves units that each have a choice of nodes.
//!
//! Nodes, agents and schemes are known by their index from here on.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use postroad_core::NodeId;

use super::plan::{Member, Wanted, Why};

/// The agents of one affinity, or one agent with none.
pub(super) struct Unit {
    pub agents: Vec<usize>,
    /// Of the nodes that it may run on, the one that runs most of it now.
    pub home: Option<usize>,
    pub pinned: bool,
    /// Those of its agents whose pins cannot be followed.
    pub pin_unmet: Vec<usize>,
    rank: u64,
}

/// What interchangeable units have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Kind {
    /// How many agents of each scheme a unit has.
    pub schemes: Vec<(usize, i64)>,
    /// Where a unit may run, in ascending order. Never empty.
    pub nodes: Vec<usize>,
    /// Whether a node without headroom beats none.
    pub insists: bool,
}

impl Kind {
    /// How many agents a unit has.
    pub fn size(&self) -> i64 {
        self.schemes.iter().map(|(_, count)| count).sum()
    }
}

/// The units of each kind, with the kinds that are hardest to fit first. Agents that cannot run go to `leave_out`.
pub(super) fn gather(
    members: &[&Member],
    agents: &[Wanted<'_>],
    mut leave_out: impl FnMut(usize, Why),
) -> Vec<(Kind, Vec<Unit>)> {
    let index_of = |id: NodeId| members.binary_search_by_key(&id, |member| member.id).ok();
    let ids: Vec<String> = members.iter().map(|member| member.id.to_string()).collect();
    // With one order for all time, the same few agents would move at every step of a rolling deploy.
    let salt = ids.iter().fold(0, |salt, id| hash(salt, id));

    // Going by URI keeps the order in which agents are listed from deciding anything.
    let mut order: Vec<usize> = (0..agents.len()).collect();
    order.sort_by_key(|&agent| agents[agent].uri);
    let (mut groups, mut affinities) = (Vec::new(), BTreeMap::<&str, Vec<usize>>::new());
    for agent in order {
        match agents[agent].affinity {
            _ if agents[agent].paused => leave_out(agent, Why::Paused),
            Some(affinity) => affinities.entry(affinity).or_default().push(agent),
            None => groups.push(vec![agent]),
        }
    }
    groups.extend(affinities.into_values());

    let mut capabilities = BTreeMap::<&[NodeId], Vec<usize>>::new();
    let mut scheme_indexes = BTreeMap::new();
    let mut kinds = BTreeMap::<Kind, Vec<Unit>>::new();
    for mut group in groups {
        // Running agents narrow the choice first, so that a newcomer that shares no node with them cannot stop them.
        group.sort_by_key(|&agent| agents[agent].node.and_then(index_of).is_none());
        let mut nodes = Vec::new();
        group.retain(|&agent| {
            let capable = agents[agent].capable;
            let own = capabilities.entry(capable).or_insert_with(|| {
                (0..members.len()).filter(|&n| capable.contains(&members[n].id)).collect()
            });
            if own.is_empty() {
                leave_out(agent, Why::NoCode);
                return false;
            }
            if nodes.is_empty() {
                nodes.clone_from(own);
            } else if nodes != *own && !narrow(&mut nodes, |node| own.binary_search(&node).is_ok()) {
                leave_out(agent, Why::NoCommonNode);
                return false;
            }
            true
        });
        group.sort_by_key(|&agent| agents[agent].uri);
        let Some(first) = group.first().map(|&agent| &agents[agent]) else { continue };

        let (mut pinned, mut pin_unmet) = (false, Vec::new());
        let (mut schemes, mut homes) = (BTreeMap::new(), BTreeMap::<usize, usize>::new());
        for &agent in &group {
            let Wanted { uri, node, pin, .. } = agents[agent];
            match pin {
                Some(pin) if narrow(&mut nodes, |n| ids[n] == pin || members[n].name == pin) => pinned = true,
                Some(_) => pin_unmet.push(agent),
                None => {}
            }
            let next = scheme_indexes.len();
            let scheme = uri.split_once(':').map_or(uri, |(scheme, _)| scheme);
            *schemes.entry(*scheme_indexes.entry(scheme).or_insert(next)).or_default() += 1;
            if let Some(node) = node.and_then(index_of) {
                *homes.entry(node).or_default() += 1;
            }
        }
        let homes = homes.into_iter().filter(|(node, _)| nodes.binary_search(node).is_ok());
        let home = homes.max_by_key(|&(_, count)| count).map(|(node, _)| node);
        let insists = pinned || first.essential || first.affinity.is_some() || nodes.len() < members.len();
        let unit = Unit { agents: group, home, pinned, pin_unmet, rank: hash(salt, first.uri) };
        kinds.entry(Kind { schemes: schemes.into_iter().collect(), nodes, insists }).or_default().push(unit);
    }

    let mut kinds: Vec<_> = kinds.into_iter().collect();
    kinds.sort_by_key(|(kind, _)| (kind.nodes.len(), Reverse(kind.size())));
    for (_, units) in &mut kinds {
        units.sort_by_key(|unit| unit.rank);
    }
    kinds
}

/// Keeps the nodes that pass, unless none does.
fn narrow(nodes: &mut Vec<usize>, passes: impl Fn(usize) -> bool) -> bool {
    let any = nodes.iter().any(|&node| passes(node));
    if any {
        nodes.retain(|&node| passes(node));
    }
    any
}

/// The standard library's hash may differ between builds, and a seed has to replay on all of them.
fn hash(salt: u64, text: &str) -> u64 {
    text.bytes().fold(salt, |hash, byte| {
        let mixed = (hash ^ u64::from(byte)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed ^ (mixed >> 32)
    })
}
