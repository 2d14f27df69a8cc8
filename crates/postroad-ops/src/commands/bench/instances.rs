//! The benchmarks of sagas and workflows: instances that make one call after another, a thousand at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use postroad_core::Correlation;
use postroad_engine::{
    self as engine, App, Bus, Flow, Json, Message, Outgoing, Reply, Saga, Step, Turn, Workflow,
};
use postroad_stores::Scratch;
use serde::{Deserialize, Serialize};

use super::scenarios::{STUCK, check, start, stored};
use super::{Bench, Figures, Result, Scenario, per_second};

const IN_FLIGHT: usize = 1_000;
const NUMBER: Correlation<usize> = Correlation::new("number");

#[derive(Serialize, Deserialize)]
struct Begin {
    n: usize,
    pad: String,
}

#[derive(Serialize, Deserialize)]
struct Task {
    n: usize,
    call: u32,
    pad: String,
}

impl Message for Begin {
    const NAME: &str = "begin";
    type Codec = Json;
}

impl Message for Task {
    const NAME: &str = "task";
    const QUEUE: Option<&str> = Some("tasks");
    type Codec = Json;
}

fn task(n: usize, call: u32) -> Task {
    Task { n, call, pad: "x".repeat(100) }
}

/// How many calls each instance has made.
struct Tally {
    calls: Vec<AtomicU32>,
    each: u32,
    wrong: AtomicUsize,
}

impl Tally {
    /// Answers with the next call, if there is to be one.
    async fn handle(&self, Task { n, call, .. }: Task, _: &mut Step) -> engine::Result<Option<u32>> {
        let wrong = self.calls.get(n).is_none_or(|calls| calls.fetch_add(1, Relaxed) != call);
        self.wrong.fetch_add(usize::from(wrong), Relaxed);
        Ok(Some(call + 1).filter(|next| *next < self.each))
    }
}

fn begin(number: &mut usize, Begin { n, .. }: Begin, turn: &mut Turn) -> engine::Result {
    *number = n;
    turn.call(task(n, 0));
    Ok(())
}

fn go_on(number: &mut usize, made: Reply<Task, Option<u32>>, turn: &mut Turn) -> engine::Result {
    match made.value {
        None => turn.complete(),
        Some(next) => _ = turn.call(task(*number, next)),
    }
    Ok(())
}

async fn workflow(Begin { n, .. }: Begin, flow: Flow) -> engine::Result {
    let mut next = Some(0);
    while let Some(call) = next {
        next = flow.call(task(n, call)).reply().await?;
    }
    Ok(())
}

pub(super) async fn run(
    scenario: Scenario,
    scratch: &Scratch,
    bus: &Bus,
    (instances, Bench { ballast, shape, .. }): (usize, &Bench),
    progress: &ProgressBar,
) -> Result<Figures> {
    let calls = (0..instances).map(|_| 0.into()).collect();
    let tally = Arc::new(Tally { calls, each: shape.calls(), wrong: 0.into() });
    let define = |app: App, n| match (scenario, format!("work-{n}")) {
        (Scenario::Saga, name) => {
            app.saga(Saga::new(name).start(begin, |begin, _| NUMBER.of(begin.n)).on_own(go_on))
        }
        (_, name) => app.workflow(Workflow::new(name, workflow).start(|begin, _| NUMBER.of(begin.n))),
    };
    let app =
        (0..shape.definitions()).fold(App::new("bench").handle_with(tally.clone(), Tally::handle), define);
    let first = |n| {
        let queue = format!("bench/work-{}", n % shape.definitions());
        Outgoing::new(&Begin { n, pad: "x".repeat(100) }).queue(queue)
    };
    ballast.fill(scratch, bus, progress).await?;
    progress.set_message("running");
    progress.set_length(instances as u64);

    let started = Instant::now();
    let node = start(app, scratch, bus).await?;
    let (mut sent, mut last) = (0, (0, started));
    while last.0 < instances {
        let allowed = instances.min(last.0 + IN_FLIGHT);
        if allowed > sent {
            node.bus().send_all((sent..allowed).map(first)).await?;
            sent = allowed;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
        let completed = node.bus().monitor().counted(postroad_core::Counter::InstancesCompleted) as usize;
        progress.set_position(completed as u64);
        if completed > last.0 {
            last = (completed, Instant::now());
        } else if last.1.elapsed() > STUCK {
            return Err(format!("only {completed} of {instances} instances completed").into());
        }
    }
    let took = started.elapsed();
    node.shutdown().await?;

    check("calls made twice or out of order", tally.wrong.load(Relaxed) as u64, 0)?;
    let whole = tally.calls.iter().filter(|calls| calls.load(Relaxed) == tally.each).count();
    check("instances with all their calls", whole as u64, instances)?;
    check("messages and timers left", stored(bus).await?, ballast.timers as usize)?;
    check(
        "instances left running",
        bus.store().instances(&Default::default(), None, 1).await?.len() as u64,
        0,
    )?;
    let removed = ballast.removed(scratch, bus).await?;
    Ok(Figures { per_second: Some(per_second(instances, took)), removed, ..Figures::default() })
}
