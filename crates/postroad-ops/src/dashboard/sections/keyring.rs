//! Keys, erasures and legal holds. Changing them takes the root key or cannot be undone, and so is left to commands.

use super::prelude::*;
use crate::views::keyring::{self, Erasure, Hold, RingKey};

pub(super) fn add(routes: Routes) -> Routes {
    routes
        .tab("keyring", "Keyring", "M4 12a4 4 0 1 0 8 0a4 4 0 1 0-8 0M12 12h8v4M16 12v3")
        .page("keyring", async |v: Visit, page| {
            let (keys, erasures) = (keys(v.clone(), Nothing {}).await?, erasures(v.clone(), page).await?);
            let holds = holds(v.clone(), Part { after: None, limit: None }).await?;
            Ok(html(&Page { keys, erasures, holds, v: &v }))
        })
        .reading("keyring", "List the keys, with how many data keys each wraps", keys)
        .reading("keyring/erasures", "List the erasures, oldest first", erasures)
        .reading("keyring/holds", "List the subjects that are under a legal hold", holds)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Part {
    after: Option<String>,
    limit: Option<usize>,
}

#[derive(Template)]
#[template(path = "keyring.html")]
struct Page<'a> {
    v: &'a Visit,
    keys: Cached<Paged<RingKey>>,
    erasures: Paged<Erasure>,
    holds: Paged<Hold>,
}

async fn keys(v: Visit, Nothing {}: Nothing) -> Result<Cached<Paged<RingKey>>> {
    let bus = v.bus.clone();
    v.cached("", async move { keyring::keys(&bus).await.map(Paged::whole) }).await
}

async fn erasures(v: Visit, Part { after, limit }: Part) -> Result<Paged<Erasure>> {
    let erasures = v
        .bus
        .keyring()
        .erasures(after.map(|after| parsed("after", &after)).transpose()?.unwrap_or(0))
        .await?;
    // A page of the keyring's has no more than 1,000.
    let rows = rows(limit)?.min(999);
    Ok(Paged::first(erasures.into_iter().map(Erasure::from), rows, |erasure| erasure.number.to_string()))
}

async fn holds(v: Visit, Part { after, limit }: Part) -> Result<Paged<Hold>> {
    let rows = rows(limit)?;
    let holds =
        keyring::holds(&v.bus, after.map(|after| parsed("after", &after)).transpose()?, rows + 1).await?;
    Ok(Paged::first(holds.into_iter(), rows, |hold| hold.id.clone()))
}
