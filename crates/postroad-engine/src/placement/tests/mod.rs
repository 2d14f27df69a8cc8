//! Properties of placement, each over many seeded clusters. A failure prints its seed.

mod advice;
mod capacity;
mod meter;
mod rules;
mod spread;

use std::collections::BTreeMap;

use postroad_core::{Entropy, NodeId};

use super::{Decision, Lines, Member, Wanted, plan};

struct Dice(Entropy);

impl Dice {
    fn below(&self, bound: usize) -> usize {
        self.0.below(bound as u64) as usize
    }

    fn one_in(&self, odds: usize) -> bool {
        self.below(odds) == 0
    }
}

fn for_seeds(seeds: u64, property: impl Fn(&Dice)) {
    for seed in 0..seeds {
        let run = std::panic::AssertUnwindSafe(|| property(&Dice(Entropy::seeded(seed))));
        assert!(std::panic::catch_unwind(run).is_ok(), "failed with seed {seed}");
    }
}

#[derive(Clone, Debug, Default)]
struct Agent {
    uri: String,
    affinity: Option<String>,
    /// `None` for every member.
    capable: Option<Vec<NodeId>>,
    essential: bool,
    node: Option<NodeId>,
    pin: Option<String>,
    paused: bool,
}

impl Agent {
    fn scheme(&self) -> &str {
        self.uri.split(':').next().unwrap()
    }

    fn can_run_on(&self, node: NodeId) -> bool {
        self.capable.as_ref().is_none_or(|capable| capable.contains(&node))
    }
}

#[derive(Clone, Debug, Default)]
struct Cluster {
    members: Vec<Member>,
    agents: Vec<Agent>,
    lines: Option<Lines>,
}

impl Cluster {
    /// Nodes numbered from 0, and unplaced agents that can run anywhere.
    fn plain(nodes: usize, agents: usize, scheme: impl Fn(usize) -> usize) -> Self {
        let agents = (0..agents).map(|n| Agent { uri: format!("s{}://{n}", scheme(n)), ..Agent::default() });
        let mut cluster = Self { agents: agents.collect(), ..Self::default() };
        (0..nodes).for_each(|id| cluster.join(id as i64));
        cluster
    }

    /// Agents of one scheme, placed by capacity on nodes with these loads.
    fn loaded(loads: &[Option<u8>], agents: usize) -> Self {
        let mut cluster = Self { lines: Some(Lines::default()), ..Self::plain(loads.len(), agents, |_| 0) };
        cluster.members.iter_mut().zip(loads).for_each(|(member, &load)| member.load = load);
        cluster
    }

    /// Plain agents, each on some member, on a node that has left, or nowhere.
    fn scattered(dice: &Dice, nodes: usize, agents: usize) -> Self {
        let (nodes, schemes) = (1 + dice.below(nodes), 1 + dice.below(4));
        let mut cluster = Self::plain(nodes, dice.below(agents + 1), |_| dice.below(schemes));
        let used = 1 + dice.below(nodes + 1);
        for agent in &mut cluster.agents {
            agent.node = (!dice.one_in(5)).then(|| NodeId(dice.below(used) as i64));
        }
        cluster
    }

    fn with_builds(mut self, dice: &Dice) -> Self {
        let build = |_| self.ids().into_iter().filter(|_| !dice.one_in(3)).collect();
        let builds: Vec<Vec<NodeId>> = (0..3).map(build).collect();
        self.agents.iter_mut().for_each(|agent| agent.capable = builds.get(dice.below(6)).cloned());
        self
    }

    /// Every rule at once.
    fn tangled(dice: &Dice) -> Self {
        let mut cluster = Self::scattered(dice, 6, 40).with_builds(dice);
        for agent in &mut cluster.agents {
            agent.affinity = dice.one_in(3).then(|| dice.below(5).to_string());
            agent.pin = dice.one_in(10).then(|| format!("{}{}", ["", "node-"][dice.below(2)], dice.below(7)));
            (agent.essential, agent.paused) = (dice.one_in(10), dice.one_in(10));
        }
        cluster
    }

    fn with_loads(mut self, dice: &Dice) -> Self {
        self.lines = Some(Lines { batch: 1 + dice.below(3), ..Lines::default() });
        for member in &mut self.members {
            member.load = [0, 30, 80, 81, 89, 90, 100].get(dice.below(8)).copied();
        }
        self
    }

    fn join(&mut self, id: i64) {
        self.members.push(Member { id: NodeId(id), name: format!("node-{id}"), load: None });
    }

    fn ids(&self) -> Vec<NodeId> {
        self.members.iter().map(|member| member.id).collect()
    }

    fn member(&self, node: Option<NodeId>) -> Option<&Member> {
        self.members.iter().find(|member| Some(member.id) == node)
    }

    fn plan(&self, periodic: bool) -> Vec<Decision> {
        let all = self.ids();
        let wanted = self.agents.iter().map(|agent| Wanted {
            uri: &agent.uri,
            affinity: agent.affinity.as_deref(),
            capable: agent.capable.as_deref().unwrap_or(&all),
            essential: agent.essential,
            node: agent.node,
            pin: agent.pin.as_deref(),
            paused: agent.paused,
        });
        plan(&self.members, &wanted.collect::<Vec<_>>(), self.lines, periodic)
    }

    /// Carries out a plan, and returns the agents whose node changed.
    fn evaluate(&mut self, periodic: bool) -> Vec<usize> {
        let decisions = self.plan(periodic);
        let mut moves =
            |&n: &usize| std::mem::replace(&mut self.agents[n].node, decisions[n].node) != decisions[n].node;
        (0..decisions.len()).filter(&mut moves).collect()
    }

    fn totals(&self) -> Vec<usize> {
        self.ids()
            .into_iter()
            .map(|id| self.agents.iter().filter(|agent| agent.node == Some(id)).count())
            .collect()
    }

    fn by_scheme(&self) -> BTreeMap<&str, Vec<usize>> {
        let mut counts = BTreeMap::new();
        for agent in &self.agents {
            let row = counts.entry(agent.scheme()).or_insert_with(|| vec![0; self.members.len()]);
            if let Some(node) = self.members.iter().position(|member| Some(member.id) == agent.node) {
                row[node] += 1;
            }
        }
        counts
    }

    fn assert_even(&self) {
        for row in self.by_scheme().into_values().chain([self.totals()]) {
            assert!(row.iter().max().unwrap() - row.iter().min().unwrap() <= 1, "uneven: {row:?}");
        }
    }
}
