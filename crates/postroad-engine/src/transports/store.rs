//! A queue of another Postroad store, as a transport. Receiving from it runs a node there, which relays that queue.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use postroad_brokers::formats::Role;
use postroad_brokers::{
    Binding, Format, Frame, Handoff, Receiver, Sender, Settlement, Shipped, Terms, Transport, Trouble,
    TroubleKind,
};
use postroad_core::store::StoreKind;
use postroad_core::{Destination, Error, faults, limits, lock};
use postroad_stores::StoreOptions;

use super::arrivals::unsealed;
use crate::context::Context;
use crate::{App, Bus, Endpoint, Node, Outgoing, Relay};

pub(super) struct OtherStore {
    pub options: StoreOptions,
    pub queue: String,
}

impl OtherStore {
    /// `None` if it is no store's URL.
    pub fn of(url: &str) -> Option<Result<Self, String>> {
        let options = StoreOptions::new(url);
        options.kind().ok().filter(|kind| *kind != StoreKind::Memory)?;
        let (base, mut parameters) = options.parts();
        let queue = parameters.extract_if(.., |(name, _)| name == "queue").last().map(|(_, queue)| queue);
        let queue = queue.filter(|queue| limits::check_name("", queue).is_ok());
        let options = options.at(base, &parameters).max_connections(8);
        Some(queue.map(|queue| Self { options, queue }).ok_or("it names no queue: add ?queue=NAME".into()))
    }

    fn options(&self, terms: &Terms) -> StoreOptions {
        if terms.declare { self.options.clone() } else { self.options.clone().migrate(false) }
    }
}

#[async_trait]
impl Transport for OtherStore {
    fn describe(&self) -> String {
        format!("the queue {:?} of {}", self.queue, self.options)
    }

    async fn sender(&self, terms: &Terms) -> Result<Box<dyn Sender>, Trouble> {
        Ok(Box::new(Inbox { bus: Bus::connect(self.options(terms)).await?, queue: self.queue.clone() }))
    }

    async fn receiver(&self, terms: &Terms) -> Result<Box<dyn Receiver>, Trouble> {
        let handoff = Handoff::default();
        let relay =
            Relay::queue(&self.queue, Endpoint::custom(Offers(handoff.clone())).timeout(terms.timeout));
        let app = App::new(&terms.name).relay(relay).drain_timeout(Duration::from_secs(1));
        let frames = handoff.receiver(())?;
        Ok(Box::new(Outbox { frames, node: app.start(self.options(terms)).await? }))
    }

    fn binding(&self) -> Binding {
        Binding::Store
    }

    fn address(&self) -> Option<String> {
        Some(self.queue.clone())
    }
}

struct Inbox {
    bus: Bus,
    queue: String,
}

impl Inbox {
    async fn store(&self, frames: &[&Frame]) -> Result<(), Trouble> {
        let message = |frame: &&Frame| {
            let mut post = Format::postroad().read(frame, Binding::Store)?;
            let name = post.name.take().unwrap_or_default();
            let replies = if let Role::Request(to) = &post.role { Some(to.address.clone()) } else { None };
            unsealed(post, name, Destination::Queue(self.queue.clone()), replies.as_deref())
                .map(Outgoing::unsealed)
        };
        let messages = frames.iter().map(message).collect::<Result<Vec<_>, _>>().map_err(Trouble::refused)?;
        self.bus.send_all(messages).await.map(drop).map_err(|error: Error| {
            let is_the_tenants =
                crate::Unsent::of(&error).is_some_and(|unsent| !unsent.includes_main_store());
            let kind = match error.is_transient() {
                _ if error.is(faults::TENANT_DISABLED) => TroubleKind::PutBack,
                true if is_the_tenants => TroubleKind::PutBack,
                true => TroubleKind::Away,
                false if error.is(faults::STORE_REFUSED) => TroubleKind::Failed,
                false => TroubleKind::Refused,
            };
            Trouble::new(kind, error)
        })
    }
}

#[async_trait]
impl Sender for Inbox {
    async fn send(&self, frames: &[&Frame]) -> Vec<Shipped> {
        match self.store(frames).await {
            Ok(()) => vec![Ok(None); frames.len()],
            // Any one of them may be at fault, and a limit may be smaller than a batch.
            Err(trouble) if frames.len() > 1 && trouble.kind != TroubleKind::PutBack => {
                let (mut results, mut stopped) = (Vec::new(), BTreeSet::new());
                for frame in frames {
                    let result = match frame.key.as_ref().is_some_and(|key| stopped.contains(key)) {
                        true => Err(Trouble::failed("an earlier message of its key has failed")),
                        false => self.store(&[frame]).await.map(|()| None),
                    };
                    stopped.extend(frame.key.as_ref().filter(|_| result.is_err()));
                    results.push(result.clone());
                    if result.as_ref().is_err_and(|trouble| trouble.kind == TroubleKind::Away) {
                        results.resize(frames.len(), result);
                        break;
                    }
                }
                results
            }
            Err(trouble) => vec![Err(trouble); frames.len()],
        }
    }

    fn keeps_order(&self) -> bool {
        true
    }
}

/// Where the node in the other store relays to.
#[derive(Clone)]
struct Offers(Handoff);

#[async_trait]
impl Transport for Offers {
    fn describe(&self) -> String {
        "a listener in another store".into()
    }

    async fn sender(&self, _: &Terms) -> Result<Box<dyn Sender>, Trouble> {
        Ok(Box::new(self.clone()))
    }

    async fn receiver(&self, _: &Terms) -> Result<Box<dyn Receiver>, Trouble> {
        Err("it only sends".into())
    }
}

#[async_trait]
impl Sender for Offers {
    async fn send(&self, frames: &[&Frame]) -> Vec<Shipped> {
        let offers = Vec::from_iter(frames.iter().map(|frame| self.0.offer((*frame).clone())));
        let result = |settlement| match settlement {
            Some(Settlement::Stored) => Ok(None),
            Some(_) => Err(Trouble::new(TroubleKind::PutBack, "its tenant's store is braked")),
            None => Err("the listener has stopped".into()),
        };
        join_all(offers).await.into_iter().map(result).collect()
    }
}

struct Outbox {
    frames: Box<dyn Receiver>,
    node: Node,
}

#[async_trait]
impl Receiver for Outbox {
    async fn receive(&mut self, most: usize, wait: Duration) -> Result<Vec<Frame>, Trouble> {
        tokio::select! {
            biased;
            frames = self.frames.receive(most, wait) => frames,
            stopped = self.node.stopped() => Err(stopped.err().map_or("its node has stopped".into(), Trouble::from)),
        }
    }

    async fn settle(&mut self, settlements: &[Settlement]) -> Result<(), Trouble> {
        self.frames.settle(settlements).await
    }

    fn puts_back(&self) -> bool {
        true
    }

    async fn is_drained(&mut self) -> Result<bool, Trouble> {
        let (context, busy) = (&self.node.bus().0, &AtomicBool::new(false));
        let rules = &lock(&context.paused).clone();
        let look = |there: Arc<Context>| async move {
            let outlook = there.own_outlook(rules).await?;
            busy.fetch_or(outlook.busy || outlook.retrying, Relaxed);
            Ok(())
        };
        context.in_every_store(look).await?;
        Ok(!busy.load(Relaxed))
    }
}
