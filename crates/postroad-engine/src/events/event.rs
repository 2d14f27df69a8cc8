//! An event as its readers see it.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use postroad_core::events::StoredEvent;
use postroad_core::{Error, MessageId, Meta, Result, faults};
use postroad_keyring::Keys;

use super::Upcasters;
use crate::Message;
use crate::context::Context;
use crate::keyring::unreadable;

/// An event in a stream, with its envelope. [`Event::decode`] gives its content.
#[derive(Clone)]
pub struct Event {
    pub(crate) stored: StoredEvent,
    /// Its reader has applied it before.
    pub(crate) replay: bool,
    /// They are yet to be filled in when it is made.
    pub(crate) keys: Keys,
    meta: OnceLock<Box<Meta>>,
    upcasters: Arc<Upcasters>,
}

impl Event {
    pub(crate) fn new(context: &Context, stored: StoredEvent) -> Self {
        Self {
            keys: Keys::of(stored.stream.tenant.as_deref(), &stored.fact.body),
            stored,
            replay: false,
            meta: OnceLock::new(),
            upcasters: context.wiring.events.upcasters.clone(),
        }
    }

    pub fn id(&self) -> MessageId {
        self.stored.fact.id
    }

    /// The id that its appender chose, if it chose one.
    pub fn given_id(&self) -> Option<&str> {
        self.meta().given_id.as_deref()
    }

    /// The name of its type, as it is stored.
    pub fn name(&self) -> &str {
        &self.stored.fact.name
    }

    pub fn stream(&self) -> &str {
        &self.stored.stream.name
    }

    pub fn tenant(&self) -> Option<&str> {
        self.stored.stream.tenant.as_deref()
    }

    /// Its place in its stream, from 1.
    pub fn version(&self) -> u64 {
        self.stored.version
    }

    /// Its place among all the events of its store, from 1. It is given after the commit, so an inline projection
    /// sees none, and a reader of one stream may not.
    pub fn position(&self) -> Option<u64> {
        self.stored.position
    }

    /// When it was appended, by the store's clock. It is never before that of an earlier event of its stream.
    pub fn at(&self) -> SystemTime {
        self.stored.at.into()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.meta().headers.get(name).map(String::as_str)
    }

    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.meta().headers.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The id of the first message in the chain that led to it.
    pub fn conversation_id(&self) -> MessageId {
        self.meta().conversation.unwrap_or(self.id())
    }

    /// The id of the message whose step appended it.
    pub fn causation_id(&self) -> Option<MessageId> {
        self.meta().causation
    }

    pub fn content_type(&self) -> &str {
        // Most envelopes are never looked at.
        let is_plain = self.stored.fact.meta.as_ref().is_none_or(|meta| !meta.contains("content_type"));
        if is_plain { Meta::JSON } else { self.meta().content_type() }
    }

    /// The bytes that were appended, with what is encrypted as it is stored.
    pub fn body(&self) -> &[u8] {
        &self.stored.fact.body
    }

    /// Its content, through the app's upcasters, or `None` if it is of another type.
    pub fn decode<M: Message>(&self) -> Result<Option<M>> {
        let decoded =
            self.upcasters.decode(&self.keys, self.name(), self.body(), self.content_type()).transpose();
        decoded.map_err(|error| {
            let what = self.unreadable(format!("is not a valid {:?}", M::NAME));
            unreadable(faults::EVENT_UNREADABLE, what.message(), &error)
        })
    }

    /// The same, where its type is known.
    pub(crate) fn content<M: Message>(&self) -> Result<M> {
        self.decode()?.ok_or_else(|| self.unreadable(format!("is no {:?}", M::NAME)))
    }

    /// Whether it is wholly encrypted, and its subject has been erased.
    pub(crate) fn is_erased(&self) -> bool {
        self.keys.erased(self.body()).is_some()
    }

    /// Its type's name, and each that it can be upcast to.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.upcasters.chain(self.name())
    }

    pub(crate) fn meta(&self) -> &Meta {
        self.meta.get_or_init(|| Box::new(Meta::decode(self.stored.fact.meta.as_deref()).unwrap_or_default()))
    }

    pub(super) fn unreadable(&self, why: impl fmt::Display) -> Error {
        let (name, version, stream) = (self.name(), self.version(), self.stream());
        faults::EVENT_UNREADABLE
            .error(format!("the {name:?} at version {version} of the stream {stream:?} {why}"))
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut event = f.debug_struct("Event");
        event
            .field("type", &self.name())
            .field("stream", &self.stream())
            .field("version", &self.version())
            .finish()
    }
}
