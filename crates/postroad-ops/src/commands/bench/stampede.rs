//! An outage replayed: a large store that throttles writes and allows few connections, a backlog of overdue timers,
//! live traffic, and five more nodes that start at once.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join, try_join_all};
use indicatif::ProgressBar;
use postroad_core::{Correlation, lock};
use postroad_engine::{self as engine, App, Bus, Flow, Json, Message, Node, Outgoing, Step, Workflow};
use postroad_stores::{Scratch, StoreOptions};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::ballast::Ballast;
use super::proxy::Proxy;
use super::scenarios::{DAY, Work, check, fill, stored, until, work};
use super::{Result, percentiles};

const DEFINITIONS: usize = 100;
const NEW_NODES: usize = 5;
pub(super) const CONNECTION_LIMIT: usize = 60;
/// So 20,000 rows a second.
const ROW_TIME: Duration = Duration::from_micros(50);
/// Between two live workflows.
const PERIOD: Duration = Duration::from_millis(20);
const NUMBER: Correlation<usize> = Correlation::new("number");

#[derive(Debug, Serialize)]
pub(super) struct Run {
    pub governed: bool,
    pub quiet_p99_ms: f64,
    /// Of the live work, until the backlog had cleared or the run was ended.
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub cleared_after_seconds: Option<f64>,
    pub refused_connections: usize,
    pub most_connections: usize,
    pub seconds: Vec<Second>,
}

#[derive(Debug, Serialize)]
pub(super) struct Second {
    /// Of the live work that began in it.
    pub slowest_ms: f64,
    pub backlog: usize,
    pub connections: usize,
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { quiet_p99_ms, p50_ms, p99_ms, refused_connections, most_connections, .. } = self;
        let outcome = match self.cleared_after_seconds {
            Some(seconds) => format!("cleared after {seconds} s"),
            None => format!("{} still overdue", self.seconds.last().map_or(0, |second| second.backlog)),
        };
        write!(
            f,
            "governor {}: {outcome}; live p50 {p50_ms} ms and p99 {p99_ms} ms, against \
             {quiet_p99_ms} ms when quiet; up to {most_connections} connections, and {refused_connections} refused",
            if self.governed { "on" } else { "off" }
        )
    }
}

#[derive(Serialize, Deserialize)]
struct Begin {
    n: usize,
    sleeps: bool,
}

impl Message for Begin {
    const NAME: &str = "begin";
    type Codec = Json;
}

async fn workflow(Begin { n, sleeps }: Begin, flow: Flow) -> engine::Result {
    match sleeps {
        true => flow.sleep(DAY).await,
        false => flow.send(work(n)),
    }
    Ok(())
}

fn begin(n: usize, definitions: usize, sleeps: bool) -> Outgoing {
    let definition = format!("bench/w{}", n % definitions);
    Outgoing::new(&Begin { n, sleeps })
        .queue(definition)
        .key(format!("{n}{sleeps}"))
        .id(format!("{n}{sleeps}"))
}

/// For each live workflow, when its send began, and how much later the handler of its message did.
#[derive(Default)]
struct Live {
    definitions: usize,
    period: Duration,
    probes: Mutex<Vec<(Instant, Option<Duration>)>>,
    handled: AtomicUsize,
    stopped: AtomicBool,
}

impl Live {
    async fn handle(&self, Work { n, .. }: Work, _: &mut Step) -> engine::Result {
        if let Some((sent, took @ None)) = lock(&self.probes).get_mut(n) {
            *took = Some(sent.elapsed());
            self.handled.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    /// Sends on time, however slow the earlier sends are.
    async fn send(&self, bus: &Bus) {
        let (mut ticks, mut sends) = (tokio::time::interval(self.period), JoinSet::new());
        while !self.stopped.load(Relaxed) {
            ticks.tick().await;
            let (bus, definitions, n) = (bus.clone(), self.definitions, lock(&self.probes).len());
            lock(&self.probes).push((Instant::now(), None));
            while sends.try_join_next().is_some() {}
            sends.spawn(async move {
                while bus.send(begin(n, definitions, false)).await.is_err() {
                    sleep(PERIOD * 5).await;
                }
            });
        }
        sends.join_all().await;
    }

    /// One that still waits counts with its wait so far.
    fn between(&self, from: Instant, to: Instant) -> Vec<Duration> {
        lock(&self.probes)
            .iter()
            .filter(|(sent, _)| (from..to).contains(sent))
            .map(|(sent, took)| took.unwrap_or_else(|| sent.elapsed()))
            .collect()
    }
}

/// Starts a node as an orchestrator would: again, if it fails.
async fn start(live: &Arc<Live>, options: StoreOptions) -> Result<Node> {
    let define = |app: App, n| {
        app.workflow(
            Workflow::new(format!("w{n}"), workflow)
                .start(|begin, _| NUMBER.of(begin.n * 2 + usize::from(begin.sleeps))),
        )
    };
    loop {
        let app =
            (0..live.definitions).fold(App::new("bench").handle_with(live.clone(), Live::handle), define);
        match app.start(options.clone()).await {
            Err(error) if error.is_transient() => sleep(Duration::from_secs(1)).await,
            node => return Ok(node?),
        }
    }
}

fn completed(node: &Node) -> usize {
    node.bus().monitor().counted(postroad_core::Counter::InstancesCompleted) as usize
}

/// With a `governed` run to compare with, it turns the governor off. It may then never clear, so it ends when that did.
pub(super) async fn run(
    scratch: &Scratch,
    bus: &Bus,
    (timers, quiet, small): (usize, Duration, bool),
    governed: Option<&Run>,
    progress: &ProgressBar,
) -> Result<Run> {
    let limit = governed.map(|run| Duration::from_secs(run.seconds.len() as u64));
    let governed = governed.is_none();
    Ballast::aging(timers as u32 * 20).fill(scratch, bus, progress).await?;
    progress.set_message("starting workflows");
    let (definitions, period) = if small { (3, PERIOD * 10) } else { (DEFINITIONS, PERIOD) };
    let live = Arc::new(Live { definitions, period, ..Live::default() });
    let filler = start(&live, scratch.options().clone()).await?;
    fill(bus, timers, |n| begin(n, definitions, true), &ProgressBar::hidden()).await?;
    filler.until_idle().await?;
    filler.shutdown().await?;
    // From here on the clock is read from a table, in both phases alike.
    bus.store().shift_clock(1).await?;
    super::ballast::vacuum(scratch, bus).await?;

    let (proxy, mut options) = (Proxy::new(scratch.options())?, Vec::new());
    proxy.state().connection_limit = Some(CONNECTION_LIMIT);
    proxy.state().row_time = Some(ROW_TIME);
    for _ in 0..=NEW_NODES {
        // What a node would take by default, if the limit were the server's own.
        let node = proxy.node()?.server_connections(CONNECTION_LIMIT / 2);
        options.push(if governed { node } else { node.ungoverned() });
    }
    let first = start(&live, options.remove(0)).await?;
    let (nodes, mut samples) = (Mutex::new(Vec::new()), Vec::new());
    let stampede = async {
        progress.set_message("measuring when quiet");
        sleep(quiet / 4).await;
        let calm = Instant::now();
        sleep(quiet).await;

        progress.set_message("catching up");
        progress.set_length(timers as u64);
        bus.store().shift_clock((DAY + DAY / 24).as_micros() as i64).await?;
        let began = Instant::now();
        let starting = try_join_all(options.into_iter().map(async |options| {
            let node = start(&live, options).await?;
            lock(&nodes).push(node);
            Result::Ok(())
        }));
        let clearing = until("the backlog to clear", || {
            let completed = completed(&first) + lock(&nodes).iter().map(completed).sum::<usize>();
            // A live workflow has completed by the time that its message is handled.
            let backlog = timers.saturating_sub(completed.saturating_sub(live.handled.load(Relaxed)));
            progress.set_position((timers - backlog) as u64);
            let connections = proxy.state().nodes.iter().map(|seen| seen.connections).sum::<usize>();
            samples.resize(samples.len().max(began.elapsed().as_secs() as usize + 1), (backlog, 0));
            samples.last_mut().into_iter().for_each(|last| *last = (backlog, connections.max(last.1)));
            backlog == 0
        });
        let cleared = timeout(limit.unwrap_or(Duration::MAX), try_join(starting, clearing)).await;
        Result::Ok((calm, began, Instant::now(), cleared.ok().transpose()?.is_some()))
    };
    let mut sending = Box::pin(live.send(first.bus()));
    let (calm, began, ended, cleared) = tokio::select! {
        outcome = stampede => outcome?,
        () = &mut sending => return Err("the live traffic stopped".into()),
    };
    live.stopped.store(true, Relaxed);
    if cleared {
        (&mut sending).await;
        first.until_idle().await?;
        check("live workflows handled", live.handled.load(Relaxed) as u64, lock(&live.probes).len())?;
        check("messages and timers left", stored(bus).await?, 0)?;
        let running = bus.store().instances(&Default::default(), None, 1).await?;
        check("instances left running", running.len() as u64, 0)?;
    }
    drop(sending);

    let refused_connections = proxy.state().nodes.iter().map(|seen| seen.refused).sum();
    check("connections refused", if governed { refused_connections as u64 } else { 0 }, 0)?;
    let second = |(n, (backlog, connections)): (usize, (usize, usize))| {
        let from = began + Duration::from_secs(n as u64);
        let slowest = live.between(from, from + Duration::from_secs(1)).into_iter().max().unwrap_or_default();
        Second { slowest_ms: slowest.as_micros() as f64 / 1000.0, backlog, connections }
    };
    let seconds = Vec::from_iter(samples.into_iter().enumerate().map(second));
    let [p50_ms, p99_ms] = percentiles(live.between(began, ended)).map(Option::unwrap_or_default);

    let nodes = std::mem::take(&mut *lock(&nodes));
    let stopped = join_all(nodes.into_iter().chain([first]).map(Node::shutdown)).await;
    // Without the governor, a node may get no connection to leave by.
    stopped.into_iter().filter(|_| governed).collect::<postroad_core::Result<()>>()?;
    Ok(Run {
        governed,
        quiet_p99_ms: percentiles(live.between(calm, began))[1].unwrap_or_default(),
        p50_ms,
        p99_ms,
        cleared_after_seconds: cleared.then(|| ((ended - began).as_secs_f64() * 10.0).round() / 10.0),
        refused_connections,
        most_connections: seconds.iter().map(|second| second.connections).max().unwrap_or(0),
        seconds,
    })
}
