//! Relays and listeners.

use postroad_core::store::MAIN;

use super::prelude::*;
use crate::views::transports::{self, Transport};

pub(super) fn add(routes: Routes) -> Routes {
    routes
        .tab("transports", "Transports", "M4 8h15l-4-4M20 16H5l4 4")
        .page("transports", async |v: Visit, Nothing {}| Ok(html(&Page { links: list(&v).await?, v: &v })))
        .reading("transports", "List the relays and listeners of each node", async |v: Visit, Nothing {}| {
            list(&v).await.map(Paged::whole)
        })
}

async fn list(v: &Visit) -> Result<Vec<Transport>> {
    transports::list(&**v.bus.in_store(MAIN).await?.store()).await
}

#[derive(Template)]
#[template(path = "transports.html")]
struct Page<'a> {
    v: &'a Visit,
    links: Vec<Transport>,
}
