//! The fence, and what each outcome does to a message.

use postroad_core::store::*;
use postroad_core::*;

use super::*;

/// Commits by itself, or with a step's transaction.
async fn commit(rig: &Rig, in_transaction: bool, node: NodeId, steps: &[Effects]) -> Result<Vec<Sent>> {
    let committed = if in_transaction {
        rig.begin().await?.commit(node, steps).await
    } else {
        rig.commit(node, steps).await
    };
    Ok(committed?.sent)
}

/// Checks that each outcome is refused in each kind of commit, and that nothing at all is written.
async fn assert_fenced(rig: &Rig, node: NodeId, receipts: &[Receipt], fault: &str) {
    let request = Entropy::default().message_id();
    let timer = rig.post([delayed(HOUR, letter("timer"))]).await[0].id;
    let state = async || {
        let shelves = [rig.entries(Shelf::Queued).await, rig.entries(Shelf::Timers).await];
        let blocked = rig.depths().await.unwrap()[0].blocked_keys;
        let records = (rig.reasons().await, rig.replies(&[request]).await.unwrap());
        (shelves, rig.entries(Shelf::Dead).await, blocked, records)
    };
    let before = state().await;
    for outcome in [Outcome::Done, Outcome::Removed("expired"), retry(HOUR), dead(true), Outcome::Alone(1)] {
        for (in_transaction, writes) in [(false, false), (false, true), (true, false), (true, true)] {
            let step = |receipt: &Receipt| Effects {
                outcomes: vec![(*receipt, outcome.clone())],
                ..Effects::default()
            };
            let mut steps: Vec<_> = receipts.iter().map(step).collect();
            if writes {
                (steps[0].letters, steps[0].cancels) = (vec![given("x", letter("follow-up"))], vec![timer]);
                steps[0].replies = vec![Reply { request, body: Ok(b"1".into()), keep: None }];
            }
            assert_eq!(refusal(commit(rig, in_transaction, node, &steps).await), fault, "{outcome:?}");
        }
    }
    assert_eq!(state().await, before);
    assert!(!rig.post([given("x", letter("not seen"))]).await[0].duplicate);
}

pub async fn a_commit_removes_its_messages_and_sends_its_letters_once(rig: Rig) {
    let mut node = rig.member(A).await;
    for in_transaction in [false, true] {
        rig.post([letter("1"), keyed("k", "2")]).await;
        let held = [node.claim(1).await, node.follow(1).await].concat();
        let step = |(message, sends): (_, [&str; 2])| Effects {
            letters: sends.map(|body| named("next", letter(body))).into(),
            ..node.step(message, Outcome::Done)
        };
        let steps = [(&held[0], ["a", "b"]), (&held[1], ["c", "d"])].map(step);
        let letters = steps.iter().flat_map(|step| &step.letters);
        let expected = Vec::from_iter(letters.map(|letter| Sent::new(letter.envelope.id, false, 1)));
        assert_eq!(commit(&rig, in_transaction, A, &steps).await.unwrap(), expected);
        assert_eq!(refusal(commit(&rig, in_transaction, A, &steps).await), "claim-lost");
        assert_eq!(rig.bodies(Shelf::Queued).await, ["a", "b", "c", "d"]);
        rig.purge(Shelf::Queued, &Filter::default(), 4).await.unwrap();
    }
}

pub async fn one_lost_claim_refuses_the_whole_group(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([letter("held"), keyed("k", "held"), letter("never claimed")]).await;
    node.claim(1).await;
    let receipts: Vec<_> = rig.shelf(Shelf::Queued).await.iter().map(|m| node.receipt(m)).collect();
    assert_fenced(&rig, A, &receipts, "claim-lost").await;
}

pub async fn a_receipt_for_another_id_is_refused(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([keyed("k", "1")]).await;
    let message = Stored { id: Entropy::default().message_id(), ..node.follow(1).await.remove(0) };
    assert_fenced(&rig, A, &[node.receipt(&message)], "claim-lost").await;
}

pub async fn a_hint_that_leads_to_another_message_costs_that_one_nothing(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([letter("ends"), letter("stays"), keyed("k", "ends"), keyed("k", "stays")]).await;
    let held = [node.claim(2).await, node.follow(2).await].concat();
    let misled =
        |pair: &[Stored]| node.step(&Stored { hint: pair[1].hint, ..pair[0].clone() }, Outcome::Done);
    rig.commit(A, &Vec::from_iter(held.chunks(2).map(misled))).await.unwrap();
    assert_eq!(rig.bodies(Shelf::Queued).await, ["stays", "stays"]);
}

pub async fn a_commit_under_an_old_lease_is_refused(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([keyed("k", "1")]).await;
    let message = node.follow(1).await.remove(0);
    // Holding the slot again does not revive the old lease.
    rig.give_up(A, &slots()).await.unwrap();
    rig.take(A, &slots(), &[]).await.unwrap();
    assert_fenced(&rig, A, &[node.receipt(&message)], "membership-lost").await;
    rig.reader(A).await.end(&message, Outcome::Done).await;
}

pub async fn a_recovered_claim_cannot_be_committed_by_its_old_owner(rig: Rig) {
    let mut old = rig.member(A).await;
    rig.post([letter("1")]).await;
    let message = old.claim(1).await.remove(0);
    rig.pulse(A).leave().await.unwrap();
    let mut new = rig.member(B).await;
    assert_eq!(new.claim(1).await, [Stored { crashes: 1, ..message.clone() }]);
    assert_fenced(&rig, A, &[old.receipt(&message)], "claim-lost").await;
    new.end(&message, Outcome::Done).await;
}

pub async fn a_transaction_that_is_dropped_or_rolled_back_leaves_its_message(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([letter("1")]).await;
    let message = node.claim(1).await.remove(0);
    // More often than there are connections.
    for _ in 0..15 {
        drop(rig.begin().await.unwrap());
        rig.begin().await.unwrap().rollback().await.unwrap();
    }
    commit(&rig, true, A, &[node.step(&message, Outcome::Done)]).await.unwrap();
    assert_eq!(rig.shelf(Shelf::Queued).await, []);
}

pub async fn an_expired_message_is_removed_and_recorded(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([Letter { expires: Some(Due::After(HOUR)), ..letter("1") }]).await;
    let message = node.claim(1).await.remove(0);
    assert!(is_hours(message.expires.unwrap().since(message.sent_at), 1));
    node.end(&message, Outcome::Removed("expired")).await;
    let removals = rig.removals(&Filter::default(), 10).await.unwrap();
    let at = removals[0].at;
    assert!((message.sent_at..=rig.now().await.unwrap()).contains(&at));
    let (reason, queue, name) = ("expired".into(), "q".into(), "m".into());
    assert_eq!(removals, [Removal { at, reason, id: message.id, queue, name }]);
    assert_eq!(rig.shelf(Shelf::Queued).await, []);
}

/// `message` as it is after a failure, at the place and time that `later` has.
fn after_failure(message: &Stored, later: &Stored) -> Stored {
    let payload = Payload { history: history(), ..message.payload.clone().unwrap() };
    let (size, payload) = (payload.size(), Some(payload));
    Stored { seq: later.seq, due: later.due, ran: true, size, payload, ..message.clone() }
}

fn full_letter() -> Letter {
    edited(Letter { expires: Some(Due::After(HOUR * 9)), ..letter("1") }, |envelope| {
        (envelope.tenant, envelope.meta.wants_reply) = (Some("t".into()), true);
    })
}

pub async fn a_keyless_retry_waits_as_a_timer_that_cannot_be_cancelled(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([full_letter()]).await;
    let message = node.claim_for("t", 1).await.remove(0);
    node.end(&message, Outcome::Alone(2)).await;
    node.end(&message, retry(HOUR)).await;
    assert_eq!(rig.cancel(&[message.id], None).await.unwrap(), 0);
    assert!(is_hours(rig.fire(1).await.unwrap().next, 1));
    assert_eq!(node.claim_for("t", 1).await, []);

    rig.ahead(HOUR).await;
    assert_eq!(rig.fire(1).await.unwrap().count, 1);
    let again = node.claim_for("t", 1).await.remove(0);
    assert_eq!(again, after_failure(&message, &again));
    assert!(is_hours(again.due.since(message.due), 1));
}

pub async fn a_message_that_runs_alone_stays_held(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([letter("1"), keyed("k", "2")]).await;
    for message in [node.claim(1).await, node.follow(1).await].concat() {
        node.end(&message, Outcome::Alone(2)).await;
        assert_eq!(rig.shelf(Shelf::Queued).await[0], Stored { alone: 2, ran: true, ..message.clone() });
        node.end(&message, Outcome::Done).await;
    }
}

pub async fn a_dead_letter_keeps_its_message_and_errors(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([full_letter()]).await;
    let message = node.claim_for("t", 1).await.remove(0);
    rig.ahead(HOUR).await;
    // With no key there is none to hold.
    node.end(&message, dead(true)).await;
    let kept = rig.shelf(Shelf::Dead).await;
    assert_eq!(kept, [after_failure(&message, &kept[0])]);
    assert!(is_hours(kept[0].due.since(message.due), 1));
    assert_eq!(rig.shelf(Shelf::Queued).await, []);
}

pub async fn replies_wait_for_their_callers(rig: Rig) {
    let ids = ["a", "b", "c", "unanswered"].map(|id| MessageId::derive(&[id]));
    let reply = |n: usize, body| Reply { request: ids[n], body, keep: None };
    let first = vec![reply(0, Err("replaced".into())), reply(1, Ok(Vec::new()))];
    let second = vec![reply(0, Ok(b"\0\xff".into())), reply(2, Err("it died".into()))];
    for replies in [first.clone(), second.clone()] {
        rig.commit(A, &[Effects { replies, ..Effects::default() }]).await.unwrap();
    }
    let mut found = rig.replies(&ids).await.unwrap();
    found.sort_by_key(|reply| ids.iter().position(|id| *id == reply.request));
    assert_eq!(found, [second[0].clone(), first[1].clone(), second[1].clone()]);
    assert_eq!(rig.replies(&ids[1..2]).await.unwrap(), first[1..]);
}

pub async fn a_jump_of_the_clock_revives_no_old_lease_and_ends_no_new_one(rig: Rig) {
    let mut old = rig.member(A).await;
    rig.post([keyed("k", "1")]).await;
    let message = old.follow(1).await.remove(0);
    rig.give_up(A, &slots()).await.unwrap();
    rig.take(A, &slots(), &[]).await.unwrap();
    for hours in [-1, 1] {
        rig.shift_clock(hours * HOUR.as_micros() as i64).await.unwrap();
        let step = [Effects { letters: vec![letter("stale")], ..old.step(&message, Outcome::Done) }];
        for in_transaction in [false, true] {
            assert_eq!(refusal(commit(&rig, in_transaction, A, &step).await), "membership-lost");
        }
    }
    rig.reader(A).await.end(&message, Outcome::Done).await;
    assert_eq!(rig.shelf(Shelf::Queued).await, []);
}
