//! What each benchmark does.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use postroad_core::store::StoreKind;
use postroad_core::{Counter, lock};
use postroad_engine::{App, Bus, Json, Message, Node, Outgoing, Policy, Step};
use postroad_stores::Scratch;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::{
    Ballast, Features, Figures, Result, Scenario, Watching, agents, events, fairness, instances, per_second,
    percentiles,
};
pub(super) use crate::commands::scratch::sql;

pub(super) const DAY: Duration = Duration::from_secs(86_400);
pub(super) const KEYS: usize = 10_000;
pub(super) const SENDERS: usize = 8;
const BATCH: usize = 500;
/// A run fails when nothing has been handled for this long.
pub(super) const STUCK: Duration = Duration::from_secs(60);

/// About 120 bytes of JSON.
#[derive(Serialize, Deserialize)]
pub(super) struct Work {
    pub n: usize,
    pad: String,
}

impl Message for Work {
    const NAME: &str = "work";
    const QUEUE: Option<&str> = Some("bench");
    type Codec = Json;
}

pub(super) fn work(n: usize) -> Outgoing {
    Outgoing::new(&Work { n, pad: "x".repeat(100) })
}

/// What the handler saw.
struct Tally {
    scenario: Scenario,
    insert: String,
    runs: Vec<AtomicBool>,
    /// How many messages each key has had.
    positions: Vec<AtomicU32>,
    wrong: AtomicUsize,
    starts: Mutex<Vec<(usize, Instant)>>,
}

impl Tally {
    fn note(&self, n: usize) {
        let mut wrong = self.runs.get(n).is_none_or(|ran| ran.swap(true, Relaxed));
        match self.scenario {
            Scenario::Keyed => wrong |= self.positions[n % KEYS].fetch_add(1, Relaxed) as usize != n / KEYS,
            Scenario::Latency => lock(&self.starts).push((n, Instant::now())),
            _ => {}
        }
        self.wrong.fetch_add(usize::from(wrong), Relaxed);
    }

    async fn handle(&self, Work { n, .. }: Work, step: &mut Step) -> postroad_engine::Result {
        self.note(n);
        if self.scenario.inserts() { insert(step, &self.insert, &[n as i64]).await } else { Ok(()) }
    }

    async fn handle_batch(&self, batch: Vec<Work>, step: &mut Step) -> postroad_engine::Result {
        batch.iter().for_each(|work| self.note(work.n));
        insert(step, &self.insert, &Vec::from_iter(batch.iter().map(|work| work.n as i64))).await
    }
}

/// `sql` is the statement up to its rows.
#[cfg_attr(not(any(feature = "sqlite", feature = "postgres")), expect(unused_variables))]
async fn insert(step: &mut Step, sql: &str, numbers: &[i64]) -> postroad_engine::Result {
    #[cfg(feature = "postgres")]
    if step.uses::<sqlx::Postgres>() {
        let query = |rows| sqlx::query(sqlx::AssertSqlSafe(format!("{sql} {rows}")));
        let query = match numbers {
            [n] => query("values ($1)").bind(n),
            _ => query("select unnest($1)").bind(numbers),
        };
        query.execute(step.tx::<sqlx::Postgres>().await?).await?;
    }
    #[cfg(feature = "sqlite")]
    if step.uses::<sqlx::Sqlite>() {
        let query = |rows| sqlx::query(sqlx::AssertSqlSafe(format!("{sql} {rows}")));
        let query = match numbers {
            [n] => query("values ($1)").bind(n),
            _ => query("select value from json_each($1)").bind(serde_json::to_string(numbers)?),
        };
        query.execute(step.tx::<sqlx::Sqlite>().await?).await?;
    }
    Ok(())
}

pub(super) fn check(what: &str, found: u64, expected: usize) -> Result<()> {
    if found == expected as u64 {
        Ok(())
    } else {
        Err(format!("the count is wrong: {found} {what}, not {expected}").into())
    }
}

pub(super) async fn stored(bus: &Bus) -> Result<u64> {
    Ok(bus.store().depths().await?.iter().map(|d| d.ready + d.claimed + d.scheduled + d.dead).sum())
}

pub(super) async fn run(
    scenario: Scenario,
    scratch: &Scratch,
    (messages, to): (usize, &Option<postroad_engine::Endpoint>),
    (ballast, watching, features): (&Ballast, &Watching, &Features),
    progress: &ProgressBar,
) -> Result<Figures> {
    let bus = Bus::connect(scratch.options().clone()).await?;
    progress.set_length(messages as u64);
    let figures = match scenario {
        Scenario::Send => send(&bus, messages, progress).await,
        Scenario::Append => events::append(&bus, messages, progress).await,
        Scenario::Project => events::project(scratch, &bus, messages, progress).await,
        Scenario::Relay => super::relay::run(scratch, &bus, (messages, to), progress).await,
        Scenario::Fairness => fairness::run(scratch, &bus, messages, progress).await,
        Scenario::Agents => agents::run(scratch, &bus, messages, progress).await,
        Scenario::Saga | Scenario::Workflow => {
            instances::run(scenario, scratch, &bus, (messages, ballast), progress).await
        }
        _ => handle(scenario, scratch, &bus, (messages, watching, features), progress).await,
    };
    bus.close().await;
    figures
}

async fn send(bus: &Bus, messages: usize, progress: &ProgressBar) -> Result<Figures> {
    progress.set_message("sending");
    let (mut senders, started) = (JoinSet::new(), Instant::now());
    for sender in 0..SENDERS {
        let (bus, progress) = (bus.clone(), progress.clone());
        senders.spawn(async move {
            for n in (sender..messages).step_by(SENDERS) {
                bus.send(work(n)).await?;
                progress.inc(1);
            }
            Result::Ok(())
        });
    }
    senders.join_all().await.into_iter().collect::<Result<()>>()?;
    let took = started.elapsed();
    check("messages stored", stored(bus).await?, messages)?;
    Ok(Figures { per_second: Some(per_second(messages, took)), ..Figures::default() })
}

async fn handle(
    scenario: Scenario,
    scratch: &Scratch,
    bus: &Bus,
    (messages, watching, features): (usize, &Watching, &Features),
    progress: &ProgressBar,
) -> Result<Figures> {
    let store = bus.store();
    let effects = if store.kind() == StoreKind::Postgres {
        format!("{}.effects", scratch.name())
    } else {
        "effects".into()
    };
    if scenario.inserts() {
        if store.kind() == StoreKind::Memory {
            return Err("the memory store has no tables: use sqlite:// or postgres://".into());
        }
        sql(store, &format!("create table {effects} (n bigint)")).await?;
    }
    let due = store.now().await?.plus(DAY).into();
    let message = |n: usize| match scenario {
        Scenario::Keyed => work(n).key((n % KEYS).to_string()),
        Scenario::Timers => work(n).at(due),
        _ => work(n),
    };
    if scenario != Scenario::Latency {
        fill(bus, messages, |n| features.message(n, message(n)), progress).await?;
    }

    let tally = Arc::new(Tally {
        scenario,
        insert: format!("insert into {effects}"),
        runs: (0..messages).map(|_| AtomicBool::new(false)).collect(),
        positions: (0..KEYS).map(|_| AtomicU32::new(0)).collect(),
        wrong: AtomicUsize::new(0),
        starts: Mutex::default(),
    });
    progress.set_message("handling");
    let app = features.app(match scenario {
        Scenario::Batch => App::new("bench")
            .handle_with(tally.clone(), Tally::handle_batch)
            .policy::<Work>(Policy::new().batch_size(BATCH)),
        _ => App::new("bench").handle_with(tally.clone(), Tally::handle),
    });
    let (app, started) = (watching.prepare(app, bus, "bench").await?, Instant::now());
    let node = if scenario == Scenario::Timers {
        // On SQLite only this handle has the clock that is moved.
        store.shift_clock(DAY.as_micros() as i64).await?;
        app.start_on(store.clone(), Default::default()).await?
    } else {
        start(app, scratch, bus).await?
    };
    let work = async {
        let sends = if scenario == Scenario::Latency {
            trickle(&node, messages, features, progress).await?
        } else {
            Vec::new()
        };
        all_committed(&node, messages, progress).await?;
        features.finish(node.bus(), messages).await.map(|()| sends)
    };
    let (sends, scrapes) = watching.during(node.bus(), work).await;
    let (sends, scrapes, took) = (sends?, Some(scrapes), started.elapsed());
    let fired = node.bus().metrics().get("postroad_timers_fired_total").unwrap_or(0);
    node.shutdown().await?;

    check("timers fired", fired, if scenario == Scenario::Timers { messages } else { 0 })?;
    check("messages handled twice or out of order", tally.wrong.load(Relaxed) as u64, 0)?;
    check("messages handled", tally.runs.iter().filter(|ran| ran.load(Relaxed)).count() as u64, messages)?;
    check("messages left", stored(bus).await?, 0)?;
    if scenario.inserts() {
        let rows = sql(store, &format!("select count(*) from {effects}")).await?;
        check("rows inserted", rows.unwrap_or(0) as u64, messages)?;
    }
    if scenario != Scenario::Latency {
        return Ok(Figures { per_second: Some(per_second(messages, took)), scrapes, ..Figures::default() });
    }
    let [p50_ms, p99_ms] =
        percentiles(lock(&tally.starts).iter().map(|(n, start)| *start - sends[*n]).collect());
    Ok(Figures { p50_ms, p99_ms, scrapes, ..Figures::default() })
}

pub(super) async fn start(app: App, scratch: &Scratch, bus: &Bus) -> Result<Node> {
    Ok(match bus.store().kind() {
        StoreKind::Memory => app.start_on(bus.store().clone(), Default::default()).await?,
        _ => app.start(scratch.options().clone()).await?,
    })
}

/// Sends 100 messages a second, and returns when each send began.
async fn trickle(
    node: &Node,
    messages: usize,
    features: &Features,
    progress: &ProgressBar,
) -> Result<Vec<Instant>> {
    let period = Duration::from_millis(10);
    // The node's own start is over by then.
    let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + period * 20, period);
    let mut sends = Vec::new();
    for n in 0..messages {
        ticks.tick().await;
        sends.push(Instant::now());
        node.bus().send(features.message(n, work(n))).await?;
        progress.set_position(n as u64);
    }
    Ok(sends)
}

pub(super) async fn all_committed(node: &Node, messages: usize, progress: &ProgressBar) -> Result<()> {
    let mut last = (0, Instant::now());
    while last.0 < messages as u64 {
        tokio::time::sleep(Duration::from_millis(5)).await;
        let committed = node.bus().monitor().counted(Counter::Handled);
        progress.set_position(committed);
        if committed > last.0 {
            last = (committed, Instant::now());
        } else if last.1.elapsed() > STUCK {
            return Err(format!("only {committed} of {messages} messages were handled").into());
        }
    }
    Ok(())
}

/// Waits for a condition, and fails if that takes far too long.
#[cfg(feature = "postgres")]
pub(super) async fn until(what: &str, mut done: impl FnMut() -> bool) -> Result<()> {
    let started = Instant::now();
    while !done() {
        if started.elapsed() > STUCK * 30 {
            return Err(format!("gave up waiting for {what}").into());
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

/// Sends a backlog.
pub(super) async fn fill(
    bus: &Bus,
    messages: usize,
    message: impl Fn(usize) -> Outgoing,
    progress: &ProgressBar,
) -> Result<()> {
    progress.set_message("filling");
    for first in (0..messages).step_by(5_000) {
        progress.inc(
            bus.send_all(Vec::from_iter((first..messages.min(first + 5_000)).map(&message))).await?.len()
                as u64,
        );
    }
    Ok(())
}
