//! MassTransit's JSON envelope, and the bare messages that it has on Kafka and in its raw mode.

use std::collections::BTreeMap;

use postroad_core::Due;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::{
    Headers, Post, REPLY_TYPE, Result, Role, answers, as_object, message_id, return_address, text, trace,
};
use crate::{Binding, Frame};

const ENVELOPE: &str = "application/vnd.masstransit+json";
const URN: &str = "urn:message:";
const FAULT: &str = "MassTransit:Fault";
const TRACE: &str = "MT-Activity-Id";
const ACCEPTS: &str = "MT-Request-AcceptType";
/// In a return address, the name of the request.
const ASKED: &str = "asked";

/// A name as .NET writes it: `Shop.GetPrice` of `urn:message:Shop:GetPrice`.
pub(super) fn dotted(name: &str) -> String {
    name.strip_prefix(URN).unwrap_or(name).replacen(':', ".", 1)
}

fn urn(name: &str) -> String {
    match name.strip_prefix(URN).unwrap_or(name) {
        bare if bare.contains(':') => format!("{URN}{bare}"),
        bare => bare
            .rsplit_once('.')
            .map_or(format!("{URN}{bare}"), |(space, class)| format!("{URN}{space}:{class}")),
    }
}

/// Where a reply goes.
fn address(uri: &str, frame: &Frame) -> Option<String> {
    let path = uri.split('?').next()?;
    let Some((scheme, rest)) = path.split_once("://") else {
        return Some(path.trim_start_matches("queue:").into());
    };
    match text::unescaped(rest.rsplit('/').next()?) {
        name if name.ends_with("amq.rabbitmq.reply-to") => frame.reply_to.clone(),
        name if scheme.starts_with("rabbitmq") => Some(format!("exchange:{name}")),
        name => Some(name),
    }
}

pub(super) fn write(post: &Post, frame: &mut Frame, binding: Binding) -> Result<()> {
    let mut headers = Headers::of(post);
    as_object(frame);
    headers.set(TRACE, post.meta.trace.as_ref().map(|trace| &trace.parent));
    frame.correlation_id = message_id(headers.take("CorrelationId")).map(|id| id.to_string());
    let mut fields = json!({
        "messageId": post.id, "correlationId": frame.correlation_id, "conversationId": post.conversation(),
        "initiatorId": post.meta.causation, "sentTime": text::iso(post.sent_at),
        "expirationTime": post.expires_at().map(text::iso), "messageType": Vec::from_iter(frame.name.as_deref().map(urn)),
    });
    match &post.role {
        Role::Request(_) | Role::Reply(..) if binding == Binding::Kafka => {
            return Err("MassTransit has no replies on Kafka".into());
        }
        Role::Request(to) => {
            fields["requestId"] = json!(post.id);
            // To a queue's address it would declare that queue, with other arguments than ours.
            fields["responseAddress"] = match to.address.strip_prefix("queue:") {
                Some(queue) => format!("exchange:{queue}").into(),
                None => format!("queue:{}", to.address).into(),
            };
        }
        Role::Reply(to, error) => {
            (fields["requestId"], fields["conversationId"]) =
                (json!(to.request), json!(post.echo("conversationId")));
            if let Some(error) = error {
                let asked = urn(post.echo(ASKED).map_or("", String::as_str));
                fields["messageType"] =
                    json!([format!("{URN}{FAULT}[[{}]]", &asked[URN.len()..]), format!("{URN}{FAULT}")]);
                let fault = json!({
                    "faultId": post.id, "faultedMessageId": post.echo("messageId"), "timestamp": text::iso(post.sent_at),
                    "faultMessageTypes": [asked], "exceptions": [{ "exceptionType": "Postroad.Failure", "message": error }],
                });
                frame.body = fault.to_string().into();
                frame.address = post.echo("faultAddress").cloned().or(frame.address.take());
            } else if frame.name.is_none() {
                return Err(
                    "its caller names no type for it: give the listener's format one with `reply`".into()
                );
            }
        }
        Role::Plain | Role::Ping => {}
    }
    if binding == Binding::Kafka {
        let ids = [
            ("MessageId", "messageId"),
            ("CorrelationId", "correlationId"),
            ("ConversationId", "conversationId"),
        ];
        ids.iter().for_each(|(header, field)| headers.set(header, fields[field].as_str()));
        headers.set("InitiatorId", post.meta.causation);
    } else {
        fields["headers"] = json!(headers.0);
        let message: Box<RawValue> =
            serde_json::from_slice(&frame.body).map_err(|_| "MassTransit takes only JSON")?;
        let fields = fields.as_object().into_iter().flatten();
        let fields = fields.filter_map(|(name, value)| Some((name.as_str(), to_raw_value(value).ok()?)));
        frame.body = serde_json::to_vec(&BTreeMap::from_iter(fields.chain([("message", message)])))
            .unwrap_or_default();
        frame.content_type = Some(ENVELOPE.into());
    }
    frame.headers = headers.0;
    Ok(())
}

/// The fields of an object, by their names in small letters.
fn object(json: &[u8]) -> Option<BTreeMap<String, Box<RawValue>>> {
    let fields: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(json).ok()?;
    Some(fields.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value)).collect())
}

/// A list as its items with semicolons between them, as the raw mode has it.
fn flat(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        Value::Array(items) => Some(Vec::from_iter(items.iter().filter_map(flat)).join(";")),
        other => Some(other.to_string()),
    }
}

fn fault_text(body: &[u8]) -> Option<String> {
    let exceptions: Vec<Box<RawValue>> = serde_json::from_str(object(body)?.get("exceptions")?.get()).ok()?;
    serde_json::from_str(object(exceptions.first()?.get().as_bytes())?.get("message")?.get()).ok()
}

pub(super) fn read(frame: &Frame) -> Result<(Post, Vec<String>)> {
    let (mut headers, mut post) = (Headers(frame.headers.clone()), Post::default());
    let mut envelope =
        object(&frame.body).filter(|it| it.contains_key("messagetype") && it.contains_key("message"));
    if envelope.is_none() && frame.content_type.as_ref().is_some_and(|kind| kind.starts_with(ENVELOPE)) {
        return Err("its body is no envelope of MassTransit's".into());
    }
    post.body = match envelope.as_mut().and_then(|envelope| envelope.remove("message")) {
        Some(message) => message.get().into(),
        None => frame.body.clone(),
    };
    let value = |name: &str| serde_json::from_str::<Value>(envelope.as_ref()?.get(name)?.get()).ok();
    for (name, value) in value("headers").iter().filter_map(Value::as_object).flatten() {
        headers.set(name, flat(value));
    }
    let mut field = |name: &str, header: &str| value(name).as_ref().and_then(flat).or(headers.take(header));
    post.id = field("messageid", "MessageId").or_else(|| frame.id.clone());
    let names = Vec::from_iter(
        field("messagetype", "MT-MessageType").iter().flat_map(|it| it.split(';')).map(dotted),
    );
    let (conversation, correlation) =
        (field("conversationid", "ConversationId"), field("correlationid", "CorrelationId"));
    post.meta.conversation = message_id(conversation.as_ref());
    post.meta.causation = message_id(field("initiatorid", "InitiatorId"));
    post.expires = field("expirationtime", "MT-Expiration-Time").as_deref().and_then(text::time).map(Due::At);
    let (request, response) =
        (field("requestid", "RequestId"), field("responseaddress", "MT-Response-Address"));
    let faults_to = field("faultaddress", "MT-Fault-Address").and_then(|uri| address(&uri, frame));
    headers.set("CorrelationId", correlation);
    post.meta.trace = trace(headers.take(TRACE));
    let is_fault = |name: &String| name.starts_with(&dotted(FAULT));
    let accepted =
        headers.take(ACCEPTS).and_then(|all| all.split(';').map(dotted).find(|name| !is_fault(name)));
    post.role = match (request, response) {
        (Some(request), _) if names.iter().any(is_fault) => {
            answers(request, Some(fault_text(&post.body).unwrap_or_else(|| "a fault".into())))
        }
        (Some(request), None) => answers(request, None),
        (Some(request), Some(uri)) => {
            let echo = [
                (REPLY_TYPE, accepted),
                (ASKED, names.first().cloned()),
                ("messageId", post.id.clone()),
                ("conversationId", conversation),
                ("faultAddress", faults_to),
            ];
            Role::Request(return_address(
                address(&uri, frame).ok_or("its responseAddress is of no use")?,
                request,
                echo,
            ))
        }
        (None, _) => Role::Plain,
    };
    Ok((headers.finish(post), names))
}
