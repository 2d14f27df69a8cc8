//! The notice that is published for each dead letter.

use std::collections::BTreeMap;

use postroad_core::store::History;
use postroad_core::{DEAD_LETTERED, MessageId};
use postroad_keyring::Keys;
use serde::{Deserialize, Serialize};

use crate::instances::Content;
use crate::{Delivery, Json, Message};

/// A larger body is left out.
const BODY_BYTES: usize = 1 << 20;

/// Published in the commit that makes a dead letter, for its tenant. Subscribe to it to hear of all those of a store.
///
/// A notice that is itself dead-lettered has none.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeadLettered {
    pub id: MessageId,
    /// The name of its type.
    #[serde(rename = "type")]
    pub name: String,
    pub queue: String,
    pub subscription: Option<String>,
    pub key: Option<String>,
    pub group: Option<String>,
    pub headers: BTreeMap<String, String>,
    pub attempts: u32,
    /// The id of the fault that ended its last attempt, and that attempt's error.
    pub fault: u32,
    pub error: String,
    content: Option<Content>,
    #[serde(skip, default = "Keys::current")]
    keys: Keys,
}

impl Message for DeadLettered {
    const NAME: &'static str = DEAD_LETTERED;
    type Codec = Json;
}

impl DeadLettered {
    pub(crate) fn of(delivery: &Delivery, history: &History) -> Self {
        let (fault, error) = history.errors().pop().map(|last| (last.fault, last.error)).unwrap_or_default();
        // As JSON it would be nested more deeply than a message may be.
        let nests = || Json::check_depth(&[b"[[[", delivery.body()].concat()).is_ok();
        let content = || match nests() {
            true => Content::new(delivery.name(), delivery.content_type(), delivery.body()),
            false => Content::opaque(delivery.name(), delivery.content_type(), delivery.body()),
        };
        Self {
            id: delivery.id(),
            name: delivery.name().into(),
            queue: delivery.queue().into(),
            subscription: delivery.subscription().map(Into::into),
            key: delivery.key().map(Into::into),
            group: delivery.group().map(Into::into),
            headers: delivery.meta.headers.clone(),
            attempts: history.attempts,
            fault,
            error,
            content: (delivery.body().len() <= BODY_BYTES).then(content),
            keys: Keys::default(),
        }
    }

    /// The dead message, if it is an `M`, can be read, and is no larger than 1 MiB.
    pub fn message<M: Message>(&self) -> Option<M> {
        let is_one = M::NAME == self.name || M::FORMERLY.contains(&self.name.as_str());
        let content = self.content.as_ref().filter(|_| is_one)?;
        self.keys.enter(|| content.decode().ok()).0
    }

    /// Its bytes as they are stored, if they are no more than 1 MiB.
    pub fn body(&self) -> Option<Vec<u8>> {
        self.content.as_ref().map(|content| content.bytes().1)
    }
}
