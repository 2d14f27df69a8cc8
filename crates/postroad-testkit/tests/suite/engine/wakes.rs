//! Which nodes a message wakes, on virtual time.

use std::sync::Arc;
use std::time::Duration;

use postroad::{Node, Outgoing};
use tokio::time::{sleep, timeout};

use super::lab::*;
use super::wire::{Wire, memory, start_wired};

/// Far less than the poll interval.
const AT_ONCE: Duration = Duration::from_millis(50);

/// Four nodes that have shared out the slots.
async fn cluster(lab: &Arc<Lab>, workers: usize) -> (Vec<Node>, Vec<Arc<Wire>>) {
    let (store, mut nodes) = (memory(), Vec::new());
    for _ in 0..4 {
        nodes.push(start_wired(lab.app().concurrency("lab", workers), &store).await);
    }
    sleep(Duration::from_secs(30)).await;
    nodes.into_iter().unzip()
}

async fn begins_at_once(lab: &Lab, sender: &Node, n: i64, message: Outgoing) {
    sender.bus().send(message).await.unwrap();
    timeout(AT_ONCE, lab.has_begun(n)).await.unwrap_or_else(|_| panic!("job {n} waited for a poll"));
}

/// How many nodes besides the sender call the store for each message.
async fn others_woken(message: impl Fn(i64) -> Outgoing) -> usize {
    let lab = Lab::new();
    let (nodes, wires) = cluster(&lab, 16).await;
    let before = Vec::from_iter(wires.iter().map(|wire| wire.crossings()));
    for n in 0..200 {
        begins_at_once(&lab, &nodes[0], n, message(n)).await;
        sleep(Duration::from_millis(10)).await;
    }
    wires.iter().zip(before).skip(1).filter(|(wire, before)| wire.crossings() - before >= 200).count()
}

#[tokio::test(start_paused = true)]
async fn a_message_with_a_key_wakes_only_the_node_that_holds_its_slot() {
    assert!(others_woken(|n| job(n, []).key("k")).await <= 1);
}

#[tokio::test(start_paused = true)]
async fn the_holder_of_every_slot_is_woken() {
    let lab = Lab::new();
    let (nodes, _) = cluster(&lab, 16).await;
    for n in 0..200 {
        begins_at_once(&lab, &nodes[0], n, job(n, []).key(n.to_string())).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_sender_with_workers_to_spare_wakes_nobody() {
    assert_eq!(others_woken(|n| job(n, [])).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_busy_sender_wakes_the_others() {
    let lab = Lab::new();
    let (nodes, _) = cluster(&lab, 1).await;
    for n in 0..4 {
        begins_at_once(&lab, &nodes[0], n, job(n, [Act::Wait(1)])).await;
    }
}

#[tokio::test(start_paused = true)]
async fn work_that_nobody_announced_starts_within_the_poll_interval() {
    use postroad_core::store::Messages;
    use postroad_testkit::conformance::{keyed, letter, named};
    let (lab, store, poll) = (Lab::new(), memory(), Duration::from_secs(1));
    let _node = start_wired(lab.app().route::<Job>("q").poll_interval(poll), &store).await;
    // However long it has been idle.
    for (round, idle) in [(1, 5), (2, 600)] {
        sleep(Duration::from_secs(idle)).await;
        let body = r#"{"n":1,"acts":[]}"#;
        store.send(&[letter(body), keyed("k", body)].map(|it| named("job", it)), None).await.unwrap();
        sleep(poll + AT_ONCE).await;
        assert_eq!(lab.order().len(), round * 2);
    }
}
