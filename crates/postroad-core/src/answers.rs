//! Telling whoever waits for a message how it ended: a caller of `request`, the instance that made a call, or a
//! caller beyond a broker.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::store::{Effects, Reply};
use crate::{Destination, Envelope, Letter, Lookup, MessageId, Meta, Origin, Priority, ReturnAddress, Trace};

/// What Postroad itself tells an instance. It is a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    Replied {
        call: MessageId,
        reply: Box<RawValue>,
    },
    Failed {
        call: MessageId,
        why: String,
        ran: bool,
    },
    /// The timer that the envelope names is due.
    Due,
    /// With the call that is no longer wanted, if it comes from an instance that made one.
    Cancel {
        why: String,
        call: Option<MessageId>,
    },
    Resume,
    /// Ends one that is compensating, has failed or is damaged, without its remaining undos.
    Abandon {
        why: String,
    },
}

impl Notice {
    /// The name of its type.
    pub const NAME: &str = "postroad.notice";

    /// The id of the one that settles a call.
    pub fn answer_id(call: MessageId) -> MessageId {
        MessageId::derive(&["answer", &call.to_string()])
    }

    /// The notice on its way to an instance, behind the other messages that are addressed to it alike.
    pub fn letter(&self, id: MessageId, definition: &str, to: Lookup, tenant: Option<&str>) -> Letter {
        Letter {
            envelope: Envelope {
                id,
                name: Self::NAME.into(),
                key: Some(to.key()),
                tenant: tenant.map(Into::into),
                priority: Priority::Normal,
                meta: Meta { to: Some(to), ..Meta::default() },
                body: serde_json::to_vec(self).unwrap_or_default(),
            },
            to: Destination::Queue(definition.into()),
            due: None,
            expires: None,
            remember: None,
        }
    }
}

/// The type that is published for each dead letter.
pub const DEAD_LETTERED: &str = "postroad.dead-lettered";
/// The type of a captured change.
pub const CHANGE: &str = "postroad.change";

/// Why a message has no reply.
#[derive(Clone, Debug)]
pub struct Unanswered {
    /// Completes a sentence about the message, as "was purged" does.
    pub why: String,
    /// Its handler may have had effects.
    pub ran: bool,
}

/// The end of a request that crosses a broker. It is a stored format: the body of a message on its way to or from it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub to: ReturnAddress,
    pub result: Result<Box<RawValue>, String>,
}

impl Answer {
    /// The name of its type.
    pub const NAME: &str = "postroad.answer";

    /// If the envelope is an answer's, its request. It travels with no tenant, and belongs to that request's.
    pub fn request_of(envelope: &Envelope) -> Option<MessageId> {
        envelope.meta.causation.filter(|_| envelope.name == Self::NAME)
    }

    pub fn letter(&self, id: MessageId, meta: Meta) -> Letter {
        Letter {
            envelope: Envelope {
                id,
                name: Self::NAME.into(),
                key: None,
                tenant: None,
                priority: Priority::Normal,
                meta,
                body: serde_json::to_vec(self).unwrap_or_default(),
            },
            to: Destination::Queue(self.to.queue.clone()),
            due: None,
            expires: None,
            remember: None,
        }
    }
}

/// Someone who waits for the end of a message. It is a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Asker {
    id: MessageId,
    /// Absent for a request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    caller: Option<Caller>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    keep: Option<u32>,
    /// With the envelope of its reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    remote: Option<Box<(ReturnAddress, Meta)>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Caller {
    instance: Origin,
    conversation: Option<MessageId>,
    tenant: Option<String>,
    headers: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trace: Option<Box<Trace>>,
}

impl Asker {
    pub fn of(id: MessageId, meta: &Meta, tenant: Option<&str>) -> Option<Self> {
        let caller = meta.call.as_ref().and(meta.instance.clone()).map(|instance| Caller {
            instance,
            conversation: meta.conversation,
            tenant: tenant.map(Into::into),
            headers: meta.headers.clone(),
            trace: meta.trace_context(),
        });
        let remote = meta.return_to.as_deref().map(|to| {
            let (conversation, instance, trace) =
                (meta.conversation, meta.instance.clone(), meta.trace_context());
            Box::new((
                to.clone(),
                Meta { conversation, causation: Some(id), instance, trace, ..Meta::default() },
            ))
        });
        (meta.wants_reply || caller.is_some()).then_some(Self { id, caller, keep: meta.keep, remote })
    }

    /// Of the message.
    pub fn id(&self) -> MessageId {
        self.id
    }

    /// The id of the reply that holds it while its message is beyond a broker.
    pub fn record_id(request: MessageId) -> MessageId {
        MessageId::derive(&["asked", &request.to_string()])
    }

    /// Adds the answer to a commit. A reply is JSON.
    pub fn answer(self, answer: Result<Box<RawValue>, Unanswered>, effects: &mut Effects) {
        let Self { id: call, caller, keep, remote } = self;
        if let Some((to, meta)) = remote.map(|remote| *remote) {
            let answer = Answer { to, result: answer.map_err(|unanswered| unanswered.why) };
            return effects.letters.push(answer.letter(Notice::answer_id(call), meta));
        }
        let Some(Caller { instance, conversation, tenant, headers, trace }) = caller else {
            let body = answer.map(|reply| reply.get().into()).map_err(|unanswered| unanswered.why);
            return effects.replies.push(Reply { request: call, body, keep });
        };
        let notice = match answer {
            Ok(reply) => Notice::Replied { call, reply },
            Err(Unanswered { why, ran }) => Notice::Failed { call, why, ran },
        };
        let id = Notice::answer_id(call);
        let mut letter = notice.letter(id, &instance.definition, instance.id.into(), tenant.as_deref());
        let meta = &mut letter.envelope.meta;
        (meta.conversation, meta.causation, meta.headers) = (conversation, Some(call), headers);
        meta.trace = trace;
        effects.letters.push(letter);
    }
}
