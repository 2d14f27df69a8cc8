//! The circuits of one membership's queues, and what an operator is told of them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use postroad_core::faults;
use tokio::time::Instant;

use super::attempt::Trial;
use crate::Breaker;
use crate::context::Context;
use crate::governor::{Circuit, Health};

pub(super) struct Circuits {
    context: Arc<Context>,
    /// In the inventory's order.
    queues: Vec<(String, Circuit)>,
}

impl Circuits {
    pub fn new(context: &Arc<Context>) -> Self {
        let wiring = &context.wiring;
        let queues = wiring.by_queue().into_iter().map(|(queue, routes)| {
            // Postroad's other handlers depend on nothing but stores.
            let on = !wiring.flat && routes.iter().any(|route| !route.internal || route.relays);
            let breaker =
                if on { wiring.breakers.get(queue).copied().unwrap_or_default() } else { Breaker::off() };
            (queue.to_owned(), Circuit::new(breaker))
        });
        Self { context: context.clone(), queues: queues.collect() }
    }

    pub fn admits(&self, queue: usize, now: Instant) -> bool {
        self.queues[queue].1.admits(now)
    }

    pub fn next_probe(&self, now: Instant) -> Option<Instant> {
        self.queues.iter().filter_map(|(_, circuit)| circuit.next_probe()).filter(|at| *at > now).min()
    }

    pub fn start(&mut self, queue: usize, now: Instant) -> Trial {
        Trial { probe: self.queues[queue].1.start(now), health: Health::Unknown, rests: false }
    }

    pub fn end(&mut self, queue: usize, Trial { probe, health, .. }: Trial, now: Instant) {
        let (Context { governor, monitor, site, .. }, (name, circuit)) =
            (&*self.context, &mut self.queues[queue]);
        let was_open = circuit.is_open();
        circuit.end(health, probe.is_some(), now);
        if circuit.is_open() && (!was_open || probe.is_some()) {
            governor.open_circuits.fetch_add(usize::from(!was_open), Relaxed);
            let message = format!(
                "most steps of the queue {name:?} in the store {:?} fail, so it is paused",
                site.name
            );
            // A relay tells of its broker's outage itself.
            if !matches!(health, Health::Away(_)) {
                monitor.report(name, &faults::CIRCUIT_OPEN.error(message));
            }
        } else if was_open && !circuit.is_open() {
            governor.open_circuits.fetch_sub(1, Relaxed);
            tracing::info!(target: "postroad", queue = name, store = site.name, "the circuit is closed again");
        }
    }
}

impl Drop for Circuits {
    fn drop(&mut self) {
        let open = self.queues.iter().filter(|(_, circuit)| circuit.is_open()).count();
        self.context.governor.open_circuits.fetch_sub(open, Relaxed);
    }
}
