//! A group under two limits, which is paused and partly cancelled as it runs; and a unique message beside it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad::{App, Bus, Failure, GroupCounts, Limit, Message, Outgoing, Priority, Result, Step};
use postroad_core::lock;
use postroad_stores::memory::MemoryConnection;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::World;
use crate::link::Link;

const GROUP: &str = "billing";
const MEMBERS: u64 = 90;
const RATE: (u32, Duration) = (6, Duration::from_secs(1));
const AT_ONCE: usize = 2;
/// How long the provider takes.
const CALL: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "bill", queue = "bills")]
struct Bill(u64);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "billed", queue = "bills")]
struct Billed;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "refresh", queue = "bills")]
struct Refresh(u64);

/// Half of them are one customer's.
fn customer(number: u64) -> u64 {
    if number.is_multiple_of(2) { 0 } else { number }
}

#[derive(Debug, Default)]
pub(crate) struct Provider(Mutex<Records>);

#[derive(Debug, Default)]
struct Records {
    calls: Vec<(Instant, u64)>,
    billed: Vec<u64>,
    cancelled: BTreeSet<u64>,
    /// The counts of each final message, and how many had been billed by then.
    ends: Vec<(Option<GroupCounts>, usize)>,
    refreshed: Vec<u64>,
    /// When the store's clock has jumped.
    jumps: Vec<Instant>,
}

impl Provider {
    pub fn note_jump(&self) {
        lock(&self.0).jumps.push(Instant::now());
    }
}

struct Handlers(Arc<Provider>, Arc<Link>);

impl Handlers {
    async fn on_commit(&self, step: &mut Step, note: impl FnOnce(&mut Records) + Send + 'static) -> Result {
        let provider = self.0.clone();
        step.connection::<MemoryConnection>().await?.on_commit(move || note(&mut lock(&provider.0)));
        Ok(())
    }

    async fn bill(&self, Bill(number): Bill, step: &mut Step) -> Result {
        lock(&self.0.0).calls.push((Instant::now(), number));
        sleep(CALL).await;
        self.1.work(0).await;
        if number % 10 == 5 && step.delivery().attempt() == 1 {
            return Err(Failure::retry("the provider is busy"));
        }
        self.on_commit(step, move |records| records.billed.push(number)).await
    }

    async fn billed(&self, _: Billed, step: &mut Step) -> Result {
        let counts = step.delivery().group_counts();
        self.on_commit(step, move |records| records.ends.push((counts, records.billed.len()))).await
    }

    async fn refresh(&self, Refresh(version): Refresh, step: &mut Step) -> Result {
        self.1.work(500).await;
        self.on_commit(step, move |records| records.refreshed.push(version)).await
    }
}

pub(crate) fn define(app: App, provider: &Arc<Provider>, link: &Arc<Link>) -> App {
    let handlers = Arc::new(Handlers(provider.clone(), link.clone()));
    app.handle_with(handlers.clone(), Handlers::bill)
        .handle_with(handlers.clone(), Handlers::billed)
        .handle_with(handlers, Handlers::refresh)
        .limit::<Bill>(&Limit::new("provider").rate(RATE.0, RATE.1).concurrency(AT_ONCE as u32))
        .limit_by(&Limit::new("customer").concurrency(1), |Bill(number): &Bill| customer(*number))
}

pub(crate) async fn insist<T, F: Future<Output = Result<T, postroad::Error>>>(call: impl Fn() -> F) -> T {
    loop {
        match call().await {
            Ok(answer) => return answer,
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}

pub(crate) async fn send(world: Arc<World>) {
    let node = world.sender().await;
    let bus: &Bus = node.bus();
    let group = bus.group(GROUP);
    for first in (0..MEMBERS).step_by(30) {
        let member = |number: u64| {
            let bill = Outgoing::new(&Bill(number)).group(GROUP).id(number.to_string());
            match number % 6 {
                1 => bill.tenant(super::guests::APART),
                2 => bill.key(format!("k{}", number % 4)),
                3 => bill.priority(Priority::High),
                _ => bill,
            }
        };
        let sent = insist(|| bus.send_all((first..first + 30).map(member))).await;
        sleep(Duration::from_millis(world.below(3_000))).await;
        insist(|| group.pause()).await;
        let victim = world.below(30);
        lock(&world.provider.0).cancelled.insert(first + victim);
        let message = bus.message(sent[victim as usize].id);
        insist(|| message.cancel()).await;
        for version in first..first + 30 {
            sleep(Duration::from_millis(world.below(200))).await;
            insist(|| bus.send(Outgoing::new(&Refresh(version)).key("prices").unique_latest("all"))).await;
        }
        insist(|| group.resume()).await;
    }
    insist(|| bus.send(Outgoing::new(&Billed).seals(GROUP))).await;
}

pub(crate) fn check(provider: &Provider) -> Vec<String> {
    let Records { calls, billed, cancelled, ends, refreshed, jumps } = &*lock(&provider.0);
    let overlap = |calls: &[(Instant, u64)], most: usize, period| {
        calls.windows(most + 1).any(|run| run[most].0 - run[0].0 < period)
    };
    // A rate is counted on the store's clock, so a jump of that may end a period early.
    let is_steady = |(at, _): &(Instant, u64)| !jumps.iter().any(|jump| *at <= *jump && *jump < *at + RATE.1);
    let steady = Vec::from_iter(calls.iter().copied().filter(is_steady));
    let of_one = Vec::from_iter(calls.iter().copied().filter(|(_, number)| customer(*number) == 0));
    let is_wrong = |number| match billed.iter().filter(|billed| **billed == number).count() {
        0 => !cancelled.contains(&number),
        times => times > 1,
    };
    let counted = |(counts, before): &(Option<GroupCounts>, usize)| {
        counts.map(|c| (c.members, c.done, c.cancelled, *before))
    };
    let done = billed.len();
    let broken = [
        (overlap(&steady, RATE.0 as usize, RATE.1), "a limit's rate was passed".to_owned()),
        (
            overlap(calls, AT_ONCE, CALL) || overlap(&of_one, 1, CALL),
            "a limit's concurrency was passed".into(),
        ),
        ((0..MEMBERS).any(is_wrong), format!("G2: the members that committed were {billed:?}")),
        (
            !ends.iter().map(counted).eq([Some((MEMBERS, done as u64, MEMBERS - done as u64, done))]),
            format!("G2: a group of which {done} committed ended as {ends:?}"),
        ),
        (
            !refreshed.is_sorted() || refreshed.last() != Some(&(MEMBERS - 1)),
            format!("G1: the runs of a unique message were {refreshed:?}"),
        ),
    ];
    broken.into_iter().filter(|(is_so, _)| *is_so).map(|(_, what)| what).collect()
}
