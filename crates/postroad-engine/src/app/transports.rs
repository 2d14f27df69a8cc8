//! The parts of an app that concern brokers.

use std::collections::BTreeSet;
use std::sync::Arc;

use postroad_core::limits;

use super::App;
use crate::wiring::Wiring;
use crate::{Listener, Relay};

impl App {
    /// Takes the messages of a queue or a subscription to a broker, a webhook or another store.
    pub fn relay(mut self, relay: Relay) -> Self {
        self.relays.push(relay);
        self
    }

    /// Takes messages in from a broker, over HTTP or from another store.
    pub fn listen(mut self, listener: Listener) -> Self {
        self.listeners.push(listener);
        self
    }

    /// Adds the links and their routes, and returns their mistakes.
    pub(super) fn link(&self, wiring: &mut Wiring) -> Vec<String> {
        let mut found = Vec::new();
        let mut taken = BTreeSet::from_iter(wiring.routes.iter().map(|route| route.address.queue.clone()));
        for relay in &self.relays {
            let queue = relay.queue_in(&self.name);
            let wired = match taken.insert(queue.clone()) {
                true => relay.wire(wiring, self.default_policy),
                false => Err("its queue has handlers or another relay: give it one of its own".into()),
            };
            found.extend(wired.err().map(|why| format!("the relay of {queue:?} is wrong: {why}")));
        }
        for listener @ Listener { name, .. } in &self.listeners {
            let is_named = limits::check_name("", name).is_ok() && !name.contains('/');
            let wired = match is_named && taken.insert(format!("{}/{name}", self.name)) {
                true => listener.wire(wiring, self.default_policy),
                false => {
                    Err("it needs a name with no slash, which no listener, subscription or definition has"
                        .into())
                }
            };
            found.extend(wired.err().map(|why| format!("the listener {name:?} is wrong: {why}")));
        }
        if wiring.links.outlets.iter().any(|outlet| outlet.replies.is_some()) {
            wiring.routes.push(Arc::new(crate::transports::answers::route(&self.name, self.default_policy)));
        }
        found
    }
}
