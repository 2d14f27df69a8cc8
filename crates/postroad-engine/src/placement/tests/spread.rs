use super::*;

#[test]
fn spread_is_even_by_scheme_and_in_total() {
    for_seeds(500, |dice| {
        let mut cluster = Cluster::scattered(dice, 12, 100);
        cluster.evaluate(dice.one_in(2));
        assert_eq!(cluster.totals().iter().sum::<usize>(), cluster.agents.len());
        cluster.assert_even();
    });
}

#[test]
fn spread_is_even_with_more_schemes_than_trades_are_sought_for() {
    for_seeds(3, |dice| {
        let mut cluster = Cluster::plain(20, 1000, |_| dice.below(200));
        cluster.evaluate(true);
        cluster.join(20);
        cluster.evaluate(true);
        cluster.assert_even();
        assert_eq!(cluster.evaluate(true), [0; 0]);
    });
}

#[test]
fn no_assignment_is_more_even_or_as_even_with_fewer_moves() {
    fn cost(before: &Cluster, after: &Cluster) -> (usize, usize, usize) {
        let squares = |row: Vec<usize>| row.iter().map(|count| count * count).sum::<usize>();
        let moves = before.agents.iter().zip(&after.agents).filter(|(a, b)| a.node != b.node).count();
        (after.by_scheme().into_values().map(squares).sum(), squares(after.totals()), moves)
    }
    fn least(before: &Cluster, after: &mut Cluster, agent: usize) -> (usize, usize, usize) {
        let Some(next) = before.agents.get(agent) else { return cost(before, after) };
        let mut nodes: Vec<_> =
            before.ids().into_iter().filter(|&id| next.can_run_on(id)).map(Some).collect();
        nodes.resize(nodes.len().max(1), None);
        let costs = nodes.into_iter().map(|node| {
            after.agents[agent].node = node;
            least(before, after, agent + 1)
        });
        costs.min().unwrap()
    }
    for_seeds(600, |dice| {
        let before = Cluster::scattered(dice, 4, 7);
        let before = if dice.one_in(2) { before.with_builds(dice) } else { before };
        let mut after = before.clone();
        after.evaluate(true);
        assert_eq!(cost(&before, &after), least(&before, &mut before.clone(), 0));
    });
}

#[test]
fn joining_node_takes_its_share_and_leaving_node_gives_up_only_its_own() {
    for_seeds(200, |dice| {
        let (nodes, agents) = (1 + dice.below(10), dice.below(200));
        let mut cluster = Cluster::plain(nodes, agents, |_| 0);
        cluster.evaluate(true);
        cluster.join(99);
        assert_eq!(cluster.evaluate(true).len(), agents / (nodes + 1));
        let leaver = dice.below(nodes);
        let held = cluster.totals()[leaver];
        cluster.members.remove(leaver);
        assert_eq!(cluster.evaluate(true).len(), held);
    });
}

#[test]
fn second_evaluation_moves_nothing() {
    for_seeds(2000, |dice| {
        let mut cluster = Cluster::tangled(dice);
        cluster.evaluate(dice.one_in(2));
        assert_eq!(cluster.evaluate(true), [0; 0]);
    });
}

#[test]
fn order_of_members_and_agents_decides_nothing() {
    for_seeds(500, |dice| {
        let cluster = Cluster::tangled(dice);
        let mut cluster = if dice.one_in(2) { cluster.with_loads(dice) } else { cluster };
        let mut forwards = cluster.plan(true);
        cluster.members.reverse();
        cluster.agents.reverse();
        forwards.reverse();
        assert_eq!(cluster.plan(true), forwards);
    });
}

#[test]
fn rolling_deploy_moves_each_agent_a_bounded_number_of_times() {
    for_seeds(12, |dice| {
        let (nodes, surge, by_capacity) = (5 + dice.below(36), dice.one_in(2), dice.one_in(2));
        let mut cluster = Cluster::plain(0, 400, |n| n % 3);
        // Random, as real ids are. Ties go to the lowest id, which must not also be the next to leave.
        (0..nodes).for_each(|_| cluster.join(dice.0.node_id().0));
        cluster.lines = by_capacity.then(Lines::default);
        cluster.evaluate(true);
        let mut moves = vec![0; 400];
        for step in 0..2 * nodes {
            if (step % 2 == 0) == surge {
                cluster.join(dice.0.node_id().0);
            } else {
                cluster.members.remove(0);
            }
            cluster.members.iter_mut().for_each(|member| member.load = Some(30));
            cluster.evaluate(true).into_iter().for_each(|agent| moves[agent] += 1);
        }
        cluster.assert_even();
        assert!(moves.iter().sum::<usize>() <= 400 * 5 / 2, "{} in all", moves.iter().sum::<usize>());
        assert!(moves.iter().all(|&moves| moves <= 10), "{:?} of one agent", moves.iter().max());
    });
}

#[test]
fn nonsense_gets_a_decision_for_each_agent() {
    for_seeds(500, |dice| {
        let mut cluster = Cluster::tangled(dice).with_loads(dice);
        let byte = || [0, 1, 90, 255][dice.below(4)];
        let batch = [0, usize::MAX][dice.below(2)];
        cluster.lines = dice.one_in(2).then(|| Lines { overload: byte(), margin: byte(), batch });
        cluster.members.extend(cluster.members.clone());
        cluster.members.truncate(dice.below(12));
        cluster.members.iter_mut().for_each(|member| member.load = Some(byte()));
        cluster.agents.iter_mut().for_each(|agent| agent.uri.truncate(dice.below(7)));
        assert_eq!(cluster.plan(true).len(), cluster.agents.len());
    });
}
