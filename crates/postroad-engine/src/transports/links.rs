//! A process's relays and listeners, and what holds each up.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad_core::store::{Link, Setback};
use postroad_core::{Fault, after, lock};
use tokio::time::Instant;

use super::AGENT;
use super::listening::Inlet;
use super::outlet::Outlet;
use crate::context::Context;

/// The shortest wait between two tries.
const FLOOR: Duration = Duration::from_millis(100);
/// The longest wait that a peer can ask for.
const LONGEST_ASKED: Duration = Duration::from_secs(3600);
/// A setback that has not come again for so long is over, as when another node has done the work.
const FORGOTTEN: Duration = Duration::from_secs(120);
/// How much of an error goes with each heartbeat.
const TOLD_BYTES: usize = 300;

#[derive(Default)]
pub(crate) struct Links {
    pub outlets: Vec<Arc<Outlet>>,
    pub inlets: Vec<Arc<Inlet>>,
}

impl Links {
    pub fn all(&self) -> impl Iterator<Item = &LinkState> {
        let relays = self.outlets.iter().filter(|outlet| !outlet.endpoint.terms.replies_only);
        relays.map(|outlet| &outlet.state).chain(self.inlets.iter().map(|inlet| &inlet.state))
    }

    /// The URIs of the exclusive listeners.
    pub fn agents(&self) -> impl Iterator<Item = String> {
        self.inlets
            .iter()
            .filter(|inlet| inlet.is_exclusive)
            .map(|inlet| format!("{AGENT}{}", inlet.listener.name))
    }

    pub fn setbacks(&self) -> Vec<Setback> {
        let told = |(link, state): (usize, &LinkState)| {
            let (fault, mut why, lasted) = state.setback()?;
            why.truncate(why.floor_char_boundary(TOLD_BYTES));
            Some(Setback { link, fault: fault.id(), why, seconds: lasted.as_secs() / 10 * 10 })
        };
        self.all().enumerate().filter_map(told).collect()
    }

    pub fn hang_up(&self) {
        self.outlets.iter().for_each(|outlet| outlet.hang_up());
    }

    /// Waits until each listener has found, after this call, that its broker has nothing for it.
    pub async fn until_drained(&self) {
        let wishes = Vec::from_iter(self.inlets.iter().map(|inlet| (inlet, inlet.wish_drained())));
        for (inlet, wish) in wishes {
            while let found = inlet.drained.get()
                && found < wish
            {
                inlet.drained.other_than(&found).await;
            }
        }
    }
}

pub(crate) struct LinkState {
    pub link: Link,
    held: Mutex<Option<Held>>,
}

struct Held {
    fault: &'static Fault,
    why: String,
    since: Instant,
    failures: u32,
    next_try: Instant,
}

impl LinkState {
    pub(super) fn new(name: &str, listens: bool, endpoint: String) -> Self {
        Self { link: Link { name: name.into(), listens, endpoint }, held: Mutex::default() }
    }

    /// With how long it has lasted.
    pub fn setback(&self) -> Option<(&'static Fault, String, Duration)> {
        let held = lock(&self.held);
        let held = held.as_ref().filter(|held| held.next_try.elapsed() < FORGOTTEN)?;
        Some((held.fault, held.why.clone(), held.since.elapsed()))
    }

    /// How long until it may be tried again.
    pub(super) fn wait(&self) -> Duration {
        lock(&self.held).as_ref().map_or(Duration::ZERO, |held| held.next_try.duration_since(Instant::now()))
    }

    /// Reports a failure, and returns how long to wait. Failures that come together count as one.
    pub(super) fn failed(
        &self,
        context: &Context,
        fault: &'static Fault,
        why: String,
        asked: Option<Duration>,
    ) -> Duration {
        context.monitor.report(&self.link.name, &fault.error(format!("{} is held up: {why}", self.link)));
        let (now, held) = (Instant::now(), &mut *lock(&self.held));
        held.take_if(|held| held.next_try.elapsed() >= FORGOTTEN);
        let held =
            held.get_or_insert(Held { fault, why: String::new(), since: now, failures: 0, next_try: now });
        if held.next_try <= now {
            let wait = (FLOOR * (1 << held.failures)).min(context.wiring.settings.heartbeat * 3);
            (held.failures, held.next_try) =
                ((held.failures + 1).min(12), after(FLOOR.max(context.entropy.jitter(wait))));
        }
        (held.fault, held.why) = (fault, why);
        held.next_try = held.next_try.max(after(asked.unwrap_or_default().min(LONGEST_ASKED)));
        held.next_try - now
    }

    /// Ends the setback, unless another call has just had one.
    pub(super) fn works(&self) {
        if lock(&self.held).take_if(|held| held.next_try <= Instant::now()).is_some() {
            tracing::info!(target: "postroad", "{} works again", self.link);
        }
    }

    pub(super) fn forget(&self) {
        *lock(&self.held) = None;
    }
}
