//! One tenant's latency: first alone, and then while another's flood is drained from the same queue.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use postroad_core::lock;
use postroad_engine::{App, Bus, Node, Outgoing, Step};
use postroad_stores::Scratch;
use tokio::time::MissedTickBehavior;

use super::scenarios::{KEYS, STUCK, Work, all_committed, check, fill, start, stored, work};
use super::{Figures, Result, per_second, percentiles};

const BUSY: &str = "busy";
const CALM: &str = "calm";
const PERIOD: Duration = Duration::from_millis(10);
const QUIET_SENDS: usize = 500;

/// Every other message has a key.
fn message(tenant: &str, n: usize) -> Outgoing {
    let message = work(n).tenant(tenant);
    if n.is_multiple_of(2) { message } else { message.key((n / 2 % KEYS).to_string()) }
}

/// What the handler saw.
#[derive(Default)]
struct Tally {
    flood: Vec<AtomicBool>,
    drained: AtomicUsize,
    /// For each message of the calm tenant, when its send began, and how much later its handler did.
    probes: Mutex<Vec<(Instant, Option<Duration>)>>,
    twice: AtomicUsize,
}

impl Tally {
    async fn handle(&self, Work { n, .. }: Work, step: &mut Step) -> postroad_engine::Result {
        let again = if step.delivery().tenant() == Some(BUSY) {
            self.drained.fetch_add(1, Relaxed);
            self.flood.get(n).is_none_or(|ran| ran.swap(true, Relaxed))
        } else {
            lock(&self.probes).get_mut(n).is_none_or(|(sent, took)| took.replace(sent.elapsed()).is_some())
        };
        self.twice.fetch_add(usize::from(again), Relaxed);
        Ok(())
    }

    /// Sends 100 messages a second as the calm tenant, until that is `enough`. Returns how many.
    async fn probe(&self, node: &Node, mut enough: impl FnMut(usize) -> bool) -> Result<usize> {
        // The node's own start is over by then.
        let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + PERIOD * 20, PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let (first, mut sent) = (lock(&self.probes).len(), 0);
        while sent == 0 || !enough(sent) {
            ticks.tick().await;
            lock(&self.probes).push((Instant::now(), None));
            node.bus().send(message(CALM, first + sent)).await?;
            sent += 1;
        }
        Ok(sent)
    }
}

pub(super) async fn run(
    scratch: &Scratch,
    bus: &Bus,
    messages: usize,
    progress: &ProgressBar,
) -> Result<Figures> {
    let flood = (0..messages).map(|_| AtomicBool::new(false)).collect();
    let tally = Arc::new(Tally { flood, ..Tally::default() });
    let app = || App::new("bench").handle_with(tally.clone(), Tally::handle);

    progress.set_message("measuring when quiet");
    let node = start(app(), scratch, bus).await?;
    let quiet = tally.probe(&node, |sent| sent >= QUIET_SENDS.min(messages)).await?;
    all_committed(&[&node], quiet, &ProgressBar::hidden()).await?;
    node.shutdown().await?;

    // With no node running, so that the whole flood lies ahead.
    fill(bus, messages, |n| message(BUSY, n), progress).await?;

    progress.set_message("handling");
    let started = Instant::now();
    let node = start(app(), scratch, bus).await?;
    let mut last = (0, started);
    let is_over = |_| {
        let drained = tally.drained.load(Relaxed);
        progress.set_position(drained as u64);
        if drained > last.0 {
            last = (drained, Instant::now());
        }
        drained >= messages || last.1.elapsed() > STUCK
    };
    let flooded = tally.probe(&node, is_over).await?;
    all_committed(&[&node], messages + flooded, progress).await?;
    let took = started.elapsed();
    node.shutdown().await?;

    let mut latencies = Vec::from_iter(lock(&tally.probes).iter().filter_map(|(_, took)| *took));
    let handled = tally.flood.iter().filter(|ran| ran.load(Relaxed)).count() + latencies.len();
    check("messages handled twice", tally.twice.load(Relaxed) as u64, 0)?;
    check("messages handled", handled as u64, messages + quiet + flooded)?;
    check("messages left", stored(bus).await?, 0)?;
    let ([p50_ms, p99_ms], [quiet_p50_ms, quiet_p99_ms]) =
        (percentiles(latencies.split_off(quiet)), percentiles(latencies));
    let per_second = Some(per_second(messages, took));
    Ok(Figures { per_second, p50_ms, p99_ms, quiet_p50_ms, quiet_p99_ms, ..Figures::default() })
}
