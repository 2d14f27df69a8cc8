//! Following the erasures that a process has verified which could not reach this app's stores: a command, another
//! app, or another service with the same keys.
//!
//! Each store notes how far it has been swept, so one that is restored is swept again from there.

use std::sync::Arc;

use postroad_core::store::{ErasureRow, Folder, Key, SubjectList};
use postroad_core::{Result, Timestamp};

use super::sources::drop_all_made;
use crate::agents::commit;
use crate::context::Context;
use crate::steps::Output;

const PAGE: usize = 100;

/// An erasure's number, and its time, since a number is given again after a restore of the keys. It is a stored format.
type Place = (i64, Timestamp);

fn place(erasure: &ErasureRow) -> Place {
    (erasure.number, erasure.at)
}

/// Drops what was made from the subjects of the verified erasures, up to the first that is not. `swept` spares it
/// the stores while there is nothing new.
pub(super) async fn sweep(main: &Arc<Context>, swept: &mut i64) -> Result<()> {
    let keys = main.vault.store().await?;
    if keys.key_edition().await?.erasure == *swept {
        return Ok(());
    }
    let folder = Folder { owner: String::new(), name: "swept".into() };
    let key: Key = (String::new(), main.wiring.app_name().into());
    let register = main.directory.register();
    let (mut stores, mut after) = (vec![main.clone()], i64::MAX);
    for site in Vec::from_iter(register.guests.values().filter(|site| site.is_ancillary())) {
        stores.push(main.at(site).await?);
    }
    for context in &stores {
        let (noted, _) = context.guard(false, context.store.document(&folder, &key)).await?;
        let noted = noted.and_then(|json| serde_json::from_str::<Place>(&json).ok());
        let number = noted.map_or(0, |(number, _)| number);
        let found = keys.list_subjects(SubjectList::Erased { after: number.saturating_sub(1) }, 1).await?;
        let is_true = found.first().and_then(|row| row.erasure.as_ref()).map(place) == noted;
        after = after.min(if is_true { number } else { 0 });
    }
    loop {
        let (mut subjects, mut last) = (Vec::new(), None);
        for row in keys.list_subjects(SubjectList::Erased { after }, PAGE).await? {
            let Some(erasure) = row.erasure.filter(|erasure| erasure.verified.is_some()) else { break };
            subjects.push(row.subject);
            last = Some(place(&erasure));
        }
        let Some(last) = last else {
            *swept = after;
            return Ok(());
        };
        Box::pin(drop_all_made(main, &subjects, true)).await?;
        for context in &stores {
            let mut transaction = context.guard_as("begin", false, context.store.begin()).await?;
            transaction.put_documents(&folder, &[(key.clone(), serde_json::to_string(&last).ok())]).await?;
            commit(context, None, transaction, Output::default()).await?;
        }
        after = last.0;
    }
}
