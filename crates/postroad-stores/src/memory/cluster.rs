//! Nodes and leases.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use postroad_core::store::*;
use postroad_core::{Lane, NodeId, Result};

use super::Memory;
use super::tables::{NodeRow, Tables};
use crate::copies::Binding;

#[async_trait]
impl Cluster for Memory {
    async fn join(&self, node: NodeId, profile: &Profile) -> Result<()> {
        self.call(|tables| {
            let others =
                tables.nodes.iter().filter(|(id, old)| **id != node && old.profile.app == profile.app);
            for old in Vec::from_iter(others.map(|(id, _)| *id).filter(|_| profile.solo)) {
                tables.end_membership(old, Parting::ReplacedBy(node));
            }
            tables.declare(profile);
            let timeout = Duration::from_millis(profile.timeout_ms as u64);
            let beat = Beat { node, count: 0, timeout, standing: Standing::Active };
            if !tables.nodes.contains_key(&node) {
                let (joined, vitals) = (tables.now, Vitals::default());
                let row =
                    NodeRow { beat, profile: profile.clone(), joined, vitals, offer: None, until: None };
                tables.nodes.insert(node, row);
                tables.log(node, "joined", &format!("as the process {}", profile.pid));
            }
            Ok(())
        })
        .await
    }

    fn pulse(&self, node: NodeId) -> Box<dyn Pulse> {
        Box::new(MemoryPulse(self.clone(), node))
    }

    async fn members(&self) -> Result<Vec<(NodeId, Profile)>> {
        self.call(|tables| {
            let members = tables.nodes.iter().filter(|(id, _)| tables.is_member(**id));
            Ok(members.map(|(id, row)| (*id, row.profile.clone())).collect())
        })
        .await
    }

    async fn slots(&self, slots: &[Lane]) -> Result<Vec<Slot>> {
        self.call(|tables| {
            let needs: BTreeSet<_> =
                tables.holds.values().filter_map(|hold| Some((hold.slot, hold.needs?))).collect();
            let view = |slot: &Slot| Slot {
                owner: slot.owner.filter(|owner| tables.is_member(*owner)),
                needs: needs
                    .iter()
                    .filter(|(lane, _)| *lane == slot.lease.slot)
                    .map(|(_, needs)| *needs)
                    .collect(),
                ..slot.clone()
            };
            Ok(BTreeSet::from_iter(slots)
                .into_iter()
                .filter_map(|lane| tables.leases.get(lane))
                .map(view)
                .collect())
        })
        .await
    }

    async fn take(&self, node: NodeId, slots: &[Lane], handlers: &[Lane]) -> Result<()> {
        self.call(|tables| {
            slots.iter().for_each(|slot| tables.lease(node, *slot, handlers));
            Ok(())
        })
        .await
    }

    async fn give_up(&self, node: NodeId, slots: &[Lane]) -> Result<()> {
        self.call(|tables| {
            for slot in
                tables.leases.values_mut().filter(|s| s.owner == Some(node) && slots.contains(&s.lease.slot))
            {
                (slot.owner, slot.lease.epoch) = (None, slot.lease.epoch + 1);
            }
            Ok(())
        })
        .await
    }

    async fn listen(&self, _: NodeId, wake: &(dyn Fn(Wake) + Send + Sync)) -> Result<()> {
        let mut wakes = self.shared.wakes.subscribe();
        loop {
            let heard = wakes.recv().await.unwrap_or(Wake::MESSAGES);
            if self.network.as_ref().is_none_or(|network| network.notifies()) {
                wake(heard);
            }
        }
    }

    fn announce(&self, wake: Wake) {
        let _ = self.shared.wakes.send(wake);
    }

    fn on_commit(&self, _: Arc<dyn Fn(Wake) + Send + Sync>) {}
}

impl Tables {
    /// Returns whether it was a member.
    fn end_membership(&mut self, node: NodeId, parting: Parting) -> bool {
        let member = self.is_member(node);
        if member {
            self.log(node, parting.event(), &parting.detail());
        }
        let standing = parting.standing();
        if let Some(row) = self.nodes.get_mut(&node).filter(|_| member || standing == Standing::Replaced) {
            (row.beat.standing, row.until, row.offer) = (standing, Some(self.now.plus(NODE_RETENTION)), None);
        }
        member
    }

    fn declare(&mut self, profile: &Profile) {
        self.instances.definitions.extend(profile.definitions.iter().cloned());
        self.tenants.limits.extend(profile.limits.iter().cloned());
        for queue in profile.queues().chain(profile.limits.iter().map(|(queue, _)| queue.as_str())) {
            self.queues.entry(queue.into()).or_default();
        }
        for address in &profile.handles {
            for slot in Lane::slots(&address.queue) {
                let free = Slot { lease: Lease { slot, epoch: 0 }, owner: None, doubt: 0, needs: Vec::new() };
                self.leases.entry(slot).or_insert(free);
            }
            if address.subscription.is_some() && profile.host.is_none() {
                let same = |binding: &Binding| binding.address.subscription == address.subscription;
                let known: Vec<_> = self.bindings.iter().filter(|(binding, _)| same(binding)).collect();
                let retired = match known.iter().find(|(binding, _)| binding.address.name == address.name) {
                    Some((_, retired)) => *retired,
                    None => !known.is_empty() && known.iter().all(|(_, retired)| *retired),
                };
                self.bindings.retain(|(binding, _)| !same(binding) || binding.address.name != address.name);
                let rank = self.next_seq();
                self.bindings.push((Binding { address: address.clone(), rank }, retired));
            }
        }
    }

    /// Gives a free slot to another node or to none, and counts a crash if its last owner did not release it.
    pub fn pass_slot(&mut self, lane: Lane, node: Option<NodeId>) {
        let Some(slot) = self.leases.get_mut(&lane) else { return };
        slot.lease.epoch += 1;
        if std::mem::replace(&mut slot.owner, node).is_some() {
            slot.doubt = self.last_seq;
            let due = self
                .holds
                .iter()
                .filter(|(_, h)| h.slot == lane && h.until.is_some_and(|until| until <= self.now));
            for lane in Vec::from_iter(due.map(|(key, _)| *key).chain(self.occupied(lane))) {
                if let Some((_, first)) = self.messages.range_mut((lane, 0)..=(lane, i64::MAX)).next() {
                    let paused = self.queues.get(&first.message.address.queue) == Some(&true);
                    first.message.crashes += u32::from(!paused);
                }
            }
        }
    }

    fn lease(&mut self, node: NodeId, lane: Lane, handlers: &[Lane]) {
        let free =
            self.leases.get(&lane).is_some_and(|slot| slot.owner.is_none_or(|owner| !self.is_member(owner)));
        if !(free && self.is_member(node)) {
            return;
        }
        self.pass_slot(lane, Some(node));
        for hold in self
            .holds
            .values_mut()
            .filter(|h| h.slot == lane && h.needs.is_some_and(|n| handlers.contains(&n)))
        {
            (hold.needs, hold.until) = (None, Some(self.now));
        }
    }
}

struct MemoryPulse(Memory, NodeId);

#[async_trait]
impl Pulse for MemoryPulse {
    async fn beat(&mut self, draining: bool, vitals: &Vitals) -> Result<Vec<Beat>> {
        let node = self.1;
        self.0
            .call(|tables| {
                if let Some(row) = tables.nodes.get_mut(&node).filter(|r| r.beat.standing.is_member()) {
                    (row.beat.count, row.vitals) = (row.beat.count + 1, vitals.clone());
                    if draining {
                        row.beat.standing = Standing::Draining;
                    }
                }
                Ok(tables.nodes.values().map(|row| row.beat).collect())
            })
            .await
    }

    async fn evict(&mut self, other: NodeId, count: Option<i64>) -> Result<bool> {
        let parting = Parting::EvictedBy(self.1);
        self.0
            .call(|tables| {
                let still = |row: &NodeRow| count.is_none_or(|count| count == row.beat.count);
                Ok(tables.nodes.get(&other).is_some_and(still) && tables.end_membership(other, parting))
            })
            .await
    }

    async fn leave(&mut self) -> Result<()> {
        let node = self.1;
        self.0.call(|tables| Ok(tables.end_membership(node, Parting::Left))).await.map(drop)
    }
}
