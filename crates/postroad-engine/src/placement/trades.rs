//! Finds what no single move can: a chain of moves that evens out further, or that saves a move.
//!
//! Lone agents are a flow from their kind, through their scheme's place on a node and that node, to one sink. Its cost
//! is unevenness by scheme, then unevenness in total, then moves. A flow with convex costs is the cheapest there is
//! exactly when no cycle of changes to it has a negative cost, so cancelling such cycles ends at the best plan.

use super::spread::Spread;

/// Each cost outweighs any sum of the next. A move costs 1.
const SCHEME: i128 = 1 << 80;
const TOTAL: i128 = 1 << 32;

/// Above this many pairs of a kind and a node, the search costs more than the few moves that it would save.
const MAX_PAIRS: usize = 2_000;

struct Edge {
    from: usize,
    to: usize,
    cost: i128,
    /// The kind, the node, and the units that it gains.
    change: Option<(usize, usize, i64)>,
}

/// Makes every trade that improves the plan, and says whether there was one.
pub(super) fn trade(spread: &mut Spread<'_>) -> bool {
    let kinds = spread.kinds.iter().map(|(kind, _)| kind).enumerate();
    let lone: Vec<usize> =
        kinds.filter(|(_, kind)| kind.size() == 1 && kind.nodes.len() > 1).map(|(index, _)| index).collect();
    let mut traded = false;
    while lone.len() * spread.totals.len() <= MAX_PAIRS {
        let (vertices, edges) = graph(spread, &lone);
        let Some(cycle) = negative_cycle(vertices, &edges) else { break };
        for (kind, node, units) in cycle.iter().filter_map(|edge| edge.change) {
            spread.add(kind, node, units);
        }
        traded = true;
    }
    traded
}

/// The number of vertices, and every change by one agent with its cost.
fn graph(spread: &Spread<'_>, lone: &[usize]) -> (usize, Vec<Edge>) {
    let nodes = spread.totals.len();
    let squared = |from, to, weight: i128, count: i64| {
        let count = i128::from(count);
        let more = Edge { from, to, cost: weight * (2 * count + 1), change: None };
        [more, Edge { from: to, to: from, cost: weight * (1 - 2 * count), change: None }]
    };
    // The nodes are the first vertices, and the sink is the next.
    let mut vertices = nodes + 1;
    let mut edges: Vec<Edge> = (0..nodes).flat_map(|n| squared(n, nodes, TOTAL, spread.totals[n])).collect();
    let mut places = vec![None; spread.counts.len()];
    for &index in lone {
        let kind = &spread.kinds[index].0;
        let scheme = kind.schemes[0].0;
        let first_place = *places[scheme].get_or_insert_with(|| {
            edges.extend((0..nodes).flat_map(|n| squared(vertices + n, n, SCHEME, spread.counts[scheme][n])));
            vertices += nodes;
            vertices - nodes
        });
        for &node in &kind.nodes {
            let (has, had, place) = (spread.has[index][node], spread.had[index][node], first_place + node);
            let (arrive, leave) = (i128::from(has >= had), -i128::from(has > had));
            edges.push(Edge { from: vertices, to: place, cost: arrive, change: Some((index, node, 1)) });
            if has > 0 {
                edges.push(Edge { from: place, to: vertices, cost: leave, change: Some((index, node, -1)) });
            }
        }
        vertices += 1;
    }
    (vertices, edges)
}

/// Bellman-Ford from every vertex at once. A loop among the edges that last lowered a distance is a negative cycle, and
/// looking for one after each pass finds it long before the last.
fn negative_cycle(vertices: usize, edges: &[Edge]) -> Option<Vec<&Edge>> {
    let mut distance = vec![0; vertices];
    let mut via: Vec<Option<&Edge>> = vec![None; vertices];
    loop {
        let mut lowered = None;
        for edge in edges {
            if distance[edge.from] + edge.cost < distance[edge.to] {
                distance[edge.to] = distance[edge.from] + edge.cost;
                via[edge.to] = Some(edge);
                lowered = Some(edge);
            }
        }
        let back = |edge| std::iter::successors(Some(edge), |edge: &&Edge| via[edge.from]);
        if let Some(start) = back(lowered?).nth(vertices) {
            let rest = back(start).skip(1).take_while(|edge| edge.to != start.to);
            return Some(rest.chain([start]).collect());
        }
    }
}
