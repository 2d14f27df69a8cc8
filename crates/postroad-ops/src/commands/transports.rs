//! `postroad transports`.

use postroad_core::store::Store;

use super::console::{Console, Result, Table};
use crate::views::transports;

pub(super) async fn run(console: &Console, store: &dyn Store) -> Result {
    let mut table = Table::new(console.json, &["APP", "KIND", "NAME", "ENDPOINT", "NODE", "STATE", "ERROR"]);
    for it in transports::list(store).await? {
        let error = it.error.as_deref().unwrap_or("-");
        table.row(&it, &[&it.app, &it.kind, &it.name, &it.endpoint, &it.node, &it.state, &error])?;
    }
    table.finish("running relays or listeners")
}
