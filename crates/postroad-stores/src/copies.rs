//! Turns letters into the rows that a store keeps: one for a send, one for each subscription for a publish.

use std::collections::{BTreeMap, BTreeSet};

use postroad_core::store::{Sent, Subscription};
use postroad_core::{Address, Destination, Envelope, Lane, Letter, MessageId, Timestamp};

/// One type that a live subscription takes.
#[derive(Clone, Debug)]
pub(crate) struct Binding {
    pub address: Address,
    pub rank: i64,
}

/// Gathers bindings, given by rank and with whether they are retired, into their subscriptions.
pub(crate) fn subscriptions(declared: impl IntoIterator<Item = (Address, bool)>) -> Vec<Subscription> {
    let mut found = BTreeMap::<String, Vec<(Address, bool)>>::new();
    for binding in declared {
        found.entry(binding.0.subscription.clone().unwrap_or_default()).or_default().push(binding);
    }
    let gather = |(name, bindings): (String, Vec<(Address, bool)>)| {
        let retired = bindings.iter().all(|(_, retired)| *retired);
        let queue = bindings.last().map(|(address, _)| address.queue.clone()).unwrap_or_default();
        let types =
            bindings.into_iter().filter(|(_, gone)| *gone == retired).map(|(address, _)| address.name);
        Subscription { name, queue, types: types.collect(), retired }
    };
    found.into_iter().map(gather).collect()
}

#[derive(Debug)]
pub(crate) struct NewRow<'a> {
    pub envelope: &'a Envelope,
    pub queue: &'a str,
    pub subscription: Option<&'a str>,
    pub name: &'a str,
    pub lane: Lane,
    pub key_lane: Option<Lane>,
    pub meta: Option<String>,
    /// Set for a timer.
    pub due: Option<Timestamp>,
    pub expires: Option<Timestamp>,
}

/// A letter with the places that it goes to.
pub(crate) struct Routed<'a> {
    pub letter: &'a Letter,
    to: Vec<(&'a str, Option<&'a str>, &'a str)>,
}

impl Routed<'_> {
    /// The id to remember. One that reaches nobody is not, so that publishing it again can.
    pub fn given_id(&self) -> Option<MessageId> {
        self.letter.remember.filter(|_| !self.to.is_empty()).map(|_| self.letter.envelope.id)
    }
}

pub(crate) fn published_names(letter: &Letter) -> impl Iterator<Item = &str> {
    let formerly = match &letter.to {
        Destination::Subscribers(formerly) => Some(formerly),
        Destination::Queue(_) | Destination::Copy { .. } => None,
    };
    formerly.into_iter().flat_map(|names| names.iter().chain([&letter.envelope.name])).map(String::as_str)
}

pub(crate) fn route<'a>(letter: &'a Letter, bindings: &'a [Binding]) -> Routed<'a> {
    let name = &letter.envelope.name;
    match &letter.to {
        Destination::Queue(queue) => return Routed { letter, to: vec![(queue, None, name)] },
        Destination::Copy { queue, subscription } => {
            return Routed { letter, to: vec![(queue, Some(subscription), name)] };
        }
        Destination::Subscribers(_) => {}
    }
    // A subscription that knows the message by several names gets one copy. The highest rank is the oldest
    // name in its latest declaration, which the builds before and after a rename both handle.
    let mut best = BTreeMap::<Option<&str>, &Binding>::new();
    for binding in bindings.iter().filter(|b| published_names(letter).any(|name| name == b.address.name)) {
        let known = best.entry(binding.address.subscription.as_deref()).or_insert(binding);
        if binding.rank > known.rank {
            *known = binding;
        }
    }
    let to = best.into_iter().map(|(subscription, b)| (&*b.address.queue, subscription, &*b.address.name));
    Routed { letter, to: to.collect() }
}

/// The rows for `routed`, and what to tell the sender. `unseen` has the given ids that are new.
pub(crate) fn rows<'a>(
    routed: &[Routed<'a>],
    mut unseen: BTreeSet<MessageId>,
    now: Timestamp,
) -> (Vec<NewRow<'a>>, Vec<Sent>) {
    let mut rows = Vec::with_capacity(routed.len());
    let mut sent = Vec::with_capacity(routed.len());
    for routed in routed {
        let Letter { envelope, due, expires, .. } = routed.letter;
        let duplicate = routed.given_id().is_some_and(|id| !unseen.remove(&id));
        let to = if duplicate { &[][..] } else { &routed.to };
        sent.push(Sent::new(envelope.id, duplicate, to.len()));
        rows.extend(to.iter().map(|&(queue, subscription, name)| {
            let (lane, key_lane) = Lane::of(envelope, queue, subscription, name);
            NewRow {
                envelope,
                queue,
                subscription,
                name,
                lane,
                key_lane,
                meta: envelope.meta.encode(),
                due: due.map(|due| due.from(now)).filter(|due| *due > now),
                expires: expires.map(|expires| expires.from(now)),
            }
        }));
    }
    (rows, sent)
}
