//! The time from `kill -9` of a node until its message runs on another.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Instant;

use indicatif::ProgressBar;
use postroad_engine::{self as engine, App, Bus, Step};
use postroad_stores::{Scratch, StoreOptions};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::scenarios::{STUCK, Work, all_committed, check, stored, work};
use super::{Figures, Result};
use crate::commands::{child, console};

/// The name of the scratch store. It is set in the process that is to be killed.
pub(super) const ORDERS: &str = "POSTROAD_BENCH_NODE";
const BEGUN: &str = "begun";

async fn hang(_: Work, _: &mut Step) -> engine::Result {
    // If nobody reads this, the process is about to end.
    let _ = console::print(BEGUN);
    std::future::pending().await
}

async fn tell(ran: &Notify, _: Work, _: &mut Step) -> engine::Result {
    ran.notify_one();
    Ok(())
}

/// Runs the node that is to be killed.
pub(super) async fn serve(store: &StoreOptions, scratch: String) -> Result<()> {
    child::end_with_parent()?;
    let options = Scratch::named(store, scratch)?.options().clone().migrate(false);
    let _node = App::new("bench").handle(hang).start(options).await?;
    std::future::pending().await
}

pub(super) async fn run(scratch: &Scratch, bus: &Bus, progress: &ProgressBar) -> Result<Figures> {
    progress.set_message("waiting for a dead node's message");
    bus.send(work(0)).await?;
    let mut victim = child::command(ORDERS, scratch.name())?.stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(victim.stdout.take().ok_or("the node has no output")?).lines();
    let begun = async {
        while lines.next_line().await?.ok_or("the node that was to be killed has ended")? != BEGUN {}
        Result::Ok(())
    };
    timeout(STUCK, begun).await.map_err(|_| "the message did not begin")??;

    let ran = Arc::new(Notify::new());
    let heir = App::new("bench").handle_with(ran.clone(), tell).start(scratch.options().clone()).await?;
    victim.kill().await?;
    let killed = Instant::now();
    timeout(STUCK, ran.notified()).await.map_err(|_| "the message did not run again")?;
    let recovery_ms = Some(killed.elapsed().as_millis() as u64);
    all_committed(&[&heir], 1, progress).await?;
    heir.shutdown().await?;
    check("messages left", stored(bus).await?, 0)?;
    Ok(Figures { messages: 1, recovery_ms, ..Figures::default() })
}
