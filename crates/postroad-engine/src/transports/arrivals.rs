//! Turning a frame into a letter. One that cannot be read is stored as it came, and its step makes it a dead letter.
//! Replaying that reads it again.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use postroad_brokers::formats::{Post, Role};
use postroad_brokers::{Binding, Format, Frame, Trouble, TroubleKind};
use postroad_core::{
    CHANGE, DEAD_LETTERED, Destination, Envelope, Letter, MessageId, Meta, Priority, ReturnAddress, faults,
    limits,
};
use serde_json::Value;
use serde_json::value::RawValue;

use super::listener::Target;
use super::listening::Inlet;
use super::{answers, claims};
use crate::context::Context;
use crate::keyring::Drafts;
use crate::steps::{Call, Class};
use crate::{Failure, Json, Outgoing, Result, Step};

/// The type of a frame that could not be read. Its body and headers are the frame's.
pub(super) const FRAME: &str = "postroad.frame";
/// Its header with the rest of the frame, as JSON. It is a stored format.
const PROPERTIES: &str = "postroad-frame";
/// The header with the subject or topic that a wildcard has matched.
const SUBJECT: &str = "postroad-subject";

impl Inlet {
    /// `None` if there is nothing to store. Any trouble but an outage is the frame's own.
    pub(super) async fn read(&self, context: &Context, frame: &Frame) -> Result<Option<Letter>, Trouble> {
        let redeemed = claims::redeem(context, &self.endpoint, frame).await?;
        let frame = redeemed.as_ref().unwrap_or(frame);
        let post =
            self.endpoint.format.read(frame, self.endpoint.transport.binding()).map_err(Trouble::refused)?;
        let tenant = self.listener.tenant.as_ref().or(post.tenant.as_ref());
        let id = self.identify(frame, &post, tenant);
        let (id, remember) =
            (id.unwrap_or_else(|| context.entropy.message_id()), id.map(|_| context.id_window));
        let mut letter = match &post.role {
            Role::Ping => return Ok(None),
            Role::Reply(to, error) => {
                let unknown = |_| Trouble::refused("it answers a request that was not sent from here");
                let result =
                    error.as_deref().map(limits::error_text).map_or_else(|| answers::json(&post.body), Err);
                answers::letter(context.wiring.app_name(), id, to.request.parse().map_err(unknown)?, result)
            }
            _ => self.letter(context, frame, post).map_err(Trouble::refused)?,
        };
        (letter.envelope.id, letter.remember) = (id, remember);
        if let Some(tenant) = &letter.envelope.tenant {
            context.directory.look_up(tenant).await.map_err(|error| match error.is_transient() {
                true => Trouble::away(error.message()),
                false => Trouble::refused(error.message()),
            })?;
        }
        let sealed = Drafts::of_letters(std::slice::from_mut(&mut letter)).seal_or_erase(context, None).await;
        sealed.map_err(|error| Trouble::away(error.message()))?;
        Ok(Some(letter))
    }

    /// The id that every delivery of it gets, if anything tells it from others.
    fn identify(&self, frame: &Frame, post: &Post, tenant: Option<&String>) -> Option<MessageId> {
        let parts = match &post.id {
            // That of a signed request is its `webhook-id`. Whoever replays one can change any other header.
            _ if frame.position.is_some() && self.endpoint.transport.binding() == Binding::Http => {
                [None, frame.position.as_ref(), None, None]
            }
            Some(id) => [Some(id), post.source.as_ref(), frame.address.as_ref(), tenant],
            None => [None, Some(frame.position.as_ref()?), frame.address.as_ref(), None],
        };
        // As JSON, since a peer's text may hold the byte that would part them.
        Some(MessageId::derive(&[
            "received",
            &self.queue,
            &serde_json::to_string(&parts).unwrap_or_default(),
        ]))
    }

    fn letter(&self, context: &Context, frame: &Frame, mut post: Post) -> Result<Letter, String> {
        let (listener, wiring) = (&self.listener, &context.wiring);
        let name = post.name.take().or(listener.default_type.clone());
        let name = name.ok_or("it names no type, and the listener has no default type")?;
        let routes = || wiring.routes.iter().filter(|route| route.address.name == name);
        // A saga or a workflow can answer only what it takes from the app's own queue.
        let answers = |queue: &str| matches!(post.role, Role::Request(_)) && queue == wiring.app_name();
        let handler = routes().find(|route| {
            route.address.subscription.is_none() && (!route.internal || answers(&route.address.queue))
        });
        let to = match (&listener.target, handler) {
            (Target::Queue(queue), _) => Destination::Queue(queue.clone()),
            (Target::ByType, Some(route)) => Destination::Queue(route.address.queue.clone()),
            (Target::ByType, None) if routes().all(|route| route.address.subscription.is_none()) => {
                Destination::Queue(wiring.queue_of(&name, None).unwrap_or_default().into())
            }
            _ => Destination::Subscribers(Vec::new()),
        };
        if post.key.is_none() {
            // The type's key is the user's code, and its handler will tell of a panic in it.
            let of_type = || routes().find_map(|route| route.call.key(&post.body, post.meta.content_type()));
            post.key = (listener.key_field.as_ref().and_then(|name| field(&post.body, name)))
                .or_else(|| catch_unwind(AssertUnwindSafe(of_type)).ok().flatten())
                .or_else(|| Format::brokers_key(&post, frame));
        }
        if let Some(subject) = frame.address.as_ref().filter(|_| frame.address != self.address) {
            post.meta.headers.insert(SUBJECT.into(), subject.clone());
        }
        post.tenant = listener.tenant.clone().or(post.tenant);
        let of_type =
            || routes().find_map(|route| route.call.subject(&name, &post.body, post.meta.content_type()));
        let subject = catch_unwind(AssertUnwindSafe(of_type)).ok().flatten();
        let replies = (self.answers && matches!(to, Destination::Queue(_))).then_some(&*self.queue);
        let letter = unsealed(post, name, to, replies)?;
        let publish = matches!(letter.to, Destination::Subscribers(_));
        let message = subject.into_iter().fold(Outgoing::unsealed(letter), Outgoing::encrypt);
        message.seal(context, publish).map_err(|error| error.message().into())
    }

    /// The message that holds a frame which cannot be read.
    pub(super) fn unread(&self, context: &Context, mut frame: Frame) -> Letter {
        let (mut headers, body) = (std::mem::take(&mut frame.headers), std::mem::take(&mut frame.body));
        headers.insert(PROPERTIES.into(), serde_json::to_string(&frame).unwrap_or_default());
        let place =
            frame.position.as_deref().map(|position| [position, frame.address.as_deref().unwrap_or("")]);
        let id =
            place.map(|[position, address]| MessageId::derive(&["unread", &self.queue, position, address]));
        let envelope = Envelope {
            id: id.unwrap_or_else(|| context.entropy.message_id()),
            name: FRAME.into(),
            key: None,
            tenant: None,
            priority: Priority::Normal,
            meta: Meta { headers, ..Meta::default() },
            body,
        };
        let (to, remember) = (Destination::Queue(self.queue.clone()), id.map(|_| context.id_window));
        Letter { envelope, to, due: None, expires: None, remember }
    }
}

/// A message from outside as a letter that is yet to be checked. Its reply, if it wants one, goes to `replies`.
pub(super) fn unsealed(
    post: Post,
    name: String,
    to: Destination,
    replies: Option<&str>,
) -> Result<Letter, String> {
    let Post { id, key, tenant, priority, mut meta, expires, role, body, .. } = post;
    if name.starts_with("postroad.") && ![DEAD_LETTERED, CHANGE].contains(&&*name) {
        return Err(format!("its type {name:?} is kept for Postroad's own use"));
    }
    if meta.content_type.is_none() {
        let read =
            Json::check_depth(&body).and_then(|()| Ok(serde_json::from_slice::<&RawValue>(&body).map(drop)?));
        read.map_err(|error| format!("its body is no JSON: {error}"))?;
    }
    meta.given_id = id.filter(|id| limits::check_text("", id).is_ok());
    if let (Role::Request(to), Some(queue)) = (role, replies) {
        (meta.wants_reply, meta.return_to) =
            (true, Some(Box::new(ReturnAddress { queue: queue.into(), ..to })));
    }
    let (id, priority) =
        (MessageId::from_uuid(Default::default()), if key.is_some() { Priority::Normal } else { priority });
    Ok(Letter {
        envelope: Envelope { id, name, key, tenant, priority, meta, body },
        to,
        due: None,
        expires,
        remember: None,
    })
}

/// A field of a JSON object, if it is a number or some text.
fn field(body: &[u8], name: &str) -> Option<String> {
    let value = *serde_json::from_slice::<BTreeMap<String, &RawValue>>(body).ok()?.get(name)?;
    match serde_json::from_str(value.get()).ok()? {
        Value::String(text) => Some(text).filter(|text| !text.is_empty()),
        Value::Number(_) => Some(value.get().into()),
        _ => None,
    }
}

pub(super) struct Reread(pub Arc<Inlet>);

impl Call for Reread {
    fn call<'a>(&'a self, step: &'a mut Step) -> BoxFuture<'a, Result> {
        Box::pin(async move {
            let (context, delivery) = (&step.context, &step.deliveries[0]);
            let mut headers = delivery.meta.headers.clone();
            let properties =
                headers.remove(PROPERTIES).and_then(|json| serde_json::from_str::<Frame>(&json).ok());
            let mut frame = properties.unwrap_or_default();
            (frame.headers, frame.body) = (headers, delivery.body().into());
            let letter = self.0.read(context, &frame).await.map_err(|trouble| {
                let why = format!("{} cannot take it: {trouble}", self.0.state.link);
                match trouble.kind {
                    TroubleKind::Away => Failure::found(
                        faults::INTAKE_PAUSED.error(why),
                        Class::Wait(context.wiring.settings.heartbeat * 5),
                    ),
                    _ => Failure::found(faults::UNDECODABLE.error(why), Class::Permanent),
                }
            })?;
            step.output.effects.letters.extend(letter);
            Ok(())
        })
    }
}
