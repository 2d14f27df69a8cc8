//! What one run is made of. Most runs have few parts, so that they are quick, and no part crowds another's faults out.

use postroad_core::Entropy;

/// Something that the simulated app does. Each has a file, with its handlers, its sender and its checkers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Workload,
    Instances,
    Agents,
    Billing,
    Events,
    Brokers,
    Secrets,
}

pub(crate) const PARTS: [Part; 7] = [
    Part::Workload,
    Part::Instances,
    Part::Agents,
    Part::Billing,
    Part::Events,
    Part::Brokers,
    Part::Secrets,
];

#[derive(Debug)]
pub(crate) struct Plan {
    pub parts: Vec<Part>,
    /// A tenant and an ancillary queue have stores of their own.
    pub has_guests: bool,
    pub nodes: usize,
    /// So many of them begin as a build that lacks a handler and an agent.
    pub old_nodes: usize,
    pub disturbances: u64,
    /// Of a thousand crossings, how many fail.
    pub loss: u64,
    /// It ends with a leap of eight days, after which all that was kept for a time must go.
    pub ages: bool,
}

impl Plan {
    pub fn draw(entropy: &Entropy) -> Self {
        let below = |bound| entropy.below(bound);
        // The first two hold the most guarantees, and so come more often.
        let first = PARTS[below(if below(3) == 0 { 2 } else { 7 }) as usize];
        let odds = if below(32) == 0 { 1 } else { 10 };
        let nodes = [1, 2, 2, 3, 3, 3][below(6) as usize];
        Self {
            parts: PARTS.into_iter().filter(|part| *part == first || below(odds) == 0).collect(),
            has_guests: below(4) == 0,
            nodes,
            old_nodes: below(nodes as u64 + 1) as usize,
            disturbances: 4 + below(10),
            loss: [2, 15, 15, 40][below(4) as usize],
            ages: below(16) == 0,
        }
    }

    pub fn has(&self, part: Part) -> bool {
        self.parts.contains(&part)
    }
}
