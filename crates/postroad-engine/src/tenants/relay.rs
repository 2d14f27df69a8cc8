//! Passing messages from one store to another, exactly once.
//!
//! A message leaves as a *parcel*: an ordinary message with the same id and envelope, keyed by the store that it
//! goes to. The step that handles it stores the message there together with a receipt, so a repeat stores nothing.
//! The receipt is kept until that step's own commit has sent word that the parcel is gone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use postroad_core::groups::{Membership, SCORES, SEAL, Score};
use postroad_core::store::{MAIN, Outcome, PARCEL, Wake};
use postroad_core::{
    Address, Counter, DEAD_LETTERED, Destination, Due, Envelope, Error, Letter, MessageId, Meta, Priority,
    StoreId, faults,
};
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::steps::{Call, Class};
use crate::wiring::Route;
use crate::{Delivery, Failure, Policy, Result, Step};

/// How long a receipt outlasts its parcel, for a relayer that was frozen before it could deliver.
const RECEIPT_KEPT: Duration = Duration::from_secs(24 * 3600);

/// The first line of a parcel's body. The message's own body follows. It is a stored format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Label {
    Message {
        receipt: MessageId,
        to: Destination,
        name: String,
        key: Option<String>,
        priority: usize,
        /// Only the store that it reaches may judge this: it may have run there already.
        expires: Option<Due>,
    },
    /// The parcels with these receipts are gone.
    Settled(Vec<MessageId>),
}

pub(crate) fn route(app: &str) -> Route {
    let address = Address { queue: format!("{app}/{PARCEL}"), subscription: None, name: PARCEL.into() };
    Route::internal(address, Arc::new(Relay), Policy::new())
}

pub(crate) fn is_parcel(address: &Address) -> bool {
    address.name == PARCEL
}

/// Whether it is a parcel, and so no message of its own.
pub(crate) fn is_passing(letter: &Letter) -> bool {
    letter.envelope.name == PARCEL
}

fn parcel(context: &Context, store: &str, label: &Label, mut letter: Letter) -> Letter {
    let Envelope { name, key, priority, body, .. } = &mut letter.envelope;
    let mut labelled = serde_json::to_vec(label).unwrap_or_default();
    labelled.push(b'\n');
    labelled.append(body);
    (*name, *key, *priority, *body) = (PARCEL.into(), Some(store.into()), Priority::Normal, labelled);
    Letter {
        to: Destination::Queue(format!("{}/{PARCEL}", context.wiring.app_name())),
        expires: None,
        ..letter
    }
}

fn pack(context: &Context, store: &str, letter: Letter) -> Letter {
    let Envelope { name, key, priority, .. } = &letter.envelope;
    let (receipt, to) = (context.entropy.message_id(), letter.to.clone());
    let label = Label::Message {
        receipt,
        to,
        name: name.clone(),
        key: key.clone(),
        priority: *priority as usize,
        expires: letter.expires,
    };
    parcel(context, store, &label, letter)
}

/// A stored message as a letter again, with its envelope as it was written.
fn letter(delivery: &Delivery) -> Letter {
    let (stored, address) = (&delivery.stored, delivery.stored.address.clone());
    let verbatim = stored.payload.as_ref().and_then(|payload| payload.meta.clone());
    Letter {
        envelope: Envelope {
            id: stored.id,
            name: address.name,
            key: stored.key.clone(),
            tenant: stored.tenant.clone(),
            priority: delivery.priority(),
            meta: Meta { verbatim, unique: delivery.meta.unique.clone(), ..Meta::default() },
            body: delivery.body().into(),
        },
        to: match address.subscription {
            Some(subscription) => Destination::Copy { queue: address.queue, subscription },
            None => Destination::Queue(address.queue),
        },
        due: None,
        expires: stored.expires.map(Due::At),
        remember: None,
    }
}

/// The parcel that takes the place of a message whose home is `store`.
pub(crate) fn forward(context: &Context, store: &str, delivery: &Delivery) -> Letter {
    pack(context, store, letter(delivery))
}

/// The parcel that takes a score to its group, unless that is in this store.
pub(crate) fn score(context: &Context, group: &Membership, score: Score) -> Option<Letter> {
    let store = Some(group.store.as_deref().unwrap_or(MAIN)).filter(|store| *store != context.site.name)?;
    let envelope = Envelope {
        id: context.entropy.message_id(),
        name: SCORES.into(),
        key: None,
        tenant: None,
        priority: Priority::Normal,
        meta: Meta::default(),
        body: serde_json::to_vec(&(group, score)).unwrap_or_default(),
    };
    let letter =
        Letter { envelope, to: Destination::Queue(SCORES.into()), due: None, expires: None, remember: None };
    Some(pack(context, store, letter))
}

/// Whether nothing is amiss if it is stored for nobody.
pub(crate) fn needs_no_copy(letter: &Letter) -> bool {
    [SCORES, DEAD_LETTERED].contains(&letter.envelope.name.as_str())
}

/// Packs what is written to an ancillary store and is not for one. Other apps do not read that store.
pub(crate) fn confine(context: &Context, letters: &mut Vec<Letter>) {
    if context.site.is_ancillary() {
        let stays = |letter: &Letter| {
            is_passing(letter)
                || letter.envelope.name == SEAL
                || matches!(&letter.to, Destination::Queue(queue) if context.wiring.homes.contains_key(queue))
        };
        let confined = |letter| if stays(&letter) { letter } else { pack(context, MAIN, letter) };
        *letters = std::mem::take(letters).into_iter().map(confined).collect();
    }
}

/// What one step has for one store.
#[derive(Default)]
struct Load {
    letters: Vec<(MessageId, Letter)>,
    settled: Vec<MessageId>,
}

struct Relay;

impl Call for Relay {
    fn call<'a>(&'a self, step: &'a mut Step) -> BoxFuture<'a, Result> {
        Box::pin(async move {
            let Step { context, deliveries, output, .. } = step;
            let mut loads = BTreeMap::<&str, Load>::new();
            for (index, delivery) in deliveries.iter().enumerate() {
                unpack(delivery, loads.entry(delivery.key().unwrap_or(MAIN)).or_default())?;
                output.pass_over(index, Outcome::Done);
            }
            let one_store = loads.len() == 1;
            for (store, load) in loads {
                // With several stores the batch is split, so that one that is away holds up only its own.
                deliver(context, store, &load).await.map_err(|(error, wait)| match wait {
                    Some(wait) if one_store => Failure::found(error, Class::Wait(wait)),
                    _ => Failure::found(error, Class::Retry),
                })?;
                if !load.letters.is_empty() {
                    let settled = Label::Settled(load.letters.iter().map(|(receipt, _)| *receipt).collect());
                    let mut word = letter(&deliveries[0]);
                    word.envelope.id = context.entropy.message_id();
                    (word.envelope.meta, word.envelope.body) = Default::default();
                    output.effects.letters.push(parcel(context, store, &settled, word));
                }
            }
            Ok(())
        })
    }
}

fn unpack(delivery: &Delivery, load: &mut Load) -> Result {
    let mut parts = delivery.body().splitn(2, |byte| *byte == b'\n');
    let label = serde_json::from_slice(parts.next().unwrap_or_default()).map_err(|error| {
        Failure::found(
            faults::UNDECODABLE.error(format!("the parcel's label is damaged: {error}")),
            Class::Permanent,
        )
    })?;
    match label {
        Label::Settled(receipts) => load.settled.extend(receipts),
        Label::Message { receipt, to, name, key, priority, expires } => {
            let (Letter { envelope, .. }, expires) =
                (letter(delivery), expires.map(|due| Due::At(due.from(delivery.stored.sent_at))));
            let (priority, body) = (Priority::ALL.get(priority), parts.next().unwrap_or_default().into());
            let envelope =
                Envelope { name, key, priority: priority.copied().unwrap_or_default(), body, ..envelope };
            load.letters.push((receipt, Letter { envelope, to, due: None, expires, remember: None }));
        }
    }
    Ok(())
}

/// An error comes with how long to wait, unless it is the message's fault.
async fn deliver(context: &Arc<Context>, store: &str, load: &Load) -> Result<(), (Error, Option<Duration>)> {
    let pause = context.entropy.jitter(context.wiring.settings.heartbeat / 2);
    let site = match context.directory.find(StoreId::of(store)).await.map_err(|error| (error, Some(pause)))? {
        Some(site) => site,
        // Another build of the app has it.
        None if store.contains('/') => {
            let message = format!("this node has no ancillary store {store:?} to relay to");
            return Err((faults::NO_HANDLER.error(message), Some(pause)));
        }
        None if load.letters.is_empty() => return Ok(()),
        None => {
            return Err((
                faults::UNKNOWN_TENANT.error(format!("there is no store {store:?} to relay to")),
                None,
            ));
        }
    };
    let away = |error| (error, Some(site.brake_wait().max(pause)));
    let there = context.at(&site).await.map_err(away)?;
    let received =
        there.guard_as("relay", true, there.store.receive(&load.letters, &load.settled, RECEIPT_KEPT)).await;
    let sent = received.map_err(|error| if error.is_transient() { away(error) } else { (error, None) })?;
    context.monitor.count(Counter::Relayed, sent.len());
    let is_missed =
        |id| load.letters.iter().any(|(_, letter)| letter.envelope.id == id && !needs_no_copy(letter));
    for unheard in sent.iter().filter(|sent| sent.copies == 0 && !sent.duplicate && is_missed(sent.id)) {
        let message = format!("no subscription takes the message {}, which was relayed", unheard.id);
        context.monitor.report(PARCEL, &faults::NO_SUBSCRIPTION.error(message));
    }
    there.wake(if load.letters.is_empty() { Wake::NONE } else { Wake::MESSAGES });
    if load.letters.iter().any(|(_, letter)| letter.envelope.name == SCORES) {
        there.signals.folder.notify_one();
        there.wake(Wake::TIMERS);
    }
    Ok(())
}
