//! NServiceBus's headers, and the JSON object that holds them on SQS.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use postroad_core::Due;
use serde_json::{Value, json};

use super::{Headers, Post, Result, Role, answers, as_object, instance, message_id, return_address, text};
use crate::{Binding, Frame};

const ID: &str = "NServiceBus.MessageId";
const TYPES: &str = "NServiceBus.EnclosedMessageTypes";
const CONTENT_TYPE: &str = "NServiceBus.ContentType";
const INTENT: &str = "NServiceBus.MessageIntent";
const CORRELATION: &str = "NServiceBus.CorrelationId";
const CONVERSATION: &str = "NServiceBus.ConversationId";
const RELATED_TO: &str = "NServiceBus.RelatedTo";
const REPLY_TO: &str = "NServiceBus.ReplyToAddress";
const FROM_SAGA: [&str; 2] = ["NServiceBus.OriginatingSagaType", "NServiceBus.OriginatingSagaId"];
const TO_SAGA: [&str; 2] = ["NServiceBus.SagaType", "NServiceBus.SagaId"];
/// What the type of a saga begins with if it is one of Postroad's.
const OUR_SAGA: &str = "Postroad:";

pub(super) fn write(post: &Post, frame: &mut Frame, binding: Binding) {
    let mut headers = Headers::of(post);
    as_object(frame);
    headers.set(ID, post.id.as_ref());
    headers.set(TYPES, frame.name.as_ref());
    headers.set(CONTENT_TYPE, frame.content_type.as_ref());
    headers.set(INTENT, Some(if post.is_published { "Publish" } else { "Send" }));
    headers.default_to(CORRELATION, post.id.as_ref());
    headers.set(CONVERSATION, post.conversation());
    headers.set(RELATED_TO, post.meta.causation);
    headers.set("NServiceBus.TimeSent", Some(text::wire_date(post.sent_at)));
    headers.set("NServiceBus.OriginatingEndpoint", post.source.as_ref());
    if let Some(origin) = &post.meta.instance {
        headers.set(FROM_SAGA[0], Some(format!("{OUR_SAGA}{}", origin.definition)));
        headers.set(FROM_SAGA[1], Some(origin.id));
    }
    match &post.role {
        Role::Request(to) => {
            headers.set(CORRELATION, post.id.as_ref());
            headers.set(REPLY_TO, Some(to.address.strip_prefix("queue:").unwrap_or(&to.address)));
        }
        Role::Reply(to, _) => {
            headers.set(INTENT, Some("Reply"));
            headers.set(RELATED_TO, Some(&to.request));
            [CORRELATION, CONVERSATION]
                .iter()
                .chain(&TO_SAGA)
                .for_each(|name| headers.set(name, post.echo(name)));
        }
        Role::Plain | Role::Ping => {}
    }
    (frame.correlation_id, frame.reply_to) =
        (headers.0.get(CORRELATION).cloned(), headers.0.get(REPLY_TO).cloned());
    frame.lifetime = post.expires_at().map(|expires| expires.since(post.sent_at));
    if binding == Binding::Sqs {
        let wrapper =
            json!({ "Headers": headers.0, "Body": BASE64_STANDARD.encode(&frame.body), "S3BodyKey": null });
        (frame.body, frame.content_type) = (wrapper.to_string().into(), None);
    } else {
        frame.headers = headers.0;
    }
}

/// The headers and the body of a message on SQS, in any of its three forms.
fn unwrapped(frame: &Frame) -> Result<(Headers, Vec<u8>)> {
    let mut headers = Headers(frame.headers.clone());
    let texts = |object: &Value| -> BTreeMap<String, String> {
        let fields = object.as_object().into_iter().flatten();
        fields.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into()))).collect()
    };
    let (listed, name) = (headers.take("NServiceBus.AmazonSQS.Headers"), headers.take("MessageTypeFullName"));
    let (body, elsewhere) = if listed.is_some() || name.is_some() {
        headers
            .0
            .extend(texts(&listed.and_then(|listed| serde_json::from_str(&listed).ok()).unwrap_or_default()));
        headers.default_to(TYPES, name);
        (frame.body.clone(), headers.take("S3BodyKey"))
    } else {
        let wrapper: Value = serde_json::from_slice(&frame.body)
            .map_err(|error| format!("its body is not NServiceBus's: {error}"))?;
        headers.0.extend(texts(&wrapper["Headers"]));
        (wrapper["Body"].as_str().unwrap_or_default().into(), wrapper["S3BodyKey"].as_str().map(Into::into))
    };
    if elsewhere.is_some_and(|key| !key.is_empty()) {
        return Err("its body is in NServiceBus's S3 bucket, which Postroad does not read".into());
    }
    let body =
        if body == b"empty message" { Vec::new() } else { BASE64_STANDARD.decode(&body).unwrap_or(body) };
    Ok((headers, body))
}

pub(super) fn read(frame: &Frame, binding: Binding) -> Result<(Post, Vec<String>)> {
    let (mut headers, body) = match binding {
        Binding::Sqs => unwrapped(frame)?,
        _ => (Headers(frame.headers.clone()), frame.body.clone()),
    };
    let mut post = Post { body, ..Post::default() };
    let (intent, listed) = (headers.take(INTENT), headers.take(TYPES).or_else(|| frame.name.clone()));
    if headers.take("NServiceBus.ControlMessage").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok((Post { role: Role::Ping, ..post }, Vec::new()));
    }
    let listed = listed.ok_or("it names no type")?;
    let names =
        listed.split(';').filter_map(|name| Some(name.split(',').next()?.trim().to_owned())).collect();
    post.id = headers.take(ID).or_else(|| frame.id.clone());
    post.meta.content_type = frame.content_type.clone().or(headers.take(CONTENT_TYPE));
    post.expires = frame.lifetime.map(Due::After);
    let (conversation, cause) = (headers.take(CONVERSATION), headers.take(RELATED_TO));
    (post.meta.conversation, post.meta.causation) =
        (message_id(conversation.as_ref()), message_id(cause.as_ref()));
    let (from, to) = (FROM_SAGA.map(|name| headers.take(name)), TO_SAGA.map(|name| headers.take(name)));
    let ours = |[kind, id]: &[Option<String>; 2]| {
        instance(&format!("{}/{}", kind.as_ref()?.strip_prefix(OUR_SAGA)?, id.as_ref()?))
    };
    post.meta.instance = ours(&to).or_else(|| ours(&from));
    let correlation = frame.correlation_id.clone().or(headers.take(CORRELATION));
    // A saga's reply is related to the last message that it had, and correlated with the first.
    let (answered, correlation) = (correlation.clone().or(cause), correlation.or_else(|| post.id.clone()));
    headers.set(CORRELATION, correlation.as_ref());
    let address = frame.reply_to.clone().or(headers.take(REPLY_TO));
    headers.take(REPLY_TO);
    post.role = match (intent.as_deref(), address.zip(post.id.clone())) {
        (Some("Reply"), _) => answers(answered.unwrap_or_default(), None),
        (_, Some((address, id))) => {
            let [kind, saga] = from;
            let echo = [
                (CORRELATION, correlation),
                (CONVERSATION, conversation),
                (TO_SAGA[0], kind),
                (TO_SAGA[1], saga),
            ];
            Role::Request(return_address(address, id, echo))
        }
        (_, None) => Role::Plain,
    };
    Ok((headers.finish(post), names))
}
