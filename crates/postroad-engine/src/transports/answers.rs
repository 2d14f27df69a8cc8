//! Requests and calls that leave through a relay.
//!
//! Before one is sent, whoever waits for it is recorded in the main store, as a reply under [`Asker::record_id`]. The
//! relay's commit sets a timer. The first of the reply and the timer to reach the app's queue of answers tells the
//! asker, and closes the record in the same commit. They share a key, so they never run at once.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use postroad_brokers::Frame;
use postroad_core::store::{Effects, Outcome, Reply};
use postroad_core::{
    Address, Answer, Asker, Due, Error, Letter, MessageId, Meta, NodeId, ReturnAddress, StoreId, Unanswered,
    faults,
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::outlet::Outlet;
use crate::context::Context;
use crate::steps::{Call, Class};
use crate::wiring::Route;
use crate::{Delivery, Failure, Json, Policy, Result, Step};

/// In seconds: how long a record stays open at most, and how long one that is closed is kept.
const OPEN: u32 = 400 * 86_400;
const CLOSED: u32 = 86_400;

/// It is a stored format.
#[derive(Serialize, Deserialize)]
struct Record {
    asker: Asker,
    /// Where the request was, and so where a caller looks for its reply.
    store: String,
}

fn queue(app: &str) -> String {
    format!("{app}/postroad.answers")
}

pub(crate) fn route(app: &str, policy: Policy) -> Route {
    let address = Address { queue: queue(app), subscription: None, name: Answer::NAME.into() };
    Route {
        batch: false,
        ancillary: Some(StoreId::MAIN),
        ..Route::internal(address, Arc::new(Settle), policy)
    }
}

fn outage(error: Error) -> Failure {
    let class = if error.is_transient() { Class::Outage } else { Class::Retry };
    Failure::found(error, class)
}

fn timer_id(request: MessageId) -> MessageId {
    MessageId::derive(&["unanswered", &request.to_string()])
}

/// The end of a request, on its way to the queue of answers.
pub(super) fn letter(
    app: &str,
    id: MessageId,
    request: MessageId,
    result: Result<Box<RawValue>, String>,
) -> Letter {
    let to = ReturnAddress { queue: queue(app), request: request.to_string(), ..Default::default() };
    let mut letter = Answer { to, result }.letter(id, Meta { causation: Some(request), ..Meta::default() });
    letter.envelope.key = Some(request.to_string());
    letter
}

/// Records who waits for these messages. Returns those that have been answered after an earlier try.
pub(super) async fn record(
    outlet: &Outlet,
    context: &Arc<Context>,
    deliveries: &[Delivery],
) -> Result<BTreeSet<MessageId>> {
    let askers =
        Vec::from_iter(deliveries.iter().filter(|_| outlet.replies.is_some()).filter_map(Delivery::asker));
    let (main, mut answered, mut effects) = (context.main(), BTreeSet::new(), Effects::default());
    if askers.is_empty() {
        return Ok(answered);
    }
    let ids = Vec::from_iter(askers.iter().map(|asker| Asker::record_id(asker.id())));
    let known = main.guard(false, main.store.replies(&ids)).await.map_err(outage)?;
    for (asker, request) in askers.into_iter().zip(ids) {
        match known.iter().find(|record| record.request == request) {
            Some(record) => answered.extend(record.body.is_err().then_some(asker.id())),
            None => {
                let body = serde_json::to_vec(&Record { asker, store: context.site.name.clone() })?;
                effects.replies.push(Reply { request, body: Ok(body), keep: Some(OPEN) });
            }
        }
    }
    if !effects.replies.is_empty() {
        main.guard(true, main.store.commit(NodeId(0), &[effects])).await.map_err(outage)?;
    }
    Ok(answered)
}

/// Sees to whoever waits for a message that has been confirmed.
pub(super) fn expect(
    outlet: &Outlet,
    context: &Context,
    delivery: &Delivery,
    response: Option<Frame>,
    effects: &mut Effects,
) {
    let Some(asker) = delivery.asker() else { return };
    let Some((_, timeout)) = outlet.replies else {
        let body = response.map(|frame| frame.body).filter(|body| !body.is_empty());
        let reply = json(body.as_deref().unwrap_or(b"null"));
        return asker.answer(reply.map_err(|why| Unanswered { why, ran: true }), effects);
    };
    let (app, why) =
        (context.wiring.app_name(), format!("had no reply from beyond its broker within {timeout:?}"));
    let timer = letter(app, timer_id(asker.id()), asker.id(), Err(why));
    effects.letters.push(Letter { due: Some(Due::After(timeout)), ..timer });
}

/// A reply, or why it is none.
pub(super) fn json(body: &[u8]) -> Result<Box<RawValue>, String> {
    // It is nested once more in a notice.
    let read = Json::check_depth(&[b"[[[", body].concat()).and_then(|()| Ok(serde_json::from_slice(body)?));
    read.map_err(|error| format!("was delivered, and its reply is no JSON: {error}"))
}

struct Settle;

impl Call for Settle {
    fn call<'a>(&'a self, step: &'a mut Step) -> BoxFuture<'a, Result> {
        Box::pin(async move {
            let Step { context, deliveries, output, .. } = step;
            let damaged = |error| {
                Failure::found(
                    faults::UNDECODABLE.error(format!("the answer is damaged: {error}")),
                    Class::Permanent,
                )
            };
            let Answer { to, result } = serde_json::from_slice(deliveries[0].body()).map_err(damaged)?;
            let request = to.request.parse()?;
            let (id, is_timer) = (Asker::record_id(request), deliveries[0].id() == timer_id(request));
            let record = context.guard(false, context.store.replies(&[id])).await.map_err(outage)?.pop();
            let Some(Ok(record)) = record.map(|record| record.body) else {
                if !is_timer {
                    let message = format!("a reply has come to {request}, which nobody waits for");
                    context.monitor.report(deliveries[0].queue(), &faults::REPLY_UNMATCHED.error(message));
                }
                output.pass_over(0, if is_timer { Outcome::Done } else { Outcome::Removed("late") });
                return Ok(());
            };
            let (Record { asker, store }, effects) =
                (serde_json::from_slice(&record).map_err(damaged)?, &mut output.effects);
            asker.answer(result.map_err(|why| Unanswered { why, ran: true }), effects);
            if store != context.site.name && !effects.replies.is_empty() {
                // This step gives the same reply if it runs again.
                let told = [Effects { replies: std::mem::take(&mut effects.replies), ..Effects::default() }];
                if let Some(site) = context.directory.find(StoreId::of(&store)).await.map_err(outage)? {
                    let away = |error| Failure::found(error, Class::Wait(context.wiring.settings.heartbeat));
                    let there = context.at(&site).await.map_err(away)?;
                    there.guard(true, there.store.commit(NodeId(0), &told)).await.map_err(away)?;
                }
            }
            effects.replies.push(Reply {
                request: id,
                body: Err("it has been answered".into()),
                keep: Some(CLOSED),
            });
            effects.cancels.push(timer_id(request));
            Ok(())
        })
    }
}
