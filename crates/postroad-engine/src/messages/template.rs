//! A message that is stored unaddressed, to be sent again and again. It is a stored format.

use std::time::Duration;

use postroad_core::{Due, Meta, Priority};
use serde::{Deserialize, Serialize};

use super::Outgoing;
use crate::instances::Content;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Template {
    pub content: Content,
    type_queue: Option<String>,
    queue: Option<String>,
    key: Option<String>,
    tenant: Option<String>,
    /// From 0 for the lowest.
    priority: usize,
    expire_after: Option<Duration>,
    meta: Meta,
}

impl Template {
    /// The error says why the message cannot be repeated.
    pub fn of(message: Outgoing) -> Result<Self, String> {
        let content = message.content()?;
        let Outgoing { type_queue, queue, key, tenant, priority, meta, due, expires, .. } = message;
        let expire_after = match (&meta.given_id, due, expires) {
            (None, None, None) => None,
            (None, None, Some(Due::After(limit))) => Some(limit),
            _ => {
                return Err(
                    "a message that recurs cannot have an id, a delay or a fixed time of expiry".into()
                );
            }
        };
        let (type_queue, priority) = (type_queue.map(Into::into), priority as usize);
        Ok(Self { content, type_queue, queue, key, tenant, priority, expire_after, meta })
    }

    pub fn message(&self) -> Outgoing {
        let Self { content, type_queue, queue, key, tenant, priority, expire_after, meta } = self.clone();
        let (content_type, body) = content.bytes();
        Outgoing {
            type_queue: type_queue.map(Into::into),
            queue,
            key,
            tenant,
            priority: Priority::ALL.get(priority).copied().unwrap_or_default(),
            expires: expire_after.map(Due::After),
            meta,
            ..Outgoing::raw(&content.name, content_type, body)
        }
    }
}
