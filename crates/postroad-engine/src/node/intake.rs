//! The calls that bring work to a node and take it away. They run one at a time, which keeps the moves, the
//! resumes and the reads of a key in order. Only a survey, which takes longer, runs beside the others.

use std::collections::{BTreeMap, BTreeSet};

use postroad_core::store::*;
use postroad_core::{Address, Lane, MessageId, NodeId, Result, Safeguard, lock};

use super::attempt::Worker;
use super::balance::{self, Candidate};
use crate::context::Context;
use crate::wiring::handler_lane;

#[derive(Debug)]
pub(super) enum Request {
    MoveAside(Vec<Aside>),
    Release(Vec<(Receipt, bool)>),
    GiveUp(Vec<Lane>),
    /// With the members that must be given nothing, and the paused types, each with its queue first.
    Survey(Vec<NodeId>, BTreeSet<(String, String)>),
    Resume(Resume),
    /// The types in the queues of which the node takes all.
    Learn,
    /// With their edition, and the messages that the node holds.
    Orders(i64, Vec<MessageId>),
    Read(Read),
}

#[derive(Debug)]
pub(super) enum Answer {
    Done,
    Surveyed(Survey),
    Resumed(Resumed),
    Learnt(Vec<Address>),
    Orders(Orders),
    Page(Page),
}

#[derive(Debug, Default)]
pub(super) struct Survey {
    /// The slots that this node holds, each with whether it should keep it.
    pub held: Vec<(Slot, bool)>,
    /// Every slot is where it should be.
    pub settled: bool,
    /// Keys that were parked for one of its handlers have been made due.
    pub unparked: bool,
}

impl Worker {
    pub async fn ask(&self, request: &Request) -> Result<Answer> {
        let is_intake = matches!(request, Request::Survey(..) | Request::Resume(_) | Request::Read(_));
        if is_intake && !self.context.site.is_main() {
            self.context.stopping.run_until_cancelled(self.wait_for_turn()).await;
        }
        // A read claims, but may well find nothing to write.
        let writes = matches!(request, Request::MoveAside(_) | Request::Release(_) | Request::GiveUp(_));
        let answer = self.context.guard(writes, self.call(request)).await?;
        if let Answer::Page(page) = &answer {
            lock(&self.turn).iter_mut().for_each(|turn| turn.has_read(page.messages.len()));
            let bodies = page
                .messages
                .iter()
                .filter_map(|it| Some((it.tenant.as_deref(), &*it.payload.as_ref()?.body)));
            self.context.vault.expect(bodies);
        }
        Ok(answer)
    }

    async fn wait_for_turn(&self) {
        let Context { governor, site, .. } = &*self.context;
        governor.main_is_down.other_than(&true).await;
        let has_turn = lock(&self.turn).as_ref().is_some_and(|turn| !turn.is_over());
        if site.location().is_some() && site.brake_wait().is_zero() && !has_turn {
            // It keeps the last until the next comes, since it is still at work on what it read then.
            let turn = governor.turn().await;
            *lock(&self.turn) = Some(turn);
        }
    }

    async fn call(&self, request: &Request) -> Result<Answer> {
        let store = &self.context.store;
        match request {
            Request::MoveAside(moves) => store.move_aside(moves).await.map(|()| Answer::Done),
            Request::Release(held) => store.release(self.node, held).await.map(|()| Answer::Done),
            Request::GiveUp(slots) => store.give_up(self.node, slots).await.map(|()| Answer::Done),
            Request::Survey(excluded, paused) => self.survey(excluded, paused).await.map(Answer::Surveyed),
            Request::Resume(resume) => store.resume(resume).await.map(Answer::Resumed),
            Request::Learn => {
                store.pending(&Vec::from_iter(self.context.wiring.whole_queues())).await.map(Answer::Learnt)
            }
            Request::Orders(_, held) => store.orders(held).await.map(Answer::Orders),
            Request::Read(read) => store.read(read).await.map(Answer::Page),
        }
    }

    /// Plans the slots of this node's queues, and takes the free ones that the plan gives it.
    async fn survey(&self, excluded: &[NodeId], paused: &BTreeSet<(String, String)>) -> Result<Survey> {
        let (store, me) = (&self.context.store, Some(self.node));
        let queues: Vec<(_, Vec<_>)> =
            self.context.wiring.by_queue().into_keys().map(|q| (q, Lane::slots(q).collect())).collect();
        let all: Vec<_> = queues.iter().flat_map(|(_, slots)| slots).copied().collect();
        let by_lane = |slots: Vec<Slot>| {
            slots.into_iter().map(|slot| (slot.lease.slot, slot)).collect::<BTreeMap<_, _>>()
        };
        let mut slots = by_lane(store.slots(&all).await?);
        if !Safeguard::KeyLease.stands() {
            return Ok(Survey {
                held: slots.into_values().map(|slot| (slot, true)).collect(),
                ..Survey::default()
            });
        }
        let members = store.members().await?;

        let is_used = |address: &&Address| !paused.contains(&(address.queue.clone(), address.name.clone()));
        let mut planned = BTreeMap::new();
        for (queue, lanes) in &queues {
            let candidate = |(node, profile): &(NodeId, Profile)| {
                let own = || profile.handles.iter().filter(|address| address.queue == *queue);
                let takes_slots = own().next().is_some() && !excluded.contains(node);
                takes_slots.then(|| (*node, own().filter(is_used).map(handler_lane).collect()))
            };
            let candidates: Vec<Candidate> = members.iter().filter_map(candidate).collect();
            let slots: Vec<_> = lanes.iter().filter_map(|lane| slots.get(lane)).collect();
            planned.extend(slots.iter().map(|slot| slot.lease.slot).zip(balance::plan(&slots, &candidates)));
        }
        let plan = |slot: &Slot| planned.get(&slot.lease.slot).copied().flatten();

        let free: Vec<_> = slots
            .values()
            .filter(|slot| slot.owner.is_none() && plan(slot) == me)
            .map(|slot| slot.lease.slot)
            .collect();
        let handlers = || {
            let addresses = self.context.wiring.routes.iter().map(|route| &route.address);
            Vec::from_iter(addresses.filter(is_used).map(handler_lane))
        };
        if !free.is_empty() {
            store.take(self.node, &free, &handlers()).await?;
            slots.extend(by_lane(store.slots(&free).await?));
        }
        // A key that was parked while its type was paused.
        let mut parked =
            Vec::from_iter(slots.values().filter(|slot| slot.owner == me && !slot.needs.is_empty()));
        let mut handlers = if parked.is_empty() { Vec::new() } else { handlers() };
        for queue in self.context.wiring.whole_queues().filter(|_| !parked.is_empty()) {
            let lanes = BTreeSet::from_iter(Lane::slots(queue));
            let still_paused = paused.iter().filter(|(of, _)| of == queue).flat_map(|(_, name)| {
                let address =
                    |subscription| Address { queue: queue.into(), subscription, name: name.clone() };
                [None, Some(queue.into())].map(|subscription| handler_lane(&address(subscription)))
            });
            let still_paused = BTreeSet::from_iter(still_paused);
            let needs =
                parked.iter().filter(|slot| lanes.contains(&slot.lease.slot)).flat_map(|slot| &slot.needs);
            handlers.extend(needs.filter(|needed| !still_paused.contains(needed)));
        }
        parked.retain(|slot| slot.needs.iter().any(|needed| handlers.contains(needed)));
        let unparked = !parked.is_empty();
        if unparked {
            store.unpark(&Vec::from_iter(parked.iter().map(|slot| slot.lease.slot)), &handlers).await?;
        }
        let settled = slots.values().all(|slot| slot.owner == plan(slot));
        let held = slots.into_values().filter(|slot| slot.owner == me).map(|slot| {
            let keep = plan(&slot) == me;
            (slot, keep)
        });
        Ok(Survey { held: held.collect(), settled, unparked })
    }
}
