use std::collections::BTreeSet;

use super::super::Why;
use super::*;

/// Gives the property a cluster in which every agent is where the rules allow, and then new loads.
fn for_settled(property: impl Fn(&Cluster)) {
    for_seeds(1000, |dice| {
        let mut cluster = Cluster::tangled(dice);
        cluster.evaluate(true);
        cluster.join(50);
        property(&cluster.with_loads(dice));
    });
}

/// The agents that a periodic evaluation takes from one node to another.
fn moves(cluster: &Cluster) -> Vec<(&Agent, &Member, &Member)> {
    let all =
        cluster.agents.iter().zip(cluster.plan(true)).filter(|(agent, decision)| agent.node != decision.node);
    all.filter_map(|(agent, decision)| {
        Some((agent, cluster.member(agent.node)?, cluster.member(decision.node)?))
    })
    .collect()
}

fn pile_on_first(mut cluster: Cluster) -> Cluster {
    cluster.agents.iter_mut().for_each(|agent| agent.node = Some(NodeId(0)));
    cluster
}

#[test]
fn node_between_the_lines_neither_gives_nor_receives() {
    for_settled(|cluster| {
        for (_, from, to) in moves(cluster) {
            assert!(!matches!(from.load, Some(81..90)) && to.load <= Some(80), "{from:?} to {to:?}");
        }
    });
}

#[test]
fn overloaded_node_sheds_at_most_a_batch_of_each_scheme() {
    for_settled(|cluster| {
        let mut shed = BTreeMap::<_, BTreeSet<_>>::new();
        for (agent, from, _) in moves(cluster).into_iter().filter(|(_, from, _)| from.load >= Some(90)) {
            shed.entry((from.id, agent.scheme()))
                .or_default()
                .insert(agent.affinity.as_ref().unwrap_or(&agent.uri));
        }
        assert!(shed.values().all(|units| units.len() <= cluster.lines.unwrap().batch), "{shed:?}");
    });
}

#[test]
fn overloaded_node_sheds_a_whole_batch_if_and_only_if_another_can_take_it() {
    for_seeds(500, |dice| {
        let mut cluster = Cluster::scattered(dice, 5, 40);
        cluster.evaluate(true);
        let mut cluster = cluster.with_loads(dice);
        let before = cluster.clone();
        cluster.evaluate(true);
        let taker = cluster.members.iter().any(|member| member.load <= Some(80));
        let batch = if taker { cluster.lines.unwrap().batch } else { 0 };
        for (before, after) in before.by_scheme().values().zip(cluster.by_scheme().values()) {
            for node in (0..before.len()).filter(|&node| cluster.members[node].load >= Some(90)) {
                assert_eq!(after[node], before[node].saturating_sub(batch));
            }
        }
    });
}

#[test]
fn evaluation_between_readings_moves_nothing() {
    for_seeds(1000, |dice| {
        let mut cluster = Cluster::tangled(dice).with_loads(dice);
        cluster.evaluate(dice.one_in(2));
        assert_eq!(cluster.evaluate(false), [0; 0]);
    });
}

#[test]
fn node_with_no_reading_receives_only_if_none_has_known_headroom() {
    for_seeds(1000, |dice| {
        let cluster = Cluster::scattered(dice, 6, 40).with_builds(dice).with_loads(dice);
        for (agent, decision) in cluster.agents.iter().zip(cluster.plan(true)) {
            if decision.node != agent.node
                && cluster.member(decision.node).is_some_and(|to| to.load.is_none())
            {
                assert!(
                    !cluster.members.iter().any(|m| agent.can_run_on(m.id) && matches!(m.load, Some(..=80)))
                );
            }
        }
    });
    let mut cluster = Cluster::loaded(&[None, Some(85), None], 4);
    cluster.evaluate(true);
    assert_eq!(cluster.totals(), [2, 0, 2]);
}

#[test]
fn line_is_hard_for_plain_agents_and_a_preference_for_the_rest() {
    let mut cluster = Cluster::loaded(&[Some(95), Some(85), Some(99)], 5);
    cluster.agents[1].essential = true;
    cluster.agents[2].affinity = Some("a".into());
    cluster.agents[3].capable = Some(vec![NodeId(0)]);
    cluster.agents[4].pin = Some("2".into());
    let nodes =
        |cluster: &Cluster| cluster.plan(true).iter().map(|d| d.node.map(|id| id.0)).collect::<Vec<_>>();
    assert_eq!(nodes(&cluster), [None, Some(1), Some(1), Some(0), Some(2)]);
    assert!(cluster.plan(true)[0].why.waits());
    cluster.members[1].load = Some(80);
    assert_eq!(nodes(&cluster), [Some(1), Some(1), Some(1), Some(0), Some(2)]);
}

#[test]
fn only_plain_agents_wait_and_only_when_no_node_has_headroom() {
    for_seeds(1000, |dice| {
        let mut cluster = Cluster::tangled(dice).with_loads(dice);
        cluster.agents.iter_mut().for_each(|agent| (agent.pin, agent.paused) = (None, false));
        let full = cluster.members.iter().all(|member| member.load > Some(80));
        for (agent, decision) in cluster.agents.iter().zip(cluster.plan(true)) {
            let anywhere = cluster.ids().into_iter().all(|node| agent.can_run_on(node));
            let plain = anywhere && agent.affinity.is_none() && !agent.essential;
            assert_eq!(decision.why.waits(), full && plain && cluster.member(agent.node).is_none());
        }
    });
}

#[test]
fn affinity_larger_than_the_batch_is_shed_whole() {
    let mut cluster = pile_on_first(Cluster::loaded(&[Some(90), Some(80)], 6));
    cluster.agents.iter_mut().enumerate().for_each(|(n, agent)| agent.affinity = Some((n / 3).to_string()));
    let shed: Vec<bool> = cluster.plan(true).iter().map(|decision| decision.why == Why::Shed).collect();
    assert!(shed[..3] == [shed[0]; 3] && shed[3..] == [!shed[0]; 3], "{shed:?}");
}

#[test]
fn loads_count_for_nothing_when_capacity_is_off() {
    let mut cluster = Cluster { lines: None, ..Cluster::loaded(&[Some(100), None, Some(0)], 6) };
    cluster.evaluate(true);
    assert_eq!(cluster.totals(), [2, 2, 2]);
}

#[test]
fn idle_nodes_are_evened_out_in_one_evaluation() {
    for_seeds(300, |dice| {
        let mut cluster = Cluster { lines: Some(Lines::default()), ..Cluster::scattered(dice, 8, 80) };
        cluster.members.iter_mut().for_each(|member| member.load = Some(dice.below(10) as u8));
        cluster.evaluate(true);
        cluster.assert_even();
        assert_eq!(cluster.evaluate(true), [0; 0]);
    });
}

/// Evaluates many times, with loads from `load(node, its agents)`. Fails if an agent returns to a node that it left.
fn assert_no_return(mut cluster: Cluster, load: impl Fn(usize, usize) -> usize) {
    let mut visited: BTreeSet<_> = cluster.agents.iter().map(|agent| agent.node).enumerate().collect();
    for _ in 0..60 {
        for (node, agents) in cluster.totals().into_iter().enumerate() {
            cluster.members[node].load = Some(load(node, agents).min(100) as u8);
        }
        for agent in cluster.evaluate(true) {
            assert!(visited.insert((agent, cluster.agents[agent].node)), "agent {agent} went back");
        }
    }
}

#[test]
fn no_agent_moves_back_while_load_hovers_at_the_line() {
    for_seeds(100, |dice| {
        let mut cluster = Cluster::loaded(&vec![Some(0); 3 + dice.below(3)], 1 + dice.below(30));
        cluster.evaluate(true);
        assert_no_return(cluster, |node, _| if node < 2 { 81 + dice.below(18) } else { 40 });
    });
}

#[test]
fn no_agent_moves_back_when_shedding_it_is_what_lowered_the_load() {
    for_seeds(200, |dice| {
        let (each, weight) = (1 + dice.below(3), 5 + dice.below(8));
        let mut cluster = Cluster::loaded(&[Some(0); 2], 2 * each);
        cluster.evaluate(true);
        let base = 90 - each * weight;
        assert_no_return(cluster, |node, agents| [base, 0][node] + agents * weight + dice.below(3));
    });
}
