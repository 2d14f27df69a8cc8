//! Which snapshots and documents of views were made from a subject's data, and dropping them.
//!
//! Each is noted in the transaction that writes it, under the subject's id in the place of a tenant.

use std::collections::BTreeMap;
use std::sync::Arc;

use postroad_core::store::{EventWork, Folder, Key, Subject};
use postroad_core::{MessageId, Result};
use serde::{Deserialize, Serialize};

use crate::agents::commit;
use crate::context::Context;
use crate::projections;
use crate::steps::Output;

const PAGE: usize = 1_000;

/// It is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Made {
    /// The name of a view or an aggregate.
    pub by: String,
    pub is_view: bool,
    pub key: Key,
}

fn folder() -> Folder {
    Folder { owner: String::new(), name: "sources".into() }
}

pub(crate) async fn note_sources(work: &mut dyn EventWork, sources: Vec<(Subject, Made)>) -> Result<()> {
    let note = |(subject, made): (Subject, Made)| {
        let json = serde_json::to_string(&made).unwrap_or_default();
        ((subject.id().to_string(), MessageId::derive(&["made", &json]).to_string()), Some(json))
    };
    let notes = Vec::from_iter(BTreeMap::from_iter(sources.into_iter().map(note)));
    if notes.is_empty() { Ok(()) } else { work.put_documents(&folder(), &notes).await }
}

/// Drops all that is noted for some subjects, in every store that may have any. With `fences`, a batch of a view that
/// has read their data can no longer commit.
pub(super) async fn drop_all_made(main: &Arc<Context>, subjects: &[Subject], fences: bool) -> Result<()> {
    main.directory.refresh().await?;
    let register = main.directory.register();
    for site in Vec::from_iter([&main.site].into_iter().chain(register.guests.values())) {
        let is_here = |subject: &&Subject| {
            let home = subject.tenant.as_deref().and_then(|tenant| register.store_of(tenant));
            site.is_main() || site.is_ancillary() || home == Some(&*site.name)
        };
        let here = Vec::from_iter(subjects.iter().filter(is_here));
        if here.is_empty() {
            continue;
        }
        let context = main.at(site).await?;
        if fences {
            projections::fence_views(&context).await?;
        }
        for subject in here {
            drop_made(&context, subject).await?;
        }
    }
    Ok(())
}

async fn drop_made(context: &Context, subject: &Subject) -> Result<()> {
    let (folder, from) = (folder(), (subject.id().to_string(), String::new()));
    loop {
        let page = context.guard(false, context.store.documents(&folder, &from, PAGE)).await?;
        let mut makers = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for (note, json) in page.into_iter().take_while(|((id, _), _)| *id == from.0) {
            let made = serde_json::from_str::<Made>(&json).ok();
            let (notes, keys) =
                makers.entry(made.as_ref().map(|it| (it.is_view, it.by.clone()))).or_default();
            notes.push((note, None));
            keys.extend(made.map(|made| made.key));
        }
        if makers.is_empty() {
            return Ok(());
        }
        for (maker, (notes, keys)) in makers {
            let mut transaction = context.guard_as("begin", false, context.store.begin()).await?;
            match maker {
                Some((true, view)) => projections::drop_documents(&mut *transaction, &view, &keys).await?,
                Some((false, aggregate)) => {
                    let gone = Vec::from_iter(keys.into_iter().map(|key| (key, None)));
                    transaction.put_documents(&Folder::snapshots(&aggregate), &gone).await?;
                }
                None => {}
            }
            transaction.put_documents(&folder, &notes).await?;
            commit(context, None, transaction, Output::default()).await?;
            context.wake_all(postroad_core::store::Wake::EVENTS);
        }
    }
}
