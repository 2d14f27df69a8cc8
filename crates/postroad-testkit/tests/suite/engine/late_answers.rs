//! What a node counts when the store has done something, and its answer is late or lost.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use postroad::{Error, faults};
use postroad_core::store::Cluster;
use postroad_core::{Entropy, NodeId};
use postroad_stores::memory::{Memory, Network};
use postroad_testkit::conformance::profile;
use postroad_testkit::eventually;
use tokio::time::sleep;

use super::lab::*;
use super::wire::{memory, start_wired};

#[tokio::test(start_paused = true)]
async fn a_node_is_idle_only_once_it_has_counted_its_last_step() {
    #[derive(Debug, Default)]
    struct SlowCommits(AtomicBool);
    #[async_trait::async_trait]
    impl Network for SlowCommits {
        async fn cross(&self) -> Result<(), Error> {
            sleep(Duration::from_millis(if self.0.swap(false, Relaxed) { 900 } else { 1 })).await;
            Ok(())
        }

        fn lateness(&self) -> Option<Duration> {
            self.0.store(true, Relaxed);
            None
        }
    }
    let (lab, store) = (Lab::new(), memory().through(Arc::new(SlowCommits::default())));
    let node = lab.app().start_on(Arc::new(store), Entropy::seeded(1)).await.unwrap();
    node.bus().send(job(1, [Act::Wait(1)])).await.unwrap();
    lab.open(1);
    node.until_idle().await.unwrap();
    assert_eq!(node.bus().metrics().get("postroad_messages_handled_total"), Some(1));
}

#[tokio::test(start_paused = true)]
async fn an_eviction_whose_answer_is_lost_is_reported() {
    const DEAD: NodeId = NodeId(3);
    #[derive(Debug)]
    struct LosesTheEviction(Memory, AtomicBool);
    #[async_trait::async_trait]
    impl Network for LosesTheEviction {
        async fn cross(&self) -> Result<(), Error> {
            let is_lost = !self.0.is_member(DEAD) && !self.1.swap(true, Relaxed);
            sleep(Duration::from_millis(1)).await;
            if is_lost { Err(faults::STORE_UNAVAILABLE.error("no answer")) } else { Ok(()) }
        }
    }
    let (lab, store) = (Lab::new(), memory());
    store.join(DEAD, &profile("other", &[])).await.unwrap();
    let wired = store.through(Arc::new(LosesTheEviction(store.clone(), AtomicBool::new(false))));
    let node = lab.app().start_on(Arc::new(wired), Entropy::seeded(1)).await.unwrap();
    eventually("it is evicted", async || !store.is_member(DEAD)).await;
    sleep(Duration::from_secs(60)).await;
    let counts = [faults::HEARTBEAT_FAILED, faults::NODE_EVICTED].map(|it| node.bus().metrics().faults(it));
    assert_eq!(counts, [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_cannot_leave_says_so() {
    for is_silent in [false, true] {
        let (node, wire) = start_wired(Lab::new().app(), &memory()).await;
        let bus = node.bus().clone();
        sleep(Duration::from_secs(1)).await;
        if is_silent { &wire.frozen } else { &wire.down }.send_replace(true);
        node.shutdown().await.unwrap();
        let metrics = bus.metrics();
        let failed = metrics.recent_faults().iter().find(|it| it.id == faults::HEARTBEAT_FAILED.id());
        assert!(failed.unwrap().message.contains("could not leave"), "{failed:?}");
    }
}
