//! Gathers what the nodes offer, and asks the pure plan where each agent should run.

use std::collections::BTreeMap;

use postroad_core::store::{Board, Presence};
use postroad_core::{NodeId, Result};

use super::offers::Offered;
use crate::context::Context;
use crate::placement::{Capacity, Decision, Member, Wanted, plan};
use crate::tenants::STORE_AGENT;

#[derive(Default)]
pub(super) struct Planner {
    /// By digest, since most nodes offer the same.
    offers: BTreeMap<i64, Offered>,
}

impl Planner {
    /// Fetches the offers that are new. Returns `false` if one has changed since `hosts` were read.
    pub async fn learn(&mut self, context: &Context, hosts: &[&Presence]) -> Result<bool> {
        self.offers.retain(|digest, _| hosts.iter().any(|host| host.offer == Some(*digest)));
        for host in hosts {
            if host.offer.is_some_and(|digest| !self.offers.contains_key(&digest)) {
                let offer = context.store.offered(host.node).await?;
                let Some((digest, json)) = offer.filter(|(digest, _)| host.offer == Some(*digest)) else {
                    return Ok(false);
                };
                self.offers.insert(digest, serde_json::from_str(&json).unwrap_or_default());
            }
        }
        Ok(true)
    }

    /// A decision for each agent that is offered.
    pub fn plan(
        &self,
        context: &Context,
        hosts: &[&Presence],
        board: &Board,
        periodic: bool,
    ) -> BTreeMap<&str, Decision> {
        // Agents that are in the same offers share one list of nodes.
        let (mut capable, mut agents) = (vec![Vec::<NodeId>::new()], BTreeMap::<&str, (usize, _)>::new());
        for (digest, offered) in &self.offers {
            let nodes = hosts.iter().filter(|host| host.offer == Some(*digest)).map(|host| host.node);
            let mut widened = BTreeMap::new();
            for (uri, affinity) in offered {
                let (list, _) = agents.entry(uri).or_insert((0, affinity.as_deref()));
                *list = *widened.entry(*list).or_insert_with(|| {
                    let mut wider = Vec::from_iter(capable[*list].iter().copied().chain(nodes.clone()));
                    wider.sort_unstable();
                    capable.push(wider);
                    capable.len() - 1
                });
            }
        }
        let wanted = Vec::from_iter(agents.iter().map(|(&uri, &(list, affinity))| {
            let record = board.agents.get(uri);
            let target = record.and_then(|record| record.node);
            let hosted = target.filter(|node| capable[list].binary_search(node).is_ok());
            Wanted {
                uri,
                affinity,
                capable: &capable[list],
                essential: uri.starts_with(STORE_AGENT),
                node: hosted.or_else(|| board.holder(uri)).or(target),
                pin: record.and_then(|record| record.pin.as_deref()),
                paused: record.is_some_and(|record| record.paused),
            }
        }));
        let members = Vec::from_iter(hosts.iter().map(|Presence { node, vitals, .. }| Member {
            id: *node,
            name: vitals.name.clone(),
            load: vitals.load,
        }));
        let lines = context.wiring.agents.capacity.as_ref().map(Capacity::lines);
        agents.keys().copied().zip(plan(&members, &wanted, lines, periodic)).collect()
    }
}
