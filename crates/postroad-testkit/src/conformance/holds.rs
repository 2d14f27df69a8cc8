//! Keys that wait outside their slots.

use std::time::Duration;

use postroad_core::store::*;
use postroad_core::*;

use super::*;

/// Sends `1` and `2` under the key `k`, ends the first so, and moves the second aside behind it.
async fn blocked(rig: &Rig, outcome: Outcome) -> Reader<'_> {
    let mut node = rig.member(A).await;
    rig.post([keyed("k", "1"), keyed("k", "2")]).await;
    let first = node.follow(1).await.remove(0);
    node.end(&first, outcome).await;
    let second = node.follow(1).await.remove(0);
    assert!(second.held && !first.held);
    // Twice, as after a lost answer.
    for _ in 0..2 {
        rig.move_aside(&[node.aside(&second, None)]).await.unwrap();
    }
    assert_eq!(node.resume().await, []);
    node
}

async fn blocked_keys(rig: &Rig) -> u64 {
    rig.depths().await.unwrap()[0].blocked_keys
}

pub async fn a_keyed_retry_holds_its_key_until_it_is_due(rig: Rig) {
    let mut node = blocked(&rig, retry(HOUR)).await;
    assert!(is_hours(rig.resume(&node.everything()).await.unwrap().next, 1));
    rig.post([keyed("other", "flows")]).await;
    node.rewind();
    let flowing = node.follow(9).await;
    assert_eq!((bodies(&flowing), flowing[0].held), (vec!["flows".into()], false));

    rig.ahead(HOUR).await;
    let resumed = rig.resume(&node.everything()).await.unwrap();
    let [(slot, messages)] = &resumed.keys[..] else { panic!("one key is due: {resumed:?}") };
    assert_eq!((*slot, resumed.next), (slot_of("k"), Some(Duration::ZERO)));
    assert_eq!(bodies(messages), ["1", "2"]);
    let state = |m: &Stored| (m.lane, m.held, m.ran, m.payload.clone().unwrap().history);
    let lane = Lane::key("q", None, "k");
    assert_eq!(state(&messages[0]), (lane, false, true, history()));
    assert_eq!(state(&messages[1]), (lane, false, false, History::default()));

    // A second failure keeps its place too.
    node.end(&messages[0], retry(Duration::ZERO)).await;
    for expected in [&["1", "2"][..], &["2"]] {
        let messages = node.resume().await;
        assert_eq!(bodies(&messages), expected);
        node.end(&messages[0], Outcome::Done).await;
    }
    assert_eq!(node.resume().await, []);
    assert_eq!(rig.resume(&node.everything()).await.unwrap().next, None);
    rig.post([keyed("k", "3")]).await;
    assert!(!node.follow(1).await[0].held);
}

pub async fn a_resume_keeps_to_its_limits_and_skips_busy_keys(rig: Rig) {
    let (mut node, slot) = (rig.member(A).await, slot_of("0"));
    let keys: Vec<_> = (0..).map(|n: u32| n.to_string()).filter(|key| slot_of(key) == slot).take(3).collect();
    rig.post(keys.iter().flat_map(|key| ["1", "2", "3"].map(|body| keyed(key, body)))).await;
    let moves: Vec<_> = node.follow(9).await.iter().map(|message| node.aside(message, None)).collect();
    rig.move_aside(&moves).await.unwrap();
    let resume = async |limit, rows_per_key, skip: &[String]| {
        let skip = skip.iter().map(|key| Lane::key("q", None, key)).collect();
        let resume = Resume { slots: vec![(node.leases[&slot], limit)], skip, rows_per_key };
        let resumed = rig.resume(&resume).await.unwrap();
        (Vec::from_iter(resumed.keys.iter().map(|(_, all)| bodies(all).concat())), resumed.next.is_some())
    };
    assert_eq!(resume(2, 9, &[]).await.0, ["1", "1"]);
    assert_eq!(resume(6, 9, &[]).await.0, ["12", "12", "12"]);
    assert_eq!(resume(99, 2, &keys[..1]).await.0, ["12", "12"]);
    assert_eq!(resume(99, 9, &keys[..2]).await.0, ["123"]);
    assert_eq!(resume(99, 9, &keys).await, (vec![], false));
}

pub async fn a_dead_letter_holds_its_key_and_is_replayed_at_its_front(rig: Rig) {
    let node = blocked(&rig, dead(true)).await;
    rig.ahead(HOUR * 1000).await;
    assert_eq!(rig.resume(&node.everything()).await.unwrap().next, None);
    // The second time it dies in its key's own lane.
    for _ in 0..2 {
        let kept = rig.shelf(Shelf::Dead).await;
        assert_eq!((kept[0].held, kept[0].lane, blocked_keys(&rig).await), (true, slot_of("k"), 1));
        assert_eq!(rig.replay(&Filter::default(), 9).await.unwrap(), 1);
        let resumed = node.resume().await;
        assert_eq!((bodies(&resumed).concat(), blocked_keys(&rig).await), ("12".into(), 0));
        node.end(&resumed[0], dead(true)).await;
    }
}

pub async fn a_dead_letter_that_released_its_key_is_replayed_at_the_back(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([keyed("k", "1"), keyed("k", "2")]).await;
    let first = node.follow(1).await.remove(0);
    node.end(&first, dead(false)).await;
    assert!(!rig.shelf(Shelf::Dead).await[0].held);
    rig.replay(&Filter::default(), 1).await.unwrap();
    let read = node.follow(9).await;
    assert_eq!(bodies(&read), ["2", "1"]);
    assert!(read.iter().all(|message| !message.held && message.lane == slot_of("k")));
}

pub async fn purging_what_blocks_a_key_lets_it_go_on(rig: Rig) {
    for (outcome, shelf) in [(dead(true), Shelf::Dead), (retry(HOUR), Shelf::Queued)] {
        let mut node = blocked(&rig, outcome).await;
        let only = |id| Filter { id: Some(id), ..Filter::default() };
        let follower = rig.post([keyed("k", "3")]).await[0].id;
        let third = node.follow(1).await.remove(0);
        rig.move_aside(&[node.aside(&third, None)]).await.unwrap();
        assert_eq!(rig.purge(Shelf::Queued, &only(follower), 9).await.unwrap(), 1);
        assert_eq!(node.resume().await, []);

        assert_eq!(rig.purge(shelf, &only(rig.shelf(shelf).await[0].id), 9).await.unwrap(), 1);
        let resumed = node.resume().await;
        assert_eq!(bodies(&resumed), ["2"]);
        node.end(&resumed[0], Outcome::Done).await;
        assert_eq!(node.resume().await, []);
    }
}

pub async fn a_parked_key_waits_for_a_node_with_its_handler(rig: Rig) {
    let (mut node, slot) = (rig.member(A).await, slot_of("k"));
    rig.post([named("new", keyed("k", "1")), keyed("k", "2")]).await;
    let read = node.follow(9).await;
    rig.move_aside(&[node.aside(&read[0], Some(open("new"))), node.aside(&read[1], None)]).await.unwrap();
    assert_eq!(rig.awaited().await.unwrap(), [address("new")]);
    assert!(!rig.outlook(&[slot, open("m")]).await.unwrap().busy);
    assert!(rig.outlook(&[slot, open("new")]).await.unwrap().busy);

    for handlers in [&[open("m")][..], &[open("m"), open("new")]] {
        assert_eq!(rig.slots(&[slot]).await.unwrap()[0].needs, [open("new")]);
        assert_eq!((rig.reader(A).await.resume().await, blocked_keys(&rig).await), (vec![], 1));
        rig.give_up(A, &[slot]).await.unwrap();
        rig.take(A, &[slot], handlers).await.unwrap();
    }
    assert_eq!(rig.slots(&[slot]).await.unwrap()[0].needs, []);
    assert_eq!(bodies(&rig.reader(A).await.resume().await), ["1", "2"]);
}

pub async fn moving_a_message_that_is_gone_strands_neither_its_key_nor_what_has_its_number(rig: Rig) {
    let mut node = rig.member(A).await;
    let gone = rig.post([named("new", keyed("k", "gone")), keyed("other", "1")]).await[0].id;
    let read = node.follow(9).await;
    rig.purge(Shelf::Queued, &Filter { id: Some(gone), ..Filter::default() }, 9).await.unwrap();
    let aside = node.aside(&read[0], Some(open("new")));
    rig.move_aside(&[aside]).await.unwrap();
    rig.move_aside(&[Aside { key: aside.key, id: gone, ..node.aside(&read[1], None) }]).await.unwrap();

    assert_eq!(node.resume().await, []);
    rig.post([keyed("k", "2")]).await;
    node.rewind();
    let mut read =
        Vec::from_iter(node.follow(9).await.into_iter().map(|message| (message.key, message.held)));
    read.sort();
    assert_eq!(read, [(Some("k".into()), false), (Some("other".into()), false)]);
}

pub async fn holds_cannot_be_changed_under_an_old_lease(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([keyed("k", "1"), keyed("k", "2")]).await;
    let read = node.follow(9).await;
    rig.move_aside(&[node.aside(&read[0], None)]).await.unwrap();
    rig.give_up(A, &slots()).await.unwrap();
    assert_eq!(refusal(rig.move_aside(&[node.aside(&read[1], Some(open("new")))]).await), "membership-lost");
    assert_eq!(refusal(rig.resume(&node.everything()).await), "membership-lost");
    let mut next = rig.member(A).await;
    assert_eq!(bodies(&next.resume().await), ["1"]);
    assert_eq!(next.follow(9).await, [Stored { held: true, ..read[1].clone() }]);
}

pub async fn a_key_that_is_put_off_is_due_at_once_if_one_of_its_batch_was_cancelled(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([keyed("k", "1"), keyed("k", "2"), keyed("other", "3")]).await;
    let batch = node.follow(9).await;
    let first = batch.iter().find(|message| bodies(std::slice::from_ref(message)) == ["1"]).unwrap();
    assert_eq!(rig.withdraw(Pick::Message(first.id), 9).await.unwrap().marked, 1);
    let put_off = || Outcome::PutOff { delay: HOUR, line: ledger::Line::of_limit("l").0 };
    rig.commit(A, &Vec::from_iter(batch.iter().map(|message| node.step(message, put_off())))).await.unwrap();
    assert_eq!(bodies(&node.resume().await), ["1", "2"]);
}
