//! Shares a queue's slots among the nodes that handle it.
//!
//! Every node computes the same plan from the same facts, and then takes or gives up only its own part.

use std::collections::BTreeSet;

use postroad_core::store::Slot;
use postroad_core::{Lane, NodeId};

/// A node that can take slots, with the handlers that it has on the queue.
pub(super) type Candidate = (NodeId, BTreeSet<Lane>);

/// The owner that each slot should have: an even spread with the fewest moves, except that a slot with parked
/// keys goes to a node that can handle them. `candidates` are in the order of their ids.
pub(super) fn plan(slots: &[&Slot], candidates: &[Candidate]) -> Vec<Option<NodeId>> {
    if candidates.is_empty() {
        return vec![None; slots.len()];
    }
    let owner = |slot: &Slot| candidates.iter().position(|(node, _)| Some(*node) == slot.owner);
    let mut loads = vec![0; candidates.len()];
    let (share, mut spare) = (slots.len() / candidates.len(), slots.len() % candidates.len());
    let mut planned: Vec<_> = slots
        .iter()
        .map(|slot| {
            let helps = |index: &usize| slot.needs.iter().any(|needed| candidates[*index].1.contains(needed));
            let helper = (0..candidates.len()).filter(helps).min_by_key(|index| loads[*index]);
            helper.inspect(|index| loads[*index] += 1)
        })
        .collect();
    for (slot, planned) in slots.iter().zip(&mut planned).filter(|(_, planned)| planned.is_none()) {
        let Some(index) = owner(slot) else { continue };
        let takes_spare = loads[index] == share && spare > 0;
        if loads[index] < share || takes_spare {
            (*planned, spare) = (Some(index), spare - usize::from(takes_spare));
            loads[index] += 1;
        }
    }
    for planned in planned.iter_mut().filter(|planned| planned.is_none()) {
        *planned =
            (0..candidates.len()).min_by_key(|index| loads[*index]).inspect(|index| loads[*index] += 1);
    }
    planned.into_iter().map(|index| Some(candidates[index?].0)).collect()
}

#[cfg(test)]
mod tests {
    use postroad_core::Entropy;
    use postroad_core::store::Lease;

    use super::*;

    fn slots(owners: impl IntoIterator<Item = Option<NodeId>>) -> Vec<Slot> {
        let slot = |(owner, n)| Slot {
            lease: Lease { slot: Lane(n), epoch: 0 },
            owner,
            doubt: 0,
            needs: Vec::new(),
        };
        owners.into_iter().zip(0..).map(slot).collect()
    }

    fn planned(slots: &[Slot], candidates: &[Candidate]) -> Vec<Option<NodeId>> {
        plan(&slots.iter().collect::<Vec<_>>(), candidates)
    }

    #[test]
    fn a_plan_is_even_and_following_it_changes_nothing_more() {
        let entropy = Entropy::seeded(7);
        for nodes in (1..40).cycle().take(500) {
            let candidates: Vec<_> = (0..nodes).map(|n| (NodeId(n), BTreeSet::new())).collect();
            let before = slots((0..32).map(|_| Some(NodeId(entropy.below(6) as i64 - 1))));
            let first = planned(&before, &candidates);
            let loads = candidates
                .iter()
                .map(|(node, _)| first.iter().filter(|owner| **owner == Some(*node)).count());
            assert!(
                first.iter().all(Option::is_some) && loads.clone().max().unwrap() - loads.min().unwrap() <= 1
            );
            assert_eq!(planned(&slots(first.clone()), &candidates), first);
        }
    }

    #[test]
    fn a_slot_goes_to_the_node_that_its_parked_keys_need() {
        let mut held = slots([Some(NodeId(1)), Some(NodeId(2))]);
        held[0].needs = vec![Lane(99)];
        let candidates = [(NodeId(1), BTreeSet::new()), (NodeId(2), BTreeSet::from([Lane(99)]))];
        assert_eq!(planned(&held, &candidates)[0], Some(NodeId(2)));
    }
}
