//! The way in.

use postroad::Tenant;

use super::*;
use crate::engine::wire::{memory, start_wired};
use crate::tenants::estate::Estate;

fn of_tenant(tenant: &str, key: &str, n: u32) -> Frame {
    let mut frame = raw(Some(&n.to_string()), key, n);
    frame.headers.insert("postroad-tenant".into(), tenant.into());
    frame
}

fn fill(queue: &MemoryQueue, frames: impl IntoIterator<Item = Frame>) {
    frames.into_iter().for_each(|frame| queue.publish(frame).unwrap());
}

#[tokio::test(start_paused = true)]
async fn nothing_is_acknowledged_while_the_store_is_away_or_the_queue_is_full() {
    let (queue, far, store) = (MemoryQueue::new("q"), Far::new(), memory());
    let app = far.app().listen(Listener::new("in", queue.clone())).depth_limit("far", 10);
    let (node, wire) = start_wired(app, &store).await;
    node.bus().store().set_paused("far", true).await.unwrap();
    sleep(SECOND * 2).await;
    wire.down.send_replace(true);
    fill(&queue, (0..50).map(|n| raw(Some(&n.to_string()), "k", n)));
    sleep(SECOND * 60).await;
    assert!(queue.frames().len() == 50 && sighted(&node.bus().metrics(), faults::INTAKE_PAUSED) < 30);
    wire.down.send_replace(false);
    is_held_up(&node, "a limit of 10").await;
    assert_eq!((queue.frames().len(), depth(node.bus(), "far").await.ready), (50, 10));

    node.bus().store().set_paused("far", false).await.unwrap();
    node.until_drained().await.unwrap();
    assert_eq!((far.numbers(), queue.frames().len()), (Vec::from_iter(0..50), 0));
    is_well(&node).await;
}

#[tokio::test(start_paused = true)]
async fn a_braked_tenants_messages_go_back_at_a_pace_and_keep_their_order() {
    for hangs in [false, true] {
        let (estate, queue, far) = (Estate::new(2).await, MemoryQueue::new("q"), Far::new());
        let member =
            estate.cluster(1, || far.app().listen(Listener::new("in", queue.clone()))).await.remove(0);
        let broken = if hangs { &member.wires["t0"].frozen } else { &member.wires["t0"].down };
        broken.send_replace(true);
        for n in 0..10 {
            fill(&queue, [of_tenant("t0", "k", 100 + n), of_tenant("t1", "k", n)]);
            sleep(SECOND / 3).await;
        }
        assert_eq!(far.numbers(), Vec::from_iter(0..10));
        sleep(SECOND * 300).await;
        // Each has gone back over a hundred times, and no more often than its delay allows.
        assert!((1_000..=1_520).contains(&metric(&member.node, "transport_put_back_total")));
        broken.send_replace(false);
        for n in 110..130 {
            fill(&queue, [of_tenant("t0", "k", n)]);
            sleep(SECOND / 5).await;
        }
        member.node.until_drained().await.unwrap();
        assert_eq!(far.numbers(), Vec::from_iter((0..10).chain(100..130)));
    }
}

#[tokio::test(start_paused = true)]
async fn more_than_a_listener_can_keep_in_order_is_reported_and_not_lost() {
    let (queue, far) = (MemoryQueue::new("q"), Far::new());
    let node = far.listen(queue.clone()).await;
    node.bus().add_tenant(Tenant::new("a")).await.unwrap();
    node.bus().disable_tenant("a").await.unwrap();
    fill(
        &queue,
        (0..5).map(|n| {
            let mut frame = of_tenant("a", "k", n);
            (frame.content_type, frame.body) = (Some("image/png".into()), vec![0; 15 << 20]);
            frame.headers.insert("postroad-type".into(), "picture".into());
            frame
        }),
    );
    reports(node.bus(), faults::ORDER_LOST).await;
    node.bus().enable_tenant("a").await.unwrap();
    eventually("all are stored", async || queue.frames().is_empty()).await;
    assert_eq!(depth(node.bus(), "far").await.ready, 5);
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_is_one_of_the_same_source_and_id() {
    let (queue, far) = (MemoryQueue::new("q"), Far::new());
    let node = far.listen(Endpoint::from(queue.clone()).format(Format::cloudevents())).await;
    let event = |(source, id, n): (&str, &str, u32)| {
        let event = serde_json::json!({ "specversion": "1.0", "source": source, "id": id, "type": "note", "data": [null, n, ""] });
        let mut frame = Frame::new(event.to_string());
        frame.content_type = Some("application/cloudevents+json".into());
        frame
    };
    let long = "i".repeat(5_000);
    let events =
        [("a", "1", 0), ("b", "1", 1), ("a", "1", 9), ("a", &long, 2), ("a", &long, 9), ("a\0", "\x001", 3)];
    fill(&queue, events.map(event));
    node.until_drained().await.unwrap();
    far.has(0..4).await;
    assert_eq!(sighted(&node.bus().metrics(), faults::DUPLICATE), 2);
}

#[derive(Serialize, Deserialize, Message)]
#[message(name = "keyed", queue = "elsewhere", key = order)]
struct Keyed {
    order: String,
}

#[tokio::test(start_paused = true)]
async fn a_message_finds_its_queue_and_its_key_by_its_type() {
    async fn pass_on(_: Keyed, step: &mut Step) -> Result {
        let key = step.delivery().key().map(Into::into);
        step.publish(Note(key, 1, String::new()));
        Ok(())
    }
    async fn hear(far: &Far, note: Note, step: &mut Step) -> Result {
        far.handle(note, step).await.map(drop)
    }
    let (queue, far) = (MemoryQueue::new("q"), Far::new());
    let json = |name| Endpoint::from(queue.beside(name)).format(Format::json());
    let app = App::new("far").handle(pass_on).subscribe_with("heard", far.clone(), hear);
    let app = app
        .listen(Listener::new("a", json("a")).default_type("keyed"))
        .listen(Listener::new("q", queue.clone()));
    let app = app.listen(Listener::new("b", json("b")).default_type("keyed").key_field("n").tenant("t"));
    let node = app.start("memory://").await.unwrap();
    for name in ["a", "b"] {
        fill(&queue.beside(name), [Frame::new(r#"{"order":"o7","n":12345678901234567890123}"#)]);
    }
    fill(&queue, [raw(None, "own", 2)]);
    node.until_drained().await.unwrap();
    let mut keys = Vec::from_iter(far.seen().into_iter().map(|seen| (seen.note.0.unwrap(), seen.tenant)));
    keys.sort();
    assert_eq!(
        keys,
        [("12345678901234567890123".into(), Some("t".into())), ("o7".into(), None), ("own".into(), None)]
    );
}

#[tokio::test(start_paused = true)]
async fn what_a_peer_may_not_send_is_a_dead_letter_and_a_replay_reads_it_again() {
    let (queue, far) = (MemoryQueue::new("q"), Far::new());
    let node = far.listen(queue.clone()).await;
    node.bus().add_tenant(Tenant::new("known")).await.unwrap();
    let with = |name: &str, value: &str| {
        let mut frame = raw(None, "k", 9);
        frame.headers.insert(name.into(), value.into());
        frame
    };
    let bad = [
        (of_tenant("stranger", "k", 1), "no tenant"),
        (with("postroad-type", "postroad.notice"), "kept for Postroad"),
        (with("postroad-type", "a\nb"), "is not a name"),
        (with("postroad-key", "a\0"), "NUL"),
        (with("large", &"x".repeat(70_000)), "over the limit"),
        (with("postroad-claim", "../../etc/passwd 9"), "has none"),
        (with("postroad-answers", "nothing"), "not sent from here"),
        (Frame::new("{}"), "names no type"),
    ];
    fill(&queue, bad.iter().map(|(frame, _)| frame.clone()).chain([raw(None, "k", 0)]));
    node.until_drained().await.unwrap();
    let letters = dead(node.bus()).await;
    for (_, words) in &bad {
        assert!(letters.iter().any(|letter| errors(letter)[0].error.contains(words)), "{words}");
    }
    node.bus().add_tenant(Tenant::new("stranger")).await.unwrap();
    replay(node.bus()).await;
    node.until_idle().await.unwrap();
    assert_eq!((far.numbers(), dead(node.bus()).await.len()), (vec![0, 1], bad.len() - 1));
}

#[tokio::test(start_paused = true)]
async fn an_exclusive_listener_runs_on_one_node_and_moves_when_that_dies() {
    let (queue, far, store) = (MemoryQueue::new("q"), Far::new(), memory());
    let mut nodes = Vec::new();
    for _ in 0..3 {
        nodes.push(
            start_wired(far.app().listen(Listener::new("in", queue.clone()).exclusive()), &store).await.0,
        );
    }
    for round in 0..2 {
        sleep(SECOND * 30).await;
        fill(&queue, (round * 10..round * 10 + 10).map(|n| raw(None, "k", n)));
        far.has(0..round * 10 + 10).await;
        let counts = Vec::from_iter(nodes.iter().map(|node| metric(node, "transport_received_total")));
        assert_eq!(counts.iter().sum::<u64>(), 10);
        nodes.remove(counts.iter().position(|count| *count == 10).unwrap()).crash().await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_large_body_goes_by_claim_check_and_a_missing_one_is_a_dead_letter() {
    let (queue, far, folder) = (MemoryQueue::new("q"), Far::new(), tempfile::tempdir().unwrap());
    let endpoint = Endpoint::from(queue.clone()).claim_check(folder.path().to_str().unwrap(), 1_000);
    let node = relay(endpoint.clone()).await;
    node.bus().send_all([padded("a", 0, 500_000), padded("a", 1, 10), padded("b", 2, 2_000)]).await.unwrap();
    node.until_idle().await.unwrap();
    assert!(queue.frames().iter().all(|frame| frame.body.len() < 100));
    let files = Vec::from_iter(folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()));
    let (small, aside) =
        (files.iter().min_by_key(|it| it.metadata().unwrap().len()).unwrap(), folder.path().join("aside"));
    std::fs::rename(small, &aside).unwrap();

    let listening = far.listen(endpoint).await;
    listening.until_drained().await.unwrap();
    assert_eq!((files.len(), far.numbers(), far.seen()[0].note.2.len()), (2, vec![0, 1], 500_000));
    std::fs::rename(aside, small).unwrap();
    assert_eq!(replay(listening.bus()).await, 1);
    far.has(0..3).await;
}
