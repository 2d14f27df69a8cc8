//! A node's process, from both sides.

use std::env;
use std::fs::File;
use std::process::Stdio;
use std::sync::Arc;

use postroad_stores::{Scratch, StoreOptions};
use tokio::process::Child;
use tokio::time::sleep;

use super::books::Books;
use super::{GLANCE, Result, bank, proxy};
use crate::commands::child;

/// The name of the scratch store, and on PostgreSQL the address of the node's proxy.
const ORDERS: &str = "POSTROAD_VERIFY_NODE";

pub(super) fn start(scratch: &str, proxy: &str, log: Option<&File>) -> Result<Child> {
    let mut command = child::command(ORDERS, &format!("{scratch} {proxy}"))?;
    // In a group of its own Ctrl-C does not reach it, and it gets SIGHUP if it is paused when this process dies.
    command.process_group(0).stdout(Stdio::null());
    command.stderr(log.map(File::try_clone).transpose()?.map_or_else(Stdio::null, Stdio::from));
    Ok(command.spawn().map_err(|error| format!("cannot start a node: {error}"))?)
}

/// Present in a node's process.
pub(super) fn orders() -> Option<String> {
    env::var(ORDERS).ok()
}

/// Runs the node, until the process that has started it is gone.
pub(super) async fn serve(store: &StoreOptions, orders: &str) -> Result {
    let (name, address) =
        orders.split_once(' ').ok_or_else(|| format!("{ORDERS} is for `verify` alone: unset it"))?;
    let scratch = Scratch::named(store, name.into())?;
    let options = proxy::through(scratch.options(), address)?.migrate(false);
    child::end_with_parent()?;
    let books = Arc::new(Books::of(&scratch)?);
    loop {
        match Box::pin(bank::app(&books).start(options.clone())).await {
            Ok(node) => return Ok(node.stopped().await?),
            // A fault may strike while it starts. One that never can leaves its work stranded.
            Err(error) => tracing::warn!(target: "postroad", "could not start: {error}"),
        }
        sleep(GLANCE).await;
    }
}
