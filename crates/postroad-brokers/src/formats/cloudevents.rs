//! CloudEvents 1.0, in the binary and the structured mode.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::text::{self, escaped, unescaped};
use super::{Headers, Post, Result, instance, instance_text, message_id};
use crate::{Binding, Frame};

const STRUCTURED: &str = "application/cloudevents+json";
const PREFIXES: [&str; 4] = ["ce-", "ce_", "cloudevents_", "cloudevents:"];
/// The attribute with the headers whose names are none for an attribute, as a JSON object.
const HEADERS: &str = "postroadheaders";

fn is_json(content_type: &str) -> bool {
    content_type.split(';').next().is_some_and(|kind| kind.trim().ends_with("+json"))
        || text::is_json(content_type)
}

fn attributes(post: &Post, frame: &Frame) -> BTreeMap<String, String> {
    let (mut own, mut more) = (Headers::default(), BTreeMap::new());
    own.set("specversion", Some("1.0"));
    own.set("id", post.id.as_ref());
    own.set("type", frame.name.as_ref());
    own.set("time", Some(text::iso(post.sent_at)));
    own.set("partitionkey", post.key.as_ref());
    own.set("postroadtenant", post.tenant.as_ref());
    own.set("postroadinstance", post.meta.instance.as_ref().map(instance_text));
    own.set("postroadconversation", post.meta.conversation);
    own.set("traceparent", post.meta.trace.as_ref().map(|trace| &trace.parent));
    own.set(
        "tracestate",
        post.meta.trace.as_ref().map(|trace| &trace.state).filter(|state| !state.is_empty()),
    );
    for (name, value) in &post.meta.headers {
        let is_name =
            (1..=20).contains(&name.len()) && name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9'));
        let is_taken =
            ["data", "datacontenttype", "partitionkey"].contains(&&**name) || name.starts_with("postroad");
        let fits = is_name && !is_taken && !own.0.contains_key(name) && !value.contains(char::is_control);
        if fits { &mut own.0 } else { &mut more }.insert(name.clone(), value.clone());
    }
    own.default_to("source", Some(format!("/{}", escaped(post.source.as_deref().unwrap_or_default()))));
    own.set(HEADERS, (!more.is_empty()).then(|| text::ascii_json(&more)));
    own.0
}

fn is_escaped(binding: Binding) -> bool {
    matches!(binding, Binding::Http | Binding::Nats)
}

pub(super) fn write_binary(post: &Post, frame: &mut Frame, binding: Binding) {
    let prefix = match binding {
        Binding::Kafka => "ce_",
        Binding::Mqtt => "",
        _ => "ce-",
    };
    let mut attributes = attributes(post, frame);
    if binding == Binding::Nats {
        attributes.extend(frame.content_type.take().map(|kind| ("datacontenttype".into(), kind)));
    }
    let written = |value: String| if is_escaped(binding) { escaped(&value).into() } else { value };
    frame.headers =
        attributes.into_iter().map(|(name, value)| (format!("{prefix}{name}"), written(value))).collect();
}

pub(super) fn write_structured(post: &Post, frame: &mut Frame) {
    let (mut attributes, content_type) = (attributes(post, frame), post.meta.content_type());
    attributes.insert("datacontenttype".into(), content_type.into());
    let data = serde_json::from_slice::<Box<RawValue>>(&frame.body).ok().filter(|_| is_json(content_type));
    if data.is_none() {
        attributes.insert("data_base64".into(), BASE64_STANDARD.encode(&frame.body));
    }
    let texts = attributes.into_iter().filter_map(|(name, value)| Some((name, to_raw_value(&value).ok()?)));
    let event = BTreeMap::from_iter(texts.chain(data.map(|data| ("data".into(), data))));
    (frame.body, frame.content_type) =
        (serde_json::to_vec(&event).unwrap_or_default(), Some(STRUCTURED.into()));
}

/// Its attributes and its data.
fn unwrapped(body: &[u8]) -> Result<(Headers, Vec<u8>)> {
    let mut event: BTreeMap<String, Box<RawValue>> =
        serde_json::from_slice(body).map_err(|error| format!("it is no CloudEvent: {error}"))?;
    let (data, mut attributes) = (event.remove("data"), Headers::default());
    for (name, value) in event {
        match serde_json::from_str(value.get()) {
            Ok(Value::Null) => {}
            Ok(Value::String(text)) => attributes.set(&name, Some(text)),
            _ => attributes.set(&name, Some(value.get())),
        }
    }
    let holds_json = attributes.0.get("datacontenttype").is_none_or(|kind| is_json(kind));
    let body = match (attributes.take("data_base64"), data) {
        (Some(data), _) => BASE64_STANDARD.decode(data).map_err(|_| "its data_base64 is not base64")?,
        (None, Some(data)) if holds_json => data.get().into(),
        (None, Some(data)) => {
            serde_json::from_str::<String>(data.get()).unwrap_or_else(|_| data.get().into()).into()
        }
        (None, None) => Vec::new(),
    };
    Ok((attributes, body))
}

pub(super) fn read(frame: &Frame, binding: Binding) -> Result<(Post, Vec<String>)> {
    let (mut attributes, mut post) = (Headers::default(), Post::default());
    for (name, value) in &frame.headers {
        let small = name.to_ascii_lowercase();
        match PREFIXES.iter().find_map(|prefix| small.strip_prefix(prefix)) {
            Some(name) if is_escaped(binding) => attributes.set(name, Some(unescaped(value))),
            Some(name) => attributes.set(name, Some(value)),
            None => attributes.default_to(name, Some(value)),
        }
    }
    let says_so = frame.content_type.as_ref().is_some_and(|kind| kind.starts_with("application/cloudevents"));
    // A broker may have carried no content type.
    if says_so || !attributes.0.contains_key("specversion") {
        let (inside, body) = unwrapped(&frame.body)?;
        attributes.0.extend(inside.0);
        post.body = body;
    } else {
        (post.meta.content_type, post.body) = (frame.content_type.clone(), frame.body.clone());
    }
    let mut required = |name| {
        attributes
            .take(name)
            .filter(|value| !value.is_empty())
            .ok_or(format!("it is no CloudEvent: it has no {name}"))
    };
    let (version, id, source, name) =
        (required("specversion")?, required("id")?, required("source")?, required("type")?);
    if !version.starts_with("1.") {
        return Err(format!("it is of CloudEvents {version:.20}, and only 1.0 is known"));
    }
    post.meta.content_type = attributes.take("datacontenttype").or(post.meta.content_type);
    if post.body.is_empty() && post.meta.content_type.as_deref().is_none_or(is_json) {
        post.body = b"null".into();
    }
    (post.key, post.tenant) = (attributes.take("partitionkey"), attributes.take("postroadtenant"));
    post.meta.instance = attributes.take("postroadinstance").as_deref().and_then(instance);
    post.meta.conversation = message_id(attributes.take("postroadconversation"));
    post.meta.headers =
        attributes.take(HEADERS).and_then(|more| serde_json::from_str(&more).ok()).unwrap_or_default();
    attributes.set("source", Some(&source));
    (post.id, post.source) = (Some(id), Some(source));
    Ok((attributes.finish(post), vec![name]))
}
