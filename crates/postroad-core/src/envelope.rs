//! A message with all that travels with it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::groups::{GroupCounts, Membership};
use crate::{InstanceId, Lookup, MessageId, Timestamp, Trace};

/// Which of a queue's keyless messages start first. Keyed messages keep their order, so they have none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    Lowest,
    Low,
    #[default]
    Normal,
    High,
    Highest,
}

impl Priority {
    #[doc(hidden)]
    pub const ALL: [Self; 5] = [Self::Lowest, Self::Low, Self::Normal, Self::High, Self::Highest];

    /// The stored number, with room between the levels.
    pub(crate) fn rank(self) -> i64 {
        (self as i64 + 2) * 16
    }
}

/// What a stored message needs in order to run: a handler for its type, on its queue, for its subscription.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address {
    pub queue: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subscription: Option<String>,
    #[serde(rename = "type")]
    pub name: String,
}

impl Address {
    /// In a handler's address, it stands for every type and subscription of the queue.
    pub const ANY: &str = "(any)";

    /// Whether a handler at this address takes a message at `other`.
    pub fn takes(&self, other: &Self) -> bool {
        self == other || self.name == Self::ANY && self.queue == other.queue
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on queue {:?}", self.name, self.queue)?;
        self.subscription.as_ref().map_or(Ok(()), |name| write!(f, " for subscription {name:?}"))
    }
}

/// The parts of an envelope that no store looks into. They are stored as one JSON object, and the stored
/// text is never rewritten, so fields that a newer build adds survive an older one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Meta {
    /// The id that the sender chose.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub given_id: Option<String>,
    /// The first message of the chain; absent in that one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conversation: Option<MessageId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub causation: Option<MessageId>,
    /// Absent for JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub wants_reply: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    /// The instance that sent it, or the latest one in the chain that led to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance: Option<Origin>,
    /// Present if `instance` sent it as a call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<CallTerms>,
    /// The instance that it is addressed to, of the definition whose queue it is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<Lookup>,
    /// The name of the instance's timer that it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timer: Option<String>,
    /// The time that a schedule sent it for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub occurrence: Option<Timestamp>,
    /// Read it with [`Meta::trace_context`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace: Option<Box<Trace>>,
    /// The group that it is a member of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<Box<Membership>>,
    /// A member sent it after that group had ended, so it is not counted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub late: bool,
    /// The group that it seals, and whose end it waits for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seals: Option<Box<Membership>>,
    /// How that group ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counts: Option<Box<GroupCounts>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unique: Option<Box<Unique>>,
    /// For how many seconds its reply is kept, if its sender has said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<u32>,
    /// Where its reply goes, if it came from a broker and wants one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub return_to: Option<Box<ReturnAddress>>,
    /// The group of the message whose step sends it.
    #[serde(skip)]
    pub senders_group: Option<Box<Membership>>,
    /// The stored text that stands for all of this, in a message that is passed on to another store.
    #[serde(skip)]
    pub verbatim: Option<String>,
}

/// How a reply gets back to a caller beyond a broker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReturnAddress {
    /// The queue that is relayed to that broker.
    pub queue: String,
    pub address: String,
    /// What the caller knows its request by.
    pub request: String,
    /// What else its format sends back.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub echo: BTreeMap<String, String>,
}

/// What makes a message one with a twin that waits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Unique {
    pub value: String,
    /// It gives its twin its body and its headers.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub latest: bool,
    /// It puts a delayed twin off to its own time, but to no later than this long after that was sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longest: Option<Duration>,
}

impl Unique {
    /// What twins have in common.
    pub fn id(&self, queue: &str, name: &str, tenant: Option<&str>, key: Option<&str>) -> MessageId {
        MessageId::derive(&["unique", queue, name, tenant.unwrap_or(""), key.unwrap_or(""), &self.value])
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub definition: String,
    pub id: InstanceId,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallTerms {
    /// The call that this one undoes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undoes: Option<MessageId>,
    /// Nothing rests on its staying dead, so its dead letter may be replayed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub replayable: bool,
}

impl Meta {
    pub const JSON: &str = "application/json";

    pub fn encode(&self) -> Option<String> {
        let written = || (*self != Self::default()).then(|| serde_json::to_string(self).unwrap_or_default());
        self.verbatim.clone().or_else(written)
    }

    pub fn decode(stored: Option<&str>) -> Result<Self, serde_json::Error> {
        stored.map_or_else(|| Ok(Self::default()), serde_json::from_str)
    }

    /// A stored envelope that seals a group, with that group's counts put in.
    pub fn with_counts(stored: &str, counts: GroupCounts) -> String {
        let counts = serde_json::to_string(&counts).unwrap_or_default();
        stored.replacen('{', &format!("{{\"counts\":{counts},"), 1)
    }

    pub fn content_type(&self) -> &str {
        self.content_type.as_deref().unwrap_or(Self::JSON)
    }
}

/// A message as its sender wrote it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub id: MessageId,
    pub name: String,
    pub key: Option<String>,
    pub tenant: Option<String>,
    pub priority: Priority,
    pub meta: Meta,
    pub body: Vec<u8>,
}

/// It is a stored format, in a message that is being relayed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Destination {
    Queue(String),
    /// Every subscription to the message's name, or to one of these former names.
    Subscribers(Vec<String>),
    /// One subscription's copy, which was made in another store.
    Copy {
        queue: String,
        subscription: String,
    },
}

/// A time to come, by the store's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Due {
    After(Duration),
    At(Timestamp),
}

impl Due {
    pub fn from(self, now: Timestamp) -> Timestamp {
        match self {
            Self::After(delay) => now.plus(delay),
            Self::At(time) => time,
        }
    }
}

/// An envelope on its way into a store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Letter {
    pub envelope: Envelope,
    pub to: Destination,
    pub due: Option<Due>,
    pub expires: Option<Due>,
    /// For an id that the sender chose: how long it stays seen.
    pub remember: Option<Duration>,
}

impl Letter {
    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        let headers = self.envelope.meta.headers.iter().map(|(name, value)| name.len() + value.len());
        256 + self.envelope.body.len() + headers.sum::<usize>()
    }
}
