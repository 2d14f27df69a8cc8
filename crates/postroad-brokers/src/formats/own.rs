//! Postroad's own format, and bare JSON, which is the same with next to no headers.

use std::collections::BTreeMap;

use postroad_core::{Due, Priority};

use super::text::{self, escaped, unescaped};
use super::{Headers, Post, Result, Role, answers, message_id, return_address};
use crate::Frame;

const ID: &str = "postroad-id";
const TYPE: &str = "postroad-type";
const CONVERSATION: &str = "postroad-conversation";
const CAUSATION: &str = "postroad-causation";
const EXPIRES: &str = "postroad-expires";
const PRIORITY: &str = "postroad-priority";
const HEADERS: &str = "postroad-headers";
const REPLY_TO: &str = "postroad-reply-to";
const ANSWERS: &str = "postroad-answers";
const ERROR: &str = "postroad-error";
const PRIORITIES: [&str; 5] = ["lowest", "low", "normal", "high", "highest"];

pub(super) fn write(post: &Post, frame: &mut Frame) {
    let (mut headers, own) = (Headers::default().with(post), &post.meta.headers);
    // In one header, since brokers change the case of names and refuse much text.
    headers.set(HEADERS, (!own.is_empty()).then(|| text::ascii_json(own)));
    headers.set(ID, post.id.as_deref().map(escaped));
    headers.set(TYPE, frame.name.as_deref().map(escaped));
    headers.set(CONVERSATION, post.meta.conversation);
    headers.set(CAUSATION, post.meta.causation);
    headers.set(EXPIRES, post.expires_at().map(text::iso));
    headers
        .set(PRIORITY, PRIORITIES.get(post.priority as usize).filter(|_| post.priority != Priority::Normal));
    match &post.role {
        Role::Request(to) => headers.set(REPLY_TO, Some(escaped(&to.address))),
        Role::Reply(to, error) => {
            headers.set(ANSWERS, Some(escaped(&to.request)));
            headers.set(ERROR, error.as_deref().map(escaped));
        }
        Role::Plain | Role::Ping => {}
    }
    frame.headers = headers.0;
}

pub(super) fn write_bare(post: &Post, frame: &mut Frame) {
    let mut headers = Headers::of(post);
    headers.set(ID, post.id.as_deref().map(escaped));
    frame.headers = headers.0;
}

pub(super) fn read(frame: &Frame) -> Result<(Post, Vec<String>)> {
    let (mut headers, mut post) = (Headers(frame.headers.clone()), Post::default());
    let own = headers.take(HEADERS).map(|own| serde_json::from_str::<BTreeMap<String, String>>(&own));
    post.meta.headers =
        own.transpose().map_err(|_| format!("its {HEADERS} is no object of strings"))?.unwrap_or_default();
    let mut take = |name| headers.take(name).map(|text| unescaped(&text));
    post.id = take(ID).or_else(|| frame.id.clone());
    let name = take(TYPE).or_else(|| frame.name.clone());
    post.meta.conversation = message_id(take(CONVERSATION)).or_else(|| message_id(post.id.as_ref()));
    post.meta.causation = message_id(take(CAUSATION));
    if let Some(expires) = take(EXPIRES) {
        post.expires =
            Some(Due::At(text::time(&expires).ok_or_else(|| format!("its {EXPIRES} is no time"))?));
    }
    let priority = take(PRIORITY).and_then(|given| PRIORITIES.iter().position(|known| *known == given));
    post.priority = priority.map(|place| Priority::ALL[place]).unwrap_or_default();
    post.role = match (take(REPLY_TO).zip(post.id.clone()), take(ANSWERS), take(ERROR)) {
        (_, Some(request), error) => answers(request, error),
        (Some((address, id)), None, _) => Role::Request(return_address(address, id, [])),
        (None, None, _) => Role::Plain,
    };
    (post.meta.content_type, post.body) = (frame.content_type.clone(), frame.body.clone());
    Ok((headers.finish(post), Vec::from_iter(name)))
}
