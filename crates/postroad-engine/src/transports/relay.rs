//! Describing a relay.

use std::sync::Arc;
use std::time::Duration;

use postroad_core::{Address, limits};

use super::outlet::Outlet;
use super::shipping::Ship;
use crate::wiring::{Route, Wiring};
use crate::{Endpoint, Listener, Policy};

/// Takes messages from the store to an [`Endpoint`], in the order of their keys, and removes each once that has
/// confirmed it.
///
/// ```
/// use postroad::{App, Relay};
///
/// let app = App::new("shop")
///     .relay(Relay::queue("billing", "amqp://broker?queue=billing"))
///     .relay(Relay::subscription("feed", ["order-placed"], "kafka://broker:9092?topic=orders"));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Relay {
    name: String,
    /// Present for a subscription.
    types: Option<Vec<String>>,
    endpoint: Endpoint,
    replies: Option<Endpoint>,
    reply_timeout: Duration,
    policy: Option<Policy>,
}

impl Relay {
    /// How many batches each node has on their way at once, unless the app says otherwise.
    const CONCURRENCY: usize = 4;

    /// For all that is sent to a queue, whatever its type.
    pub fn queue(queue: impl Into<String>, to: impl Into<Endpoint>) -> Self {
        let (name, endpoint, reply_timeout) = (queue.into(), to.into(), Duration::from_secs(15 * 60));
        Self { name, types: None, endpoint, replies: None, reply_timeout, policy: None }
    }

    /// For a copy of every published message of these types, under the durable subscription `app/name`.
    pub fn subscription(
        name: impl Into<String>,
        types: impl IntoIterator<Item: Into<String>>,
        to: impl Into<Endpoint>,
    ) -> Self {
        Self { types: Some(types.into_iter().map(Into::into).collect()), ..Self::queue(name, to) }
    }

    /// Where the other side is to answer requests and calls: a queue of this relay's own on the same broker. It has the
    /// relay's format unless it is given another.
    ///
    /// Without one, the reply is a webhook's response, or `null` once a broker has confirmed the message.
    pub fn replies(self, at: impl Into<Endpoint>) -> Self {
        Self { replies: Some(at.into()), ..self }
    }

    /// How long after the broker's confirmation a request with no reply has failed. 15 minutes by default.
    pub fn reply_timeout(self, reply_timeout: Duration) -> Self {
        Self { reply_timeout, ..self }
    }

    /// For the messages that the other side fails one by one, and for the size of a batch. By default, the app's.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy: Some(policy), ..self }
    }

    pub(crate) fn queue_in(&self, app: &str) -> String {
        if self.types.is_some() { format!("{app}/{}", self.name) } else { self.name.clone() }
    }

    pub(crate) fn wire(&self, wiring: &mut Wiring, policy: Policy) -> Result<(), String> {
        let (queue, policy) = (self.queue_in(wiring.app_name()), self.policy.unwrap_or(policy));
        limits::check_name("its name", &self.name).map_err(|error| error.message().to_owned())?;
        policy.mistake().map_or(Ok(()), Err)?;
        if self.types.as_ref().is_some_and(Vec::is_empty) {
            return Err("a subscription needs at least one type".into());
        }
        let endpoint = self.endpoint.open(&format!("{}/{}", wiring.app_name(), self.name), false)?;
        let replies =
            self.replies.clone().map(|at| self.listen_for_replies(at, wiring, policy)).transpose()?;
        let outlet = Outlet::new(&queue, endpoint, replies.map(|address| (address, self.reply_timeout)));
        let address = |name| Address {
            queue: queue.clone(),
            subscription: self.types.as_ref().map(|_| queue.clone()),
            name,
        };
        let names = self.types.clone().unwrap_or_else(|| vec![Address::ANY.into()]);
        add(wiring, outlet, names.into_iter().map(address), policy);
        Ok(())
    }

    /// Returns the address that they are to be sent to.
    fn listen_for_replies(
        &self,
        mut at: Endpoint,
        wiring: &mut Wiring,
        policy: Policy,
    ) -> Result<String, String> {
        if at.format == Default::default() {
            at.format = self.endpoint.format.clone();
        }
        let address = at.transport(true).map_err(|why| format!("for its replies, {why}"))?.address();
        let address = address.filter(|_| self.endpoint.format.has_replies());
        let address = address.ok_or("its format or its transport has no way to ask for replies")?;
        Listener::new(format!("{}.replies", self.name), at).wire(wiring, policy).map(|()| address)
    }
}

/// Has an outlet take the messages at these addresses.
pub(super) fn add(
    wiring: &mut Wiring,
    outlet: Arc<Outlet>,
    addresses: impl IntoIterator<Item = Address>,
    policy: Policy,
) {
    let call = Arc::new(Ship(outlet.clone()));
    for address in addresses {
        wiring.concurrency.entry(address.queue.clone()).or_insert(Relay::CONCURRENCY);
        let ancillary = wiring.homes.get(&address.queue).copied();
        let route = Route::internal(address, call.clone(), policy);
        wiring.routes.push(Arc::new(Route { relays: true, ancillary, ..route }));
    }
    wiring.links.outlets.push(outlet);
}
