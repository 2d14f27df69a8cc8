//! Describing a listener.

use std::sync::Arc;

use postroad_core::{Address, Answer, limits};

use super::arrivals::{FRAME, Reread};
use super::listening::Inlet;
use super::outlet::Outlet;
use crate::wiring::{Route, Wiring};
use crate::{Endpoint, Policy};

/// Takes messages from an [`Endpoint`] into the store, once each, and only then acknowledges them.
///
/// By default a message goes to the queue on which the app handles its type, or is published if the app only
/// subscribes to that.
///
/// ```
/// use postroad::{App, Listener};
///
/// let app = App::new("billing").listen(Listener::new("orders", "amqp://broker?queue=billing").exclusive());
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Listener {
    pub(crate) name: String,
    endpoint: Endpoint,
    pub(super) target: Target,
    pub(super) default_type: Option<String>,
    pub(super) key_field: Option<String>,
    pub(super) tenant: Option<String>,
    exclusive: bool,
    pub(super) through_main_store: bool,
    pub(super) for_this_store: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Target {
    ByType,
    Queue(String),
    Subscribers,
}

impl Listener {
    /// Duplicates are known under the name `app/name`, which also names its consumer group. So keep it.
    pub fn new(name: impl Into<String>, from: impl Into<Endpoint>) -> Self {
        let (default_type, key_field, tenant, exclusive, through_main_store, for_this_store) =
            Default::default();
        let (name, endpoint, target) = (name.into(), from.into(), Target::ByType);
        Self {
            name,
            endpoint,
            target,
            default_type,
            key_field,
            tenant,
            exclusive,
            through_main_store,
            for_this_store,
        }
    }

    /// Sends every message to this queue.
    pub fn queue(self, queue: impl Into<String>) -> Self {
        Self { target: Target::Queue(queue.into()), ..self }
    }

    /// Publishes every message, to each subscription to its type.
    pub fn publish(self) -> Self {
        Self { target: Target::Subscribers, ..self }
    }

    /// The type of a message that names none. Without one, that is a dead letter.
    pub fn default_type(self, name: impl Into<String>) -> Self {
        Self { default_type: Some(name.into()), ..self }
    }

    /// For a message that comes with no key: the field of its JSON body that is its key.
    pub fn key_field(self, field: impl Into<String>) -> Self {
        Self { key_field: Some(field.into()), ..self }
    }

    /// Gives every message this tenant, whichever it names.
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        Self { tenant: Some(tenant.into()), ..self }
    }

    /// Runs it on one node at a time, as the agent `listener://NAME`. On most brokers order needs that.
    pub fn exclusive(self) -> Self {
        Self { exclusive: true, ..self }
    }

    /// Stores every message in the main store, from which nodes pass it on to its tenant's. Nothing then goes back to
    /// the broker, and order holds through any outage of a tenant's store.
    pub fn through_main_store(self) -> Self {
        Self { through_main_store: true, ..self }
    }

    /// Adds its store's mark to the name of its consumer group, which a listener in another store then cannot share.
    #[doc(hidden)]
    pub fn for_this_store(self) -> Self {
        Self { for_this_store: true, ..self }
    }

    pub(crate) fn wire(&self, wiring: &mut Wiring, policy: Policy) -> Result<(), String> {
        let queue = if let Target::Queue(queue) = &self.target { Some(queue) } else { None };
        (queue.iter().try_for_each(|queue| limits::check_name("its queue", queue)))
            .and(self.default_type.iter().try_for_each(|name| limits::check_name("its type", name)))
            .and(self.tenant.iter().try_for_each(|tenant| limits::check_text("its tenant", tenant)))
            .map_err(|error| error.message().to_owned())?;
        // Its own queue has the replies that it sends back, and what it could not read.
        let own = format!("{}/{}", wiring.app_name(), self.name);
        let address = |name: &str| Address { queue: own.clone(), subscription: None, name: name.into() };
        let endpoint = self.endpoint.open(&own, true)?;
        let answers = endpoint.format.has_replies() && endpoint.transport.address().is_some();
        if answers {
            let mut back = endpoint.clone();
            back.terms.replies_only = true;
            super::relay::add(wiring, Outlet::new(&own, back, None), [address(Answer::NAME)], policy);
        }
        let is_exclusive = self.exclusive || endpoint.transport.is_exclusive();
        let inlet = Inlet::new(self.clone(), &own, endpoint, (is_exclusive, answers));
        let route = Route::internal(address(FRAME), Arc::new(Reread(inlet.clone())), policy);
        wiring.routes.push(Arc::new(Route { batch: false, ..route }));
        wiring.links.inlets.push(inlet);
        Ok(())
    }
}
