//! Timers, and records whose time is up.

use std::time::Duration;

use postroad_core::store::*;
use postroad_core::*;

use super::*;

pub async fn timers_fire_oldest_first_and_only_when_due(rig: Rig) {
    let mut node = rig.member(A).await;
    assert_eq!(rig.fire(9).await.unwrap(), Fired::default());
    let start = rig.now().await.unwrap();
    let at = |(hours, body)| Letter { due: Some(Due::At(start.plus(HOUR * hours))), ..keyed("k", body) };
    rig.post([(3, "c"), (1, "a"), (9, "late"), (2, "b1"), (2, "b2")].map(at)).await;
    let early = rig.fire(9).await.unwrap();
    assert!(early.count == 0 && is_hours(early.next, 1));
    assert_eq!(node.follow(9).await, []);

    rig.ahead(HOUR * 4).await;
    rig.post([keyed("k", "sent before they fired")]).await;
    let first = rig.fire(1).await.unwrap();
    assert!(first.count == 1 && is_hours(first.late, 3) && first.next == Some(Duration::ZERO));
    let rest = rig.fire(9).await.unwrap();
    assert!(rest.count == 3 && is_hours(rest.late, 2) && is_hours(rest.next, 5));
    let read = node.follow(9).await;
    assert_eq!(bodies(&read), ["sent before they fired", "a", "b1", "b2", "c"]);
    assert_eq!((read[1].due, read[1].ran), (start.plus(HOUR), false));
    assert_eq!(rig.bodies(Shelf::Timers).await, ["late"]);
}

pub async fn a_time_that_has_passed_makes_no_timer(rig: Rig) {
    let past = Letter { due: Some(Due::At(Timestamp::from(1))), ..letter("past") };
    rig.post([past, delayed(Duration::ZERO, letter("now"))]).await;
    assert_eq!(rig.bodies(Shelf::Queued).await, ["past", "now"]);
}

pub async fn the_longest_delay_saturates(rig: Rig) {
    let mut node = rig.member(A).await;
    let never =
        Letter { expires: Some(Due::After(Duration::MAX)), remember: Some(Duration::MAX), ..letter("1") };
    rig.post([delayed(Duration::MAX, never), letter("2"), keyed("k", "3")]).await;
    for message in [node.claim(1).await, node.follow(1).await].concat() {
        node.end(&message, retry(Duration::MAX)).await;
    }
    let waiting = [rig.shelf(Shelf::Timers).await, rig.shelf(Shelf::Queued).await].concat();
    let times = Vec::from_iter(waiting.iter().map(|message| (message.due, message.expires)));
    assert_eq!(
        times,
        [(Timestamp::MAX, Some(Timestamp::MAX)), (Timestamp::MAX, None), (Timestamp::MAX, None)]
    );
    assert_eq!((rig.fire(9).await.unwrap().count, node.resume().await), (0, vec![]));
}

pub async fn a_timer_is_cancelled_only_before_it_fires(rig: Rig) {
    let sent = rig.post([1, 3, 3, 3].map(|hours| delayed(HOUR * hours, letter(hours.to_string())))).await;
    rig.ahead(HOUR * 2).await;
    rig.fire(9).await.unwrap();
    assert_eq!(rig.cancel(&[sent[0].id, sent[1].id], None).await.unwrap(), 1);
    assert_eq!(rig.cancel(&[sent[1].id], None).await.unwrap(), 0);
    rig.commit(A, &[Effects { cancels: vec![sent[2].id], ..Effects::default() }]).await.unwrap();
    assert_eq!(rig.bodies(Shelf::Queued).await, ["1"]);
    assert_eq!(Vec::from_iter(rig.shelf(Shelf::Timers).await.iter().map(|timer| timer.id)), [sent[3].id]);
    assert_eq!(rig.reasons().await, ["cancelled"; 2]);
}

pub async fn of_a_cancel_and_a_firing_exactly_one_wins(rig: Rig) {
    let sent = rig.post((0..30).map(|_| delayed(HOUR, letter("1")))).await;
    rig.ahead(HOUR * 2).await;
    let mut survivors = Vec::new();
    for Sent { id, .. } in sent {
        let ids = [id];
        let (fired, cancelled) = tokio::join!(rig.fire(1), rig.cancel(&ids, None));
        fired.unwrap();
        survivors.extend((cancelled.unwrap() == 0).then_some(id));
    }
    assert_eq!(Vec::from_iter(rig.shelf(Shelf::Queued).await.iter().map(|message| message.id)), survivors);
    assert_eq!(rig.reasons().await.len(), 30 - survivors.len());
}

pub async fn a_step_can_replace_a_timer_with_one_of_the_same_id(rig: Rig) {
    let timer = |body| given("x", delayed(HOUR / 2, letter(body)));
    let id = rig.post([timer("first")]).await[0].id;
    let replace = |body| [Effects { cancels: vec![id], letters: vec![timer(body)], ..Effects::default() }];
    assert_eq!(rig.commit(A, &replace("second")).await.unwrap().sent, [Sent::new(id, false, 1)]);
    assert_eq!(rig.bodies(Shelf::Timers).await, ["second"]);
    // One that has fired stays seen.
    rig.ahead(HOUR / 2).await;
    rig.fire(1).await.unwrap();
    assert_eq!(rig.commit(A, &replace("third")).await.unwrap().sent, [Sent::new(id, true, 0)]);
}

pub async fn a_sweep_removes_each_kind_of_record_when_its_time_is_up(rig: Rig) {
    let request = Entropy::default().message_id();
    rig.member(A).await;
    rig.pulse(A).leave().await.unwrap();
    rig.member(B).await;
    let seen = |id| Letter { remember: Some(HOUR * 3), ..given(id, letter(id)) };
    rig.post(["1", "2", "3", "4", "5"].map(seen)).await;
    rig.purge(Shelf::Queued, &Filter::default(), 3).await.unwrap();
    let replies = vec![Reply { request, body: Ok(b"1".into()), keep: None }];
    rig.commit(B, &[Effects { replies, ..Effects::default() }]).await.unwrap();
    let sweeps = async |hours| {
        rig.ahead(HOUR * hours).await;
        [rig.sweep(2).await.unwrap(), rig.sweep(2).await.unwrap(), rig.sweep(2).await.unwrap()]
    };
    let left = async || {
        let nodes = rig.pulse(B).beat(false, &Vitals::default()).await.unwrap().len();
        (nodes, rig.replies(&[request]).await.unwrap().len(), rig.reasons().await.len())
    };
    assert_eq!((sweeps(0).await, left().await), ([0, 0, 0], (2, 1, 3)));
    assert_eq!((sweeps(1).await, left().await), ([1, 0, 0], (1, 0, 3)));
    assert_eq!((sweeps(3).await, left().await), ([2, 2, 1], (1, 0, 3)));
    assert_eq!((sweeps(7 * 24).await, left().await), ([2, 1, 0], (1, 0, 0)));
    assert_eq!(rig.shelf(Shelf::Queued).await.len(), 2);
}

pub async fn fresh_timers_pass_overdue_ones_unless_they_share_a_key(rig: Rig) {
    let start = rig.now().await.unwrap();
    let at = |due: Duration, letter| Letter { due: Some(Due::At(start.plus(due))), ..letter };
    let elsewhere = Letter { to: Destination::Queue("other".into()), ..letter("elsewhere") };
    rig.post([keyed("k", "old"), elsewhere, letter("older")].map(|letter| at(HOUR, letter))).await;
    rig.post([keyed("k", "behind"), keyed("j", "fresh")].map(|letter| at(HOUR * 2, letter))).await;
    rig.shift_clock((start.plus(HOUR * 2).since(rig.now().await.unwrap())).as_micros() as i64 + 1_000)
        .await
        .unwrap();
    let fire = async |overdue| rig.fire_paced(9, Some(overdue)).await.unwrap().count;
    assert_eq!([fire(0).await, fire(0).await, fire(9).await], [1, 0, 2]);
    while fire(1).await > 0 {}
    assert_eq!(rig.bodies(Shelf::Queued).await, ["fresh", "old", "older", "elsewhere", "behind"]);
}

pub async fn of_a_replacement_and_a_firing_exactly_one_wins(rig: Rig) {
    let timer = |n: u32, delay, body| given(&n.to_string(), delayed(delay, letter(body)));
    let sent = rig.post((0..30).map(|n| timer(n, HOUR / 4, "old"))).await;
    rig.ahead(HOUR / 2).await;
    let mut replaced = 0;
    for (n, Sent { id, .. }) in (0..).zip(sent) {
        let letters = vec![timer(n, HOUR * 9, "new")];
        let step = [Effects { cancels: vec![id], letters, ..Effects::default() }];
        let (fired, committed) = tokio::join!(rig.fire(1), rig.commit(A, &step));
        fired.unwrap();
        // One that has fired stays seen, which is how its caller learns that it lost.
        replaced += usize::from(!committed.unwrap().sent[0].duplicate);
    }
    assert_eq!(rig.bodies(Shelf::Timers).await, vec!["new"; replaced]);
    assert_eq!(rig.bodies(Shelf::Queued).await, vec!["old"; 30 - replaced]);
}
