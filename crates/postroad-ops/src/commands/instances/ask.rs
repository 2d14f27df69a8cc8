//! Sending an instance an operator's request, and saying what will become of it.

use postroad_core::faults;
use postroad_core::store::{Record, Status, Store};
use postroad_engine::{Bus, InstanceReport, Outgoing};
use serde_json::json;

use super::find::named;
use crate::commands::console::{Console, Result, Stop, say};

/// Refuses what a node would pass over.
pub(super) fn check_status(record: &Record, verb: &str, [this, that]: [Status; 2]) -> Result {
    let Record { kind, id, status, .. } = record;
    if ![this, that].contains(status) {
        return Err(Stop::Failed(format!(
            "cannot {verb} {}: it is {status}, and not {this} or {that}; see `postroad {kind}s show {id}`",
            named(record)
        )));
    }
    check_sound(record)
}

/// Refuses what a node would dead-letter. An instance of a newer build waits for that build.
fn check_sound(record: &Record) -> Result {
    match InstanceReport::of(record) {
        Err(error) if !error.is(faults::STATE_NEWER) => Err(error.into()),
        _ => Ok(()),
    }
}

/// Whether it is live, and a node can do nothing with it but abandon it.
pub(in crate::commands) fn is_damaged(record: &Record) -> bool {
    record.until.is_none() && check_sound(record).is_err()
}

/// Sends `message`, which asks to `verb` the instance that is called `name`.
pub(in crate::commands) async fn ask(
    console: &Console,
    bus: &Bus,
    record: &Record,
    verb: &str,
    name: &str,
    message: Outgoing,
) -> Result {
    let sent = bus.send(message).await?;
    let data = json!({
        "asked": verb, "id": record.id, "type": record.definition, "tenant": record.tenant, "message": sent.id,
    });
    console.done(format!("asked to {verb} {name}"), data)?;
    // The request is stored, so the command must not now seem to have failed.
    say(prospect(&**bus.store(), &record.definition).await.unwrap_or("it waits for a node".into()));
    Ok(())
}

/// Addresses a message by the generated id, so that it cannot reach a later instance with the same correlation.
pub(in crate::commands) fn addressed(message: Outgoing, record: &Record) -> Outgoing {
    record.tenant.iter().fold(message.to(&record.definition, record.id), Outgoing::tenant)
}

async fn prospect(store: &dyn Store, definition: &str) -> Result<String> {
    let members = store.members().await?;
    let runs = members.iter().flat_map(|(_, node)| &node.definitions).any(|(name, _)| name == definition);
    Ok(if store.depths().await?.iter().any(|depth| depth.queue == definition && depth.paused) {
        format!("the queue {definition:?} is paused, so it waits for `postroad queues resume`")
    } else if runs {
        "a node will carry it out".into()
    } else {
        format!("no node runs {definition:?} now, so it waits for one")
    })
}
