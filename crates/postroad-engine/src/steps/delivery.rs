//! What is known about a message besides its content.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use postroad_core::groups::GroupCounts;
use postroad_core::store::{History, Payload, Stored};
use postroad_core::{Asker, CorrelationId, InstanceId, MessageId, Meta, Priority};
use postroad_keyring::Keys;

/// The envelope of a message that is being handled.
#[derive(Debug)]
pub struct Delivery {
    pub(crate) stored: Box<Stored>,
    pub(crate) meta: Meta,
    pub(crate) keys: Keys,
    /// The names of the headers that follow-ups inherit.
    pub(crate) passed: Option<Arc<[String]>>,
    /// The correlations that its instance has claimed in earlier runs of its step.
    pub(crate) claimed: Mutex<BTreeSet<CorrelationId>>,
    /// Its step parked or dropped it, and no logic saw it.
    pub(crate) passed_over: bool,
    /// It belongs in another store, and its step only passed it on.
    pub(crate) relayed: bool,
    /// For how long, if its queue's history is on.
    pub(crate) history_kept: Option<Duration>,
}

impl Delivery {
    pub(crate) fn new(stored: Stored) -> Self {
        let (meta, claimed) = Default::default();
        Self {
            stored: Box::new(stored),
            meta,
            keys: Keys::default(),
            passed: None,
            claimed,
            passed_over: false,
            relayed: false,
            history_kept: None,
        }
    }

    pub fn id(&self) -> MessageId {
        self.stored.id
    }

    /// The id that its sender chose, if it chose one.
    pub fn given_id(&self) -> Option<&str> {
        self.meta.given_id.as_deref()
    }

    /// The name of its type, as it is stored.
    pub fn name(&self) -> &str {
        &self.stored.address.name
    }

    pub fn queue(&self) -> &str {
        &self.stored.address.queue
    }

    /// The subscription that this copy of a published message is for.
    pub fn subscription(&self) -> Option<&str> {
        self.stored.address.subscription.as_deref()
    }

    pub fn key(&self) -> Option<&str> {
        self.stored.key.as_deref()
    }

    pub fn tenant(&self) -> Option<&str> {
        self.stored.tenant.as_deref()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.meta.headers.get(name).map(String::as_str)
    }

    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.meta.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The id of the first message in the chain that led to this one.
    pub fn conversation_id(&self) -> MessageId {
        self.meta.conversation.unwrap_or(self.id())
    }

    /// The id of the message whose step sent this one.
    pub fn causation_id(&self) -> Option<MessageId> {
        self.meta.causation
    }

    /// The saga or workflow that sent it, or the latest one in the chain that led to it.
    pub fn instance_id(&self) -> Option<InstanceId> {
        self.meta.instance.as_ref().map(|origin| origin.id)
    }

    /// For a message from a schedule, the time of its occurrence, however late it is handled.
    pub fn scheduled_for(&self) -> Option<SystemTime> {
        self.meta.occurrence.map(Into::into)
    }

    /// For an undo, the idempotency key that the handler of its call had.
    pub fn undoes(&self) -> Option<String> {
        self.meta.call.as_ref()?.undoes.map(|call| idempotency_key(call, None))
    }

    /// The group that it is a member of.
    pub fn group(&self) -> Option<&str> {
        self.meta.group.as_ref().map(|group| group.name.as_str())
    }

    /// For a message that [sealed](crate::Outgoing::seals) a group, how that group's members ended.
    pub fn group_counts(&self) -> Option<GroupCounts> {
        self.meta.counts.as_deref().copied()
    }

    pub fn priority(&self) -> Priority {
        self.stored.lane.priority()
    }

    pub fn content_type(&self) -> &str {
        self.meta.content_type()
    }

    /// The bytes that were sent, with what is encrypted as it is stored.
    pub fn body(&self) -> &[u8] {
        self.stored.payload.as_ref().map_or(&[], |payload| &payload.body)
    }

    /// By the store's clock.
    pub fn sent_at(&self) -> SystemTime {
        self.stored.sent_at.into()
    }

    pub fn expires_at(&self) -> Option<SystemTime> {
        self.stored.expires.map(Into::into)
    }

    /// Which attempt this is, from 1. Snoozes, crashes and outages do not count.
    pub fn attempt(&self) -> u32 {
        self.history().attempts.saturating_add(1)
    }

    /// Whether a handler may have begun on this message before, and so had effects outside the database.
    /// After a crash it errs on the side of `true`.
    pub fn may_have_run(&self) -> bool {
        self.stored.ran || self.stored.crashes > 0
    }

    /// A UUID to give to outside systems so that they act once. It is the same through retries, recovery
    /// and replay, and differs between the subscribers of one message.
    pub fn idempotency_key(&self) -> String {
        idempotency_key(self.id(), self.subscription())
    }

    /// Its keys anew, to be filled in.
    pub(crate) fn want_keys(&mut self) -> &mut Keys {
        self.keys = Keys::of(self.tenant(), self.body());
        &mut self.keys
    }

    /// Whoever waits for its end.
    pub(crate) fn asker(&self) -> Option<Asker> {
        Asker::of(self.id(), &self.meta, self.tenant())
    }

    pub(crate) fn history(&self) -> &History {
        const NONE: &History = &History { attempts: 0, errors: None };
        self.stored.payload.as_ref().map_or(NONE, |Payload { history, .. }| history)
    }

    pub(crate) fn passed_headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers().filter(|(name, _)| {
            self.passed.iter().flat_map(|names| names.iter()).any(|passed| passed == name)
        })
    }
}

fn idempotency_key(id: MessageId, subscription: Option<&str>) -> String {
    MessageId::derive(&["step", &id.to_string(), subscription.unwrap_or("")]).to_string()
}
