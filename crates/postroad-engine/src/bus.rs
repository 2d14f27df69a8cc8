//! Sending from outside a step: by itself, or inside the user's own transaction.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use postroad_core::store::{AnyConnection, Payload, Sent, SharedStore, Stored, Wake};
use postroad_core::{
    Counter, Destination, Error, Lane, Letter, MessageId, Metrics, Monitor, NodeId, Result, faults, scope,
};
use postroad_stores::StoreOptions;
use serde::de::DeserializeOwned;

use crate::context::Context;
use crate::replies::{PendingReply, decode_reply};
use crate::steps::{Class, Executed, execute};
use crate::wiring::Wiring;
use crate::{Advice, Delivery, Failure, LeaseGuard, Outgoing};

/// Sends messages. It is cheap to clone. Get one from [`Node::bus`](crate::Node::bus), or from [`Bus::connect`].
#[derive(Clone)]
pub struct Bus(pub(crate) Arc<Context>);

impl Bus {
    /// Connects a process that only sends. It runs no node, and can share a SQLite file with one.
    pub async fn connect(store: impl Into<StoreOptions>) -> Result<Self> {
        let (options, monitor) = (store.into(), Monitor::default());
        let store = postroad_stores::open(&options, &monitor).await?;
        let context = Context::new(store, monitor, Wiring::default());
        Ok(Self(Arc::new(Context { id_window: options.id_window(), ..context })))
    }

    /// Sends a message to its queue. When this returns, the message is stored.
    pub async fn send(&self, message: impl Into<Outgoing>) -> Result<Sent> {
        self.alone().send(message).await
    }

    /// Stores a copy of a message for every subscription to its type.
    pub async fn publish(&self, message: impl Into<Outgoing>) -> Result<Sent> {
        self.alone().publish(message).await
    }

    /// Sends all the messages, in order, or none.
    pub async fn send_all(&self, messages: impl IntoIterator<Item: Into<Outgoing>>) -> Result<Vec<Sent>> {
        self.alone().send_all(messages).await
    }

    /// Publishes all the messages, in order, or none.
    pub async fn publish_all(&self, messages: impl IntoIterator<Item: Into<Outgoing>>) -> Result<Vec<Sent>> {
        self.alone().publish_all(messages).await
    }

    /// Cancels a delayed message. Returns `false` if it has entered its queue already, or there is none.
    pub async fn cancel(&self, id: MessageId) -> Result<bool> {
        self.alone().cancel(id).await
    }

    /// Sends a message, and waits up to `timeout` for what its handler returns, on whichever node.
    pub async fn request<R: DeserializeOwned>(
        &self,
        message: impl Into<Outgoing>,
        timeout: Duration,
    ) -> Result<R> {
        self.alone().request(message).await?.wait(timeout).await
    }

    /// The same calls inside your own sqlx transaction: they count if it commits, and are never seen if not.
    pub fn within<'a>(&'a self, transaction: &'a mut impl Connection) -> Within<'a> {
        Within { context: &self.0, connection: Some(transaction.erased()) }
    }

    /// Runs this app's handler for a message now, in a step of its own, and returns its reply.
    ///
    /// The message is not stored: it takes no place in its key's order, its id is not remembered, and it is
    /// not retried. A failure goes to the caller.
    pub async fn invoke<R: DeserializeOwned>(&self, message: impl Into<Outgoing>) -> Result<R, Failure> {
        let context = &self.0;
        let refused = |error| Failure::found(error, Class::Permanent);
        let (route, delivery) = self.addressed(message.into()).map_err(refused)?;
        let Executed { effects, sent, reply } =
            execute(context, &route, &mut vec![delivery], NodeId(0), &[]).await?;
        let steps = [effects];
        let sent = match sent {
            None if !steps[0].is_bare() => context.store.commit(NodeId(0), &steps).await.map_err(refused)?,
            sent => sent.unwrap_or_default(),
        };
        context.committed(&steps, &sent);
        context.monitor.count(Counter::Handled, 1);
        decode_reply(reply.as_deref().unwrap_or(b"null")).map_err(refused)
    }

    /// Takes the app's lease of this name, unless it is held, here or on another node.
    ///
    /// It lasts until the guard is dropped, or the node's membership ends.
    pub async fn lease(&self, name: &str) -> Result<Option<LeaseGuard>> {
        crate::agents::request_lease(&self.0, name).await.inspect_err(|error| self.alone().count(error))
    }

    /// Lists the members of the app's families again now. Other nodes follow once this one finds a change.
    pub fn refresh_agents(&self) {
        self.0.agency.relist.notify_one();
    }

    /// How many nodes the app's leader says that there should be. There is none for a moment after an election.
    pub async fn advice(&self) -> Result<Option<Advice>> {
        let glance = self.0.store.glance(self.0.wiring.app_name()).await?;
        Ok(glance.nodes.into_iter().find_map(|node| serde_json::from_value(node.vitals.advice?).ok()))
    }

    /// The counters and gauges of this bus and its node.
    pub fn metrics(&self) -> Metrics {
        self.0.monitor.metrics()
    }

    /// Tells nodes of the last sends, and closes the connections. Without it they find them by polling.
    pub async fn close(self) {
        // A node's bus is closed by the node.
        if self.0.wiring.app.is_none() {
            self.0.store.close().await;
        }
    }

    #[doc(hidden)]
    pub fn store(&self) -> &SharedStore {
        &self.0.store
    }

    /// As [`Bus::within`], on the connection of a transaction that the store began.
    #[doc(hidden)]
    pub fn within_any<'a>(&'a self, connection: &'a mut AnyConnection) -> Within<'a> {
        Within { context: &self.0, connection: Some(connection) }
    }

    fn alone(&self) -> Within<'_> {
        Within { context: &self.0, connection: None }
    }

    /// Finds the handler for `invoke`, and dresses the message as if it had been stored.
    fn addressed(&self, message: Outgoing) -> Result<(Arc<crate::wiring::Route>, Delivery)> {
        if scope::current().is_some() {
            self.0.monitor.count_fault(faults::NESTED_WRITE, 1);
            return Err(
                faults::NESTED_WRITE.error("`invoke` cannot be called from a handler: use `step.send`")
            );
        }
        let Letter { mut envelope, to, due, .. } = message.seal(&self.0, false)?;
        if due.is_some() {
            return Err(
                faults::INVALID_MESSAGE.error("`invoke` runs a message now, so it cannot have a delay")
            );
        }
        let route = self.0.wiring.routes.iter().find(|route| {
            let address = &route.address;
            (address.name == envelope.name && address.subscription.is_none() && !route.instances)
                && matches!(&to, Destination::Queue(queue) if *queue == address.queue)
        });
        let route = route.ok_or_else(|| {
            faults::NOT_FOUND
                .error(format!("this process has no handler for {:?}: use `request`", envelope.name))
        })?;
        let (now, size) = (SystemTime::now().into(), envelope.body.len());
        let stored = Stored {
            lane: Lane::open(&route.address, envelope.priority),
            seq: 0,
            id: envelope.id,
            address: route.address.clone(),
            key: envelope.key,
            key_lane: None,
            tenant: envelope.tenant,
            sent_at: now,
            due: now,
            expires: None,
            held: false,
            ran: false,
            crashes: 0,
            alone: 0,
            size,
            payload: Some(Payload { body: envelope.body, ..Payload::default() }),
        };
        envelope.meta.wants_reply = true;
        let passed = self.0.wiring.passed_headers.clone();
        Ok((route.clone(), Delivery { meta: envelope.meta, passed, ..Delivery::new(stored) }))
    }
}

impl fmt::Debug for Bus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bus").field("app", &self.0.wiring.app).finish_non_exhaustive()
    }
}

/// A sqlx transaction or connection to the store's database.
pub trait Connection: sealed::Erase {}

impl<C: sealed::Erase> Connection for C {}

mod sealed {
    use super::AnyConnection;

    pub trait Erase {
        fn erased(&mut self) -> &mut AnyConnection;
    }

    impl<DB: sqlx::Database> Erase for sqlx::Transaction<'_, DB> {
        fn erased(&mut self) -> &mut AnyConnection {
            &mut **self
        }
    }

    #[cfg(feature = "postgres")]
    impl Erase for sqlx::PgConnection {
        fn erased(&mut self) -> &mut AnyConnection {
            self
        }
    }

    #[cfg(feature = "sqlite")]
    impl Erase for sqlx::SqliteConnection {
        fn erased(&mut self) -> &mut AnyConnection {
            self
        }
    }
}

/// A bus inside the user's transaction. See [`Bus::within`].
pub struct Within<'a> {
    context: &'a Arc<Context>,
    connection: Option<&'a mut AnyConnection>,
}

impl Within<'_> {
    pub async fn send(&mut self, message: impl Into<Outgoing>) -> Result<Sent> {
        self.post_one(message.into(), false).await
    }

    pub async fn publish(&mut self, message: impl Into<Outgoing>) -> Result<Sent> {
        self.post_one(message.into(), true).await
    }

    pub async fn send_all(&mut self, messages: impl IntoIterator<Item: Into<Outgoing>>) -> Result<Vec<Sent>> {
        let letters = self.seal(messages, false)?;
        self.post(&letters).await
    }

    pub async fn publish_all(
        &mut self,
        messages: impl IntoIterator<Item: Into<Outgoing>>,
    ) -> Result<Vec<Sent>> {
        let letters = self.seal(messages, true)?;
        self.post(&letters).await
    }

    /// Returns whether the message will be cancelled if the transaction commits. Until it ends, it does not fire.
    pub async fn cancel(&mut self, id: MessageId) -> Result<bool> {
        let cancelled = self.context.store.cancel(&[id], self.connection.as_deref_mut()).await;
        let cancelled = cancelled.inspect_err(|error| self.count(error))?;
        self.context.monitor.count(Counter::Cancelled, cancelled);
        Ok(cancelled > 0)
    }

    /// Sends a request. Wait for its reply after the commit, since nobody can see it before.
    pub async fn request<R: DeserializeOwned>(
        &mut self,
        message: impl Into<Outgoing>,
    ) -> Result<PendingReply<R>> {
        let mut message = message.into();
        message.meta.wants_reply = true;
        Ok(PendingReply::new(self.context, self.post_one(message, false).await?))
    }

    fn seal(&self, messages: impl IntoIterator<Item: Into<Outgoing>>, publish: bool) -> Result<Vec<Letter>> {
        messages.into_iter().map(|message| message.into().seal(self.context, publish)).collect()
    }

    async fn post_one(&mut self, message: Outgoing, publish: bool) -> Result<Sent> {
        let letter = message.seal(self.context, publish)?;
        let id = letter.envelope.id;
        Ok(self.post(&[letter]).await?.pop().unwrap_or(Sent::new(id, false, 0)))
    }

    async fn post(&mut self, letters: &[Letter]) -> Result<Vec<Sent>> {
        let sent = self.context.store.send(letters, self.connection.as_deref_mut()).await;
        let sent = sent.inspect_err(|error| self.count(error))?;
        self.context.count_sent(letters, &sent);
        if self.connection.is_none() {
            self.context.wake(Wake::of(letters));
        }
        Ok(sent)
    }

    fn count(&self, error: &Error) {
        self.context.monitor.count_fault(error.fault(), 1);
    }
}

impl fmt::Debug for Within<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Within")
    }
}
