//! What an erasure does to views.
//!
//! A document may hold other data than the subject's, so it cannot just begin again from its default. It is replaced
//! by a gap, which reads as no document and takes no event, until a rebuild has made it anew.

use postroad_core::Result;
use postroad_core::readers::{ReaderKind, ReaderState};
use postroad_core::store::{EventWork, Folder, Key, ReaderLock};

use super::records::{self, IDLE};
use crate::context::Context;

/// The body of a gap, which is no JSON.
pub(super) const GAP: &str = "";

/// When this returns, no batch of a view that had begun before can still commit.
pub(crate) async fn fence_views(context: &Context) -> Result<()> {
    let all = ReaderState::all(&context.guard(false, context.store.readers(None)).await?);
    for view in all.iter().filter(|state| state.record.kind == ReaderKind::View) {
        records::steer(context, &view.name, |_, _| Ok(None)).await?;
    }
    Ok(())
}

/// It is the first call of its transaction.
pub(crate) async fn drop_documents(work: &mut dyn EventWork, view: &str, keys: &[Key]) -> Result<()> {
    let Some(mut state) = records::parse(view, &work.lock_reader(view, ReaderLock::Alone(IDLE)).await?)?
    else {
        return Ok(());
    };
    let record = &mut state.record;
    let rebuild = record.rebuild.as_ref().map(|rebuild| rebuild.generation);
    for generation in record.litter.iter().copied().chain(rebuild).chain([record.generation]) {
        let folder = Folder::view(view, generation);
        let found = work.documents(&folder, keys, false).await?;
        record.has_gaps |= !found.is_empty();
        let gaps = Vec::from_iter(found.into_iter().map(|(key, _)| (key, Some(GAP.into()))));
        work.put_documents(&folder, &gaps).await?;
    }
    records::put(work, &state.rows(), None).await
}
