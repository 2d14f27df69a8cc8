//! Why a message waits for a group or for a limit.

use std::collections::BTreeSet;

use postroad_core::groups::{GroupRecord, Halt, Membership};
use postroad_core::store::Stored;
use postroad_core::{Result, StoreId, faults};

use super::Reason;
use crate::doctor::Exam;
use crate::doctor::finding::counted;

async fn group(exam: &Exam, Membership { name, store }: &Membership) -> Result<Option<GroupRecord>> {
    let site = exam.context.directory.find(store.as_deref().map_or(StoreId::MAIN, StoreId::of)).await?;
    let Some(site) = site else { return Ok(None) };
    let found = exam.context.at(&site).await?.store.groups(store.as_deref(), name, false, 1).await?;
    Ok(found.into_iter().find(|group| group.name == *name))
}

fn command(verb: &str, Membership { name, store }: &Membership) -> String {
    format!(
        "`postroad groups {verb} {name}{}`",
        store.as_ref().map(|store| format!(" --in {store}")).unwrap_or_default()
    )
}

/// For one that is cancelled, seals a group, is in a paused one, or was put off.
pub(super) async fn of(exam: &Exam, message: &Stored) -> Result<Option<Reason>> {
    let meta = message.meta().unwrap_or_default();
    let reason = |state, sentence: String| Reason::new(exam, message.id, state, sentence);
    if message.is_withdrawn() {
        return Ok(Some(reason(
            "cancelling",
            "was cancelled, and is removed when a node comes to it or its step ends".into(),
        )));
    }
    if let Some(sealed) = meta.seals.as_deref().filter(|_| meta.counts.is_none())
        && let Some(record) = group(exam, sealed).await?
    {
        let pending = counted(record.score.counts().pending(), "member");
        let waits =
            reason("group", format!("waits for the group {:?}, which has {pending} left", sealed.name));
        return Ok(Some(waits.remedy(format!("See {}.", command("show", sealed)))));
    }
    if let Some(own) = meta.group.as_deref()
        && group(exam, own).await?.is_some_and(|record| record.halt == Halt::Paused && record.ended.is_none())
    {
        let paused = reason(
            "group-paused",
            format!("waits, unless it is running, since its group {:?} is paused", own.name),
        );
        return Ok(Some(paused.remedy(format!("Run {}.", command("resume", own)))));
    }
    let aside = message.lane.is_key().then(|| message.receipt(None));
    let may_be_put_off = aside.is_some() || message.due > exam.store().now().await?;
    if may_be_put_off && exam.store().notes(message.id, aside).await?.line.is_some_and(|line| line.0 >= 0) {
        let put_off = reason("limited", "was put off, and comes back when a permit is near".into());
        return with_limits(exam, message, put_off.fault(faults::LIMIT_REACHED)).await.map(Some);
    }
    Ok(None)
}

/// Adds the limits that its type is under, which may be what it waits for.
pub(super) async fn with_limits(exam: &Exam, message: &Stored, reason: Reason) -> Result<Reason> {
    let members = exam.main().members().await?;
    let nodes = members.iter().filter(|(_, node)| node.handles.contains(&message.address));
    let limited = nodes.flat_map(|(_, node)| &node.limited).filter(|(name, _)| *name == message.address.name);
    let names = BTreeSet::from_iter(limited.map(|(_, limit)| limit));
    if names.is_empty() {
        return Ok(reason);
    }
    let limits = exam.main().limits().await?.into_iter().filter(|limit| names.contains(&limit.name));
    let limits = Vec::from_iter(limits.map(|limit| format!("{:?} ({})", limit.name, limit.terms())));
    let sentence = format!("{}; it needs a permit of the limit {}", reason.sentence, limits.join(" and of "));
    Ok(Reason { sentence, ..reason }
        .remedy("See `postroad limits list`, and raise a limit with `postroad limits set`."))
}
