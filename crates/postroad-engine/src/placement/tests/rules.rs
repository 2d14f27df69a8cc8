use super::super::Why;
use super::*;

fn outcomes(cluster: &Cluster) -> Vec<(Option<i64>, Why)> {
    cluster.plan(true).into_iter().map(|decision| (decision.node.map(|id| id.0), decision.why)).collect()
}

fn for_tangled(property: impl Fn(&Cluster, &Agent, Decision, &[Decision])) {
    for_seeds(1000, |dice| {
        let cluster = Cluster::tangled(dice);
        let cluster = if dice.one_in(2) { cluster.with_loads(dice) } else { cluster };
        let decisions = cluster.plan(true);
        cluster
            .agents
            .iter()
            .zip(&decisions)
            .for_each(|(agent, &own)| property(&cluster, agent, own, &decisions));
    });
}

#[test]
fn agent_goes_only_where_its_code_is() {
    for_tangled(|cluster, agent, decision, _| {
        assert!(decision.node.is_none_or(|node| cluster.ids().contains(&node) && agent.can_run_on(node)));
        let runnable = cluster.ids().into_iter().any(|node| agent.can_run_on(node));
        assert_eq!(decision.why == Why::NoCode, !runnable && !agent.paused);
    });
}

#[test]
fn paused_agent_runs_nowhere() {
    for_tangled(|_, agent, decision, _| {
        assert_eq!(agent.paused, decision == Decision { node: None, why: Why::Paused });
    });
}

#[test]
fn agents_with_one_affinity_are_all_on_one_node() {
    for_tangled(|cluster, agent, decision, decisions| {
        let mut fellows =
            cluster.agents.iter().zip(decisions).filter(|(other, _)| other.affinity == agent.affinity);
        let Some(node) = fellows.find_map(|(_, decision)| decision.node) else { return };
        if agent.affinity.is_some() && !agent.paused {
            assert_eq!(decision.node, agent.can_run_on(node).then_some(node));
        }
    });
}

#[test]
fn pin_is_followed_whatever_the_load_or_else_reported() {
    for_tangled(|cluster, agent, decision, _| {
        let (Some(pin), false) = (&agent.pin, agent.paused) else { return };
        let target = NodeId(pin.trim_start_matches("node-").parse().unwrap());
        if agent.affinity.is_none() && cluster.ids().contains(&target) && agent.can_run_on(target) {
            assert_eq!(decision.node, Some(target));
        }
        assert_eq!(decision.why == Why::PinUnmet, decision.node.is_some_and(|node| node != target));
    });
}

#[test]
fn reason_is_true_of_the_decision() {
    for_tangled(|cluster, agent, Decision { node, why }, _| {
        let (old, moved) = (cluster.member(agent.node), node.is_some() && node != agent.node);
        let holds = match why {
            Why::Stays => node.is_some() && !moved,
            Why::Unplaced => moved && agent.node.is_none(),
            Why::NodeGone => moved && agent.node.is_some() && old.is_none(),
            Why::CodeGone => moved && old.is_some_and(|old| !agent.can_run_on(old.id)),
            Why::Pinned => moved && (agent.pin.is_some() || agent.affinity.is_some()),
            Why::Affinity => moved && agent.affinity.is_some(),
            Why::Shed => moved && (agent.affinity.is_some() || old.unwrap().load >= Some(90)),
            Why::Evened => moved,
            Why::PinUnmet => node.is_some() && agent.pin.is_some(),
            Why::NoHeadroom => node.is_none() && cluster.members.iter().all(|member| member.load > Some(80)),
            Why::Paused | Why::NoCode | Why::NoCommonNode => node.is_none(),
        };
        assert!(holds, "{why:?} to {node:?} for {agent:?}");
    });
}

#[test]
fn first_pin_by_uri_takes_the_whole_affinity() {
    let mut cluster = Cluster::plain(3, 3, |_| 0);
    for (agent, pin) in cluster.agents.iter_mut().zip([None, Some("node-2"), Some("1")]) {
        (agent.affinity, agent.pin, agent.node) = (Some("a".into()), pin.map(Into::into), Some(NodeId(0)));
    }
    assert_eq!(
        outcomes(&cluster),
        [(Some(2), Why::Pinned), (Some(2), Why::Pinned), (Some(2), Why::PinUnmet)]
    );
}

#[test]
fn pin_to_a_shared_name_spreads_over_the_nodes_that_have_it() {
    let mut cluster = Cluster::plain(3, 4, |_| 0);
    cluster.members[2].name = "node-1".into();
    cluster.agents.iter_mut().for_each(|agent| agent.pin = Some("node-1".into()));
    cluster.evaluate(true);
    assert_eq!(cluster.totals(), [0, 2, 2]);
}

#[test]
fn newcomer_that_shares_no_node_with_its_affinity_waits_for_one() {
    let mut cluster = Cluster::plain(2, 2, |_| 0);
    for (agent, node) in cluster.agents.iter_mut().zip([0, 1]) {
        (agent.affinity, agent.capable) = (Some("a".into()), Some(vec![NodeId(node)]));
    }
    cluster.agents[1].node = Some(NodeId(1));
    assert_eq!(outcomes(&cluster), [(None, Why::NoCommonNode), (Some(1), Why::Stays)]);
    cluster.agents[1].capable = None;
    assert_eq!(outcomes(&cluster), [(Some(0), Why::Unplaced), (Some(0), Why::Affinity)]);
}

#[test]
fn split_affinity_gathers_where_most_of_it_is() {
    let mut cluster = Cluster::plain(2, 3, |_| 0);
    for (agent, node) in cluster.agents.iter_mut().zip([1, 0, 0]) {
        (agent.affinity, agent.node) = (Some("a".into()), Some(NodeId(node)));
    }
    assert_eq!(outcomes(&cluster), [(Some(0), Why::Affinity), (Some(0), Why::Stays), (Some(0), Why::Stays)]);
}

#[test]
fn affinities_are_spread_evenly_too() {
    let mut cluster = Cluster::plain(3, 36, |n| n % 3);
    cluster.agents.iter_mut().enumerate().for_each(|(n, agent)| agent.affinity = Some((n / 3).to_string()));
    cluster.evaluate(true);
    cluster.join(3);
    assert_eq!(cluster.evaluate(true).len(), 9);
    cluster.assert_even();
}

#[test]
fn joining_node_takes_little_more_than_its_share_among_affinities() {
    for_seeds(20, |dice| {
        let mut cluster = Cluster::plain(9, 600, |_| dice.below(5));
        for agent in &mut cluster.agents {
            agent.affinity = dice.one_in(3).then(|| dice.below(60).to_string());
        }
        cluster.evaluate(true);
        cluster.join(9);
        let moves = cluster.evaluate(true).len();
        assert!((60..=66).contains(&moves), "{moves} moves");
    });
}
