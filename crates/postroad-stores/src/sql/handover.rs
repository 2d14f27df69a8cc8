//! A commit as the JSON that the function `postroad.apply` takes. Durations are in microseconds.

use std::time::Duration;

use postroad_core::groups::Score;
use postroad_core::store::{Effects, Reply};
use postroad_core::{Destination, Due, Lane, Letter, NodeId, Result, Timestamp, faults, hex};
use serde_json::{Value, json};

use super::{Fence, split_body};
use crate::copies::published_names;

pub(super) fn written(node: NodeId, step: &Effects) -> Result<String> {
    let fence @ Fence { removed, leases, .. } =
        &Fence::new(node, step.outcomes.iter().map(|(receipt, _)| *receipt).collect(), step.leases());
    let reply = |reply @ Reply { request, body, .. }: &Reply| {
        let (body, error) = (body.as_deref().ok().map(hex), body.as_ref().err());
        json!({ "id": request, "keep": micros(reply.retention()), "body": body, "error": error })
    };
    let scores = Score::merge(&step.scores).into_iter().map(|(group, score)| {
        let store = group.store.as_deref().unwrap_or_default();
        json!({ "name": group.name, "store": store, "done": score.done, "dead": score.dead })
    });
    let history = step.history.iter().map(|(passage, keep)| {
        let detail = serde_json::to_string(passage).unwrap_or_default();
        json!({ "id": passage.id, "conversation": passage.conversation, "keep": micros(*keep), "detail": detail })
    });
    let all = json!({
        "node": node.0,
        "removed": Value::from_iter(removed.iter().map(|it| json!({ "lane": it.lane, "seq": it.seq, "id": it.id }))),
        "leases": Value::from_iter(leases.iter().map(|it| json!({ "slot": it.slot, "epoch": it.epoch }))),
        "eras": fence.eras(),
        "cancels": step.cancels,
        "letters": step.letters.iter().map(letter).collect::<Result<Value>>()?,
        "replies": Value::from_iter(step.replies.iter().map(reply)),
        "scores": Value::from_iter(scores),
        "history": Value::from_iter(history),
    });
    Ok(all.to_string())
}

fn letter(letter @ Letter { envelope, to, due, expires, remember }: &Letter) -> Result<Value> {
    let (name, meta, tenant) = (&envelope.name, &envelope.meta, envelope.tenant.as_deref());
    if meta.group.is_some() || meta.seals.is_some() || meta.unique.is_some() {
        return Err(faults::INVALID_MESSAGE
            .error(format!("cannot send {name:?} by a statement: it is unique, or joins or seals a group")));
    }
    let (queue, subscription) = match to {
        Destination::Queue(queue) => (Some(queue), None),
        Destination::Copy { queue, subscription } => (Some(queue), Some(subscription)),
        Destination::Subscribers(_) => (None, None),
    };
    let time = |time: &Due| match *time {
        Due::After(delay) => json!({ "after": micros(delay) }),
        Due::At(time) => json!({ "at": time.micros() }),
    };
    let (text, bytes) = split_body(&envelope.body);
    Ok(json!({
        "id": envelope.id,
        "queue": queue,
        "subscription": subscription,
        "type": name,
        "names": Vec::from_iter(published_names(letter)),
        "key": envelope.key,
        "tenant": tenant,
        "low_bits": Lane::of(envelope, "", None, "").0.low_bits(),
        "meta": meta.encode(),
        "body": text,
        "bytes": bytes.map(hex),
        "due": due.as_ref().map(time),
        "expires": expires.as_ref().map(time),
        "remember": remember.map(micros),
    }))
}

fn micros(duration: Duration) -> i64 {
    Timestamp::default().plus(duration).micros()
}
