//! News, cursors and claims.

use futures_util::future::join_all;
use postroad_core::store::*;
use postroad_core::*;

use super::*;

pub async fn news_names_the_lowest_new_message_of_each_lane_once(rig: Rig) {
    let mut node = rig.member(A).await;
    let mut news = async || {
        let before = rig.now().await.unwrap();
        let mut page = node.read(&[], &[], 1).await.unwrap();
        assert!(!page.reset && page.messages.is_empty() && page.now >= before);
        page.news.sort_by_key(|cursor| cursor.from);
        page.news
    };
    rig.post([letter("before the first read")]).await;
    assert_eq!(news().await, []);
    rig.post([letter("1"), keyed("k", "2"), letter("3"), keyed("k", "4"), delayed(HOUR, letter("5"))]).await;
    let stored = rig.shelf(Shelf::Queued).await;
    let expected =
        [Cursor { lane: open("m"), from: stored[1].seq }, Cursor { lane: slot_of("k"), from: stored[2].seq }];
    assert_eq!(news().await, expected);
    assert_eq!(news().await, []);
}

pub async fn a_slot_is_read_in_order_a_page_at_a_time(rig: Rig) {
    let (mut node, lane) = (rig.member(A).await, slot_of("k"));
    rig.post(["1", "2", "3"].map(|body| keyed("k", body))).await;
    assert_eq!(bodies(&node.follow(2).await), ["1", "2"]);
    let last = node.read(&[lane], &[], 2).await.unwrap();
    assert_eq!(bodies(&last.messages), ["3"]);
    assert_eq!(last.cursors, [Cursor { lane, from: Cursor::END }]);
    assert_eq!(node.follow(2).await, []);
    // News lowers the cursor within the read that finds it.
    rig.post([keyed("k", "4")]).await;
    assert_eq!(bodies(&node.follow(2).await), ["4"]);
    assert!(rig.entries(Shelf::Queued).await.iter().all(|entry| !entry.claimed));
}

pub async fn a_claim_takes_its_limit_from_the_first_lanes(rig: Rig) {
    let mut node = rig.member(A).await;
    for priority in [Priority::Low, Priority::Normal, Priority::Highest] {
        let ranked = |n| edited(letter(format!("{priority:?} {n}")), |envelope| envelope.priority = priority);
        rig.post([1, 2].map(ranked)).await;
    }
    let lanes: Vec<_> = Priority::ALL.iter().rev().map(|p| Lane::open(&address("m"), *p)).collect();
    let mut claim = async || bodies(&node.read(&[], &lanes, 3).await.unwrap().messages);
    assert_eq!(claim().await, ["Highest 1", "Highest 2", "Normal 1"]);
    let claimed = rig.entries(Shelf::Queued).await.into_iter().map(|entry| entry.claimed);
    assert_eq!(Vec::from_iter(claimed), [false, false, true, false, true, true]);
    assert_eq!(claim().await, ["Normal 2", "Low 1", "Low 2"]);
    assert_eq!(claim().await, [""; 0]);
}

pub async fn a_claim_whose_answer_was_lost_is_given_again(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post(["1", "2", "3"].map(letter)).await;
    let lost = rig.reader(A).await.claim(2).await;
    let again = node.claim(3).await;
    assert_eq!(again[..2], lost);
    assert_eq!(bodies(&again), ["1", "2", "3"]);
    assert!(again.iter().all(|message| message.crashes == 0 && !message.ran));
}

pub async fn a_node_that_is_no_member_cannot_claim(rig: Rig) {
    rig.member(A).await;
    rig.pulse(A).leave().await.unwrap();
    rig.post([letter("1")]).await;
    for node in [A, B] {
        assert_eq!(refusal(rig.reader(node).await.read(&[], &[open("m")], 1).await), "membership-lost");
    }
    assert_eq!(rig.member(B).await.claim(1).await[0].crashes, 0);
}

pub async fn a_release_costs_nothing_and_marks_what_ran(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([letter("waited"), letter("ran"), keyed("k", "ran"), letter("kept")]).await;
    let (claimed, followed) = (node.claim(3).await, node.follow(1).await);
    node.end(&claimed[1], Outcome::Alone(2)).await;
    let held = [(&claimed[0], false), (&claimed[1], true), (&followed[0], true)];
    rig.release(A, &held.map(|(message, ran)| (node.receipt(message), ran))).await.unwrap();
    rig.release(B, &[(node.receipt(&claimed[2]), true)]).await.unwrap();
    // A failover can give a lost message's number to another.
    rig.release(A, &[(Receipt { id: claimed[0].id, ..node.receipt(&claimed[2]) }, true)]).await.unwrap();
    let state = |entry: Entry| (entry.claimed, entry.message.ran, entry.message.alone);
    let states = Vec::from_iter(rig.entries(Shelf::Queued).await.into_iter().map(state));
    assert_eq!(states, [(false, false, 0), (false, true, 0), (false, true, 0), (true, false, 0)]);
    node.rewind();
    assert_eq!(Vec::from_iter(node.claim(3).await.iter().map(|message| message.crashes)), [0; 3]);
}

pub async fn a_read_names_the_paused_queues(rig: Rig) {
    let mut node = rig.member(A).await;
    for (queue, paused, expected) in
        [("q", true, &["q"][..]), ("new", true, &["new", "q"]), ("q", false, &["new"])]
    {
        rig.set_paused(queue, paused).await.unwrap();
        // Declaring a queue does not resume it.
        rig.member(A).await;
        let mut page = node.read(&[], &[], 1).await.unwrap();
        page.paused.sort();
        assert_eq!(page.paused, expected);
    }
}

pub async fn claims_of_a_member_are_passed_over(rig: Rig) {
    let (mut a, mut b) = (rig.member(A).await, rig.member(B).await);
    rig.post(["1", "2", "3"].map(letter)).await;
    assert_eq!(bodies(&a.claim(2).await), ["1", "2"]);
    rig.pulse(A).beat(true, &Vitals::default()).await.unwrap();
    assert_eq!(bodies(&b.claim(5).await), ["3"]);
    assert_eq!(a.claim(5).await, []);
}

pub async fn claims_of_gone_and_absent_nodes_are_free_and_count_a_crash(rig: Rig) {
    rig.post([letter("1")]).await;
    for (crashes, node) in [A, B, NodeId(3)].into_iter().enumerate() {
        assert_eq!(rig.member(node).await.claim(1).await[0].crashes as usize, crashes);
        rig.pulse(node).leave().await.unwrap();
        assert!(!rig.entries(Shelf::Queued).await[0].claimed);
        if node == B {
            rig.ahead(NODE_RETENTION).await;
            assert_eq!(rig.sweep(10).await.unwrap(), 2);
        }
    }
}

pub async fn racing_claims_share_out_every_message_once(rig: Rig) {
    let sent = rig.post((0..300).map(|_| letter("1"))).await;
    let drain = async |node| {
        let (mut reader, mut mine) = (rig.member(NodeId(node)).await, Vec::new());
        loop {
            let page = reader.read(&[], &[open("m")], 7).await.unwrap();
            assert!(page.messages.len() <= 7 && page.messages.iter().all(|message| message.crashes == 0));
            let steps: Vec<_> = page.messages.iter().map(|m| reader.step(m, Outcome::Done)).collect();
            rig.commit(NodeId(node), &steps).await.unwrap();
            mine.extend(page.messages.iter().map(|message| message.id));
            if page.cursors[0].from == Cursor::END {
                return mine;
            }
        }
    };
    let mut claimed = join_all((1..=4).map(drain)).await.concat();
    let mut sent = Vec::from_iter(sent.iter().map(|sent| sent.id));
    claimed.sort();
    sent.sort();
    assert_eq!(claimed, sent);
}

pub async fn a_released_message_is_news_to_other_nodes(rig: Rig) {
    let (mut a, mut b) = (rig.member(A).await, rig.member(B).await);
    rig.post([letter("1")]).await;
    let claimed = a.claim(1).await;
    assert_eq!(b.claim(1).await, []);
    rig.release(A, &[(a.receipt(&claimed[0]), false)]).await.unwrap();
    assert_eq!(b.claim(1).await, claimed);
}
