//! Overdue timers and clean-ups, on virtual time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use postroad::{App, Flow, Message, Result, Step, Workflow, faults};
use postroad_core::store::Upkeep;
use postroad_testkit::sighted;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::engine::lab::{AGES, DAY, Job, job};
use crate::engine::wire::{memory, start_wired};
use crate::tenants::estate::{SECOND, time_until};

const BACKLOG: usize = 3_000;

/// Handles 400 messages a second, and counts those of the backlog.
fn app(done: &Arc<AtomicUsize>) -> App {
    let done = done.clone();
    App::new("lab").concurrency("lab", 4).handle(move |job: Job, _: &mut Step| {
        done.fetch_add(usize::from(job.n == 0), Relaxed);
        async {
            sleep(SECOND / 100).await;
            Ok(())
        }
    })
}

#[tokio::test(start_paused = true)]
async fn a_catch_up_yields_to_fresh_work_and_still_finishes() {
    for nodes in [1, 4] {
        let (store, done, mut members) = (memory(), Arc::default(), Vec::new());
        for _ in 0..nodes {
            members.push(start_wired(app(&done), &store).await.0);
        }
        let bus = members[0].bus();
        bus.send_all((0..BACKLOG).map(|_| job(0, []).delay(DAY))).await.unwrap();
        store.shift_clock((DAY * 2).as_micros() as i64).await.unwrap();
        let (started, mut slowest) = (Instant::now(), Duration::ZERO);
        while done.load(Relaxed) < BACKLOG {
            let sent = Instant::now();
            bus.request::<()>(job(1, []).delay(SECOND / 10), AGES).await.unwrap();
            slowest = slowest.max(sent.elapsed() - SECOND / 10);
        }
        // Fired at once, the backlog would keep fresh work waiting for 7 s.
        assert!(
            slowest < SECOND / 2 && started.elapsed() < SECOND * 90,
            "{slowest:?}, {:?}",
            started.elapsed()
        );
        assert!(sighted(&bus.metrics(), faults::TIMERS_OVERDUE) > 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_catch_up_with_nothing_to_yield_to_runs_at_nearly_full_speed() {
    let (store, done) = (memory(), Arc::default());
    let (node, _) = start_wired(app(&done), &store).await;
    sleep(SECOND * 20).await;
    node.bus().send_all((0..BACKLOG).map(|_| job(0, []).delay(DAY))).await.unwrap();
    store.shift_clock((DAY * 2).as_micros() as i64).await.unwrap();
    assert!(time_until(|| done.load(Relaxed) == BACKLOG).await < SECOND * 15);
}

#[derive(Serialize, Deserialize, Message)]
#[message(name = "begin")]
struct Begin;

async fn nothing(_: Begin, _: Flow) -> Result {
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn background_work_does_not_multiply_with_nodes_or_definitions() {
    let calls_of_each = async |nodes: usize, definitions: usize| {
        let (store, mut members) = (memory(), Vec::new());
        for _ in 0..nodes {
            let app = (0..definitions)
                .fold(App::new("lab"), |app, n| app.workflow(Workflow::new(format!("w{n}"), nothing)));
            members.push(start_wired(app, &store).await);
        }
        sleep(SECOND * 120).await;
        members.iter().map(|(_, wire)| wire.crossings()).sum::<usize>() / nodes
    };
    let (alone, crowd) = (calls_of_each(1, 1).await, calls_of_each(6, 20).await);
    assert!(crowd <= alone + alone / 10, "{alone} calls for one node, {crowd} for each of six");
}

#[tokio::test(start_paused = true)]
async fn background_work_on_a_backlog_does_not_multiply_with_nodes_or_definitions() {
    let calls = async |nodes: usize, definitions: usize, backlog: usize| {
        let store = memory();
        let (sender, _) = start_wired(App::new("sender").mode(postroad::Mode::SendOnly), &store).await;
        // Nobody handles them, so all that they cost is their firing.
        sender.bus().send_all((0..backlog).map(|_| job(0, []).queue("none").delay(DAY))).await.unwrap();
        store.shift_clock((DAY * 2).as_micros() as i64).await.unwrap();
        let app = (0..definitions)
            .fold(App::new("lab"), |app, n| app.workflow(Workflow::new(format!("w{n}"), nothing)));
        let members =
            futures_util::future::join_all((0..nodes).map(|_| start_wired(app.clone(), &store))).await;
        sleep(SECOND * 120).await;
        assert_eq!(crate::engine::lab::depth(sender.bus(), "none").await.scheduled, 0);
        let firings = |node: &postroad::Node| {
            node.bus().metrics().value("postroad_store_call_duration_seconds", &[("operation", "fire")])
        };
        members.iter().map(|(node, _)| firings(node).unwrap() as usize).sum::<usize>()
    };
    // Each node polls for timers, and reads when any has fired. It is the firing of a backlog that must not multiply.
    let alone = calls(1, 1, BACKLOG).await - calls(1, 1, 0).await;
    let crowd = calls(6, 20, BACKLOG).await - calls(6, 20, 0).await;
    assert!(crowd <= alone * 2, "the backlog cost one node {alone} firings, and six {crowd}");
}
