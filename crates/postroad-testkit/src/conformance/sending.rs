//! What goes in comes out; de-duplication; publishing.

use futures_util::future::join_all;
use postroad_core::store::*;
use postroad_core::*;

use super::*;

fn published(name: &str, formerly: &'static [&'static str]) -> Letter {
    Letter {
        to: Destination::Subscribers(formerly.iter().map(|name| (*name).into()).collect()),
        ..named(name, letter(name))
    }
}

fn copies(sent: &[Sent]) -> Vec<(bool, usize)> {
    sent.iter().map(|sent| (sent.duplicate, sent.copies)).collect()
}

async fn addresses(rig: &Rig) -> Vec<Address> {
    rig.shelf(Shelf::Queued).await.into_iter().map(|message| message.address).collect()
}

pub async fn ids_times_and_bytes_come_back_the_same(rig: Rig) {
    let mut node = rig.member(A).await;
    let (key, tenant, body) = ("ключ 'k' \"\\ 🔑", "tenant,{1}", r#"{"b": 1e400,  "a":0.12345678901234567}"#);
    let meta = Meta { headers: [("h".into(), "nul \0 é".into())].into(), ..Meta::default() };
    let expires = Timestamp::from(4_102_444_800_123_457);
    let full = edited(Letter { expires: Some(Due::At(expires)), ..keyed(key, body) }, |envelope| {
        (envelope.tenant, envelope.meta) = (Some(tenant.into()), meta.clone());
    });
    let before = rig.now().await.unwrap();
    // Alone and in a batch, which are different statements.
    assert_eq!(rig.post([full.clone()]).await, [Sent::new(full.envelope.id, false, 1)]);
    rig.post([full.clone(), full.clone()]).await;
    let after = rig.now().await.unwrap();

    let key_lane = Lane::key("q", Some(tenant), key);
    let lane = Lane::slot("q", key_lane).for_tenant(Some(tenant));
    let read = node.read(&[lane], &[], 10).await.unwrap().messages;
    let payload = Payload { meta: meta.encode(), history: History::default(), body: body.into() };
    assert_eq!(read.len(), 3);
    for message in &read {
        assert!((before..=after).contains(&message.sent_at));
        let expected = Stored {
            lane,
            seq: message.seq,
            id: full.envelope.id,
            address: address("m"),
            key: Some(key.into()),
            key_lane: Some(key_lane),
            tenant: Some(tenant.into()),
            sent_at: message.sent_at,
            due: message.sent_at,
            expires: Some(expires),
            held: false,
            ran: false,
            crashes: 0,
            alone: 0,
            size: payload.size(),
            payload: Some(payload.clone()),
            hint: message.hint,
        };
        assert_eq!(*message, expected);
    }
    assert_eq!(rig.shelf(Shelf::Queued).await, read);
}

pub async fn any_bytes_are_a_body(rig: Rig) {
    let mut node = rig.member(A).await;
    let all: [&[u8]; 7] =
        [b"", b"\0", b"a\0b", b"\xff\xfe\x80", b"\xed\xa0\x80", br#""\ud800\u0000""#, b"007"];
    rig.post(all.map(letter)).await;
    for body in all {
        rig.post([letter(body)]).await;
    }
    // Through every table that a body can be copied to.
    for outcome in [retry(HOUR), dead(false), Outcome::Done] {
        let claimed = node.claim(100).await;
        let read: Vec<_> = claimed.iter().map(|message| &message.payload.as_ref().unwrap().body).collect();
        assert_eq!(read, [all, all].concat());
        let steps: Vec<_> = claimed.iter().map(|message| node.step(message, outcome.clone())).collect();
        rig.commit(A, &steps).await.unwrap();
        rig.ahead(HOUR * 2).await;
        rig.fire(100).await.unwrap();
        rig.replay(&Filter::default(), 100).await.unwrap();
    }
}

pub async fn large_payloads_are_left_out_and_loaded(rig: Rig) {
    let mut node = rig.member(A).await;
    let all = [vec![b'a'; limits::INLINE_BYTES], vec![b'b'; limits::INLINE_BYTES + 1], vec![0xff; 5 << 20]];
    rig.post(all.iter().map(letter)).await;
    let claimed = node.claim(10).await;
    let seen = |all: &[Stored]| Vec::from_iter(all.iter().map(|m| (m.size, m.payload.is_some())));
    assert_eq!(seen(&claimed), [(4096, true), (4097, false), (5 << 20, false)]);
    assert_eq!(seen(&rig.shelf(Shelf::Queued).await), seen(&claimed));
    let one = rig.list(Shelf::Queued, &Filter::default(), claimed[0].seq, 1).await.unwrap();
    assert_eq!(one[0].message.payload.as_ref().unwrap().body, all[1]);

    node.end(&claimed[0], Outcome::Done).await;
    let mut receipts: Vec<_> = claimed.iter().map(|message| node.receipt(message)).collect();
    receipts.push(Receipt { id: claimed[0].id, ..receipts[1] });
    let loaded = rig.load(&receipts).await.unwrap().into_iter().map(|payload| Some(payload?.body));
    assert!(loaded.eq([None, Some(all[1].clone()), Some(all[2].clone()), None]));
}

pub async fn more_letters_than_one_statement_takes_keep_their_order(rig: Rig) {
    let mut node = rig.member(A).await;
    let numbers: Vec<_> = (0..5_003).map(|n| n.to_string()).collect();
    let sent = rig.post(numbers.iter().map(|n| given(n, keyed("k", n)))).await;
    assert_eq!(copies(&sent), [(false, 1); 5_003]);
    assert_eq!(bodies(&node.follow(10_000).await), numbers);
}

pub async fn a_seen_id_is_a_duplicate_until_its_window_ends(rig: Rig) {
    let mut node = rig.member(A).await;
    assert_eq!(copies(&rig.post([given("x", letter("first"))]).await), [(false, 1)]);
    let first = node.claim(1).await.remove(0);
    node.end(&first, Outcome::Done).await;
    rig.ahead(HOUR / 2).await;
    assert_eq!(rig.post([given("x", letter("second"))]).await, [Sent::new(first.id, true, 0)]);
    // The duplicate did not lengthen the window, and nothing has swept it.
    rig.ahead(HOUR).await;
    assert_eq!(copies(&rig.post([given("x", letter("third"))]).await), [(false, 1)]);
    assert_eq!(copies(&rig.post([given("x", letter("fourth"))]).await), [(true, 0)]);
    assert_eq!(rig.bodies(Shelf::Queued).await, ["third"]);
}

pub async fn copies_within_one_batch_are_duplicates(rig: Rig) {
    let batch = [given("x", letter("1")), letter("2"), given("x", letter("3")), given("y", letter("4"))];
    assert_eq!(copies(&rig.post(batch).await), [(false, 1), (false, 1), (true, 0), (false, 1)]);
    assert_eq!(rig.bodies(Shelf::Queued).await, ["1", "2", "4"]);
}

/// The scope is part of the id, so this goes through a bus, which derives it.
pub async fn ids_are_seen_per_queue_and_tenant(rig: Rig) {
    let node = postroad::App::new("app").start_on(rig.another().await, Entropy::default()).await.unwrap();
    let message = |queue| postroad::Outgoing::json("m", "1").id("x").queue(queue);
    let all = [message("q"), message("r"), message("q").tenant("t"), message("q").tenant("u")];
    assert_eq!(copies(&node.bus().send_all(all.clone()).await.unwrap()), [(false, 1); 4]);
    assert_eq!(copies(&node.bus().send_all(all).await.unwrap()), [(true, 0); 4]);
    assert_eq!(node.bus().metrics().faults(faults::DUPLICATE), 4);
    node.shutdown().await.unwrap();
}

pub async fn of_racing_copies_one_is_stored(rig: Rig) {
    let batch = |turn: usize| {
        let mut ids: Vec<_> = (0..200).map(|n| given(&n.to_string(), letter("copy"))).collect();
        ids.rotate_left(turn * 30);
        rig.post(ids)
    };
    let sent = join_all((0..6).map(batch)).await.concat();
    assert_eq!(sent.iter().filter(|sent| !sent.duplicate).count(), 200);
    assert_eq!(rig.shelf(Shelf::Queued).await.len(), 200);
}

pub async fn a_publish_is_copied_to_each_subscription(rig: Rig) {
    let handles = [subscriber("app/a", "e"), subscriber("app/b", "e"), subscriber("app/c", "other")];
    rig.join(A, &profile("app", &handles)).await.unwrap();
    let event = given("x", published("e", &[]));
    assert_eq!(copies(&rig.post([event.clone(), event.clone()]).await), [(false, 2), (true, 0)]);
    let stored = rig.shelf(Shelf::Queued).await.into_iter().map(|m| (m.id, m.lane, m.address));
    let copy = |to: &Address| (event.envelope.id, Lane::open(to, Priority::Normal), to.clone());
    assert_eq!(Vec::from_iter(stored), [copy(&handles[0]), copy(&handles[1])]);
}

pub async fn a_publish_that_reaches_nobody_is_not_remembered(rig: Rig) {
    let event = given("x", published("e", &[]));
    assert_eq!(copies(&rig.post([event.clone()]).await), [(false, 0)]);
    rig.join(A, &profile("app", &[subscriber("app/a", "e")])).await.unwrap();
    assert_eq!(copies(&rig.post([event]).await), [(false, 1)]);
}

pub async fn a_renamed_message_reaches_each_subscription_once(rig: Rig) {
    let [behind, new, old, ahead] = [("app/a", "old"), ("app/b", "new"), ("app/b", "old"), ("app/c", "new")]
        .map(|(s, n)| subscriber(s, n));
    rig.join(A, &profile("app", &[behind.clone(), old.clone()])).await.unwrap();
    rig.join(A, &profile("app", &[new, old.clone(), ahead.clone()])).await.unwrap();
    let sent = rig.post([published("new", &["old"]), published("old", &[])]).await;
    assert_eq!(copies(&sent), [(false, 3), (false, 2)]);
    assert_eq!(addresses(&rig).await, [behind.clone(), old.clone(), ahead, behind, old]);
    assert_eq!(rig.subscriptions().await.unwrap()[1].types, ["new", "old"]);
}

pub async fn a_retired_subscription_gets_no_copies_and_never_comes_back(rig: Rig) {
    let (a, b) = (subscriber("app/a", "e"), subscriber("app/b", "e"));
    rig.join(A, &profile("app", &[a.clone(), b.clone()])).await.unwrap();
    assert!(rig.retire("app/a", None).await.unwrap() && rig.retire("app/a", None).await.unwrap());
    assert!(!rig.retire("app/none", None).await.unwrap());
    rig.join(A, &profile("app", &[a, subscriber("app/a", "f")])).await.unwrap();

    assert_eq!(copies(&rig.post([published("e", &[]), published("f", &[])]).await), [(false, 1), (false, 0)]);
    assert_eq!(addresses(&rig).await, [b]);
    let subscription = |name: &str, types: &[&str], retired| Subscription {
        name: name.into(),
        queue: name.into(),
        types: types.iter().map(|name| name.to_string()).collect(),
        retired,
    };
    let expected = [subscription("app/a", &["e", "f"], true), subscription("app/b", &["e"], false)];
    assert_eq!(rig.subscriptions().await.unwrap(), expected);
}

pub async fn a_send_within_a_transaction_counts_only_if_that_commits(rig: Rig) {
    assert_eq!(refusal(rig.send(&[letter("1")], Some(&mut ())).await), "wrong-database");
    assert_eq!(refusal(rig.cancel(&[], Some(&mut ())).await), "wrong-database");
    if rig.kind() == StoreKind::Memory {
        return;
    }
    let timer = rig.post([delayed(HOUR, letter("timer"))]).await[0].id;
    for (commits, queued, timers) in [(false, &[][..], &["timer"][..]), (true, &["1", "2"], &[])] {
        let mut tx = rig.begin().await.unwrap();
        for letter in [letter("1"), given("x", letter("2"))] {
            assert_eq!(copies(&rig.send(&[letter], Some(tx.connection())).await.unwrap()), [(false, 1)]);
        }
        assert_eq!(rig.cancel(&[timer], Some(tx.connection())).await.unwrap(), 1);
        assert_eq!(rig.shelf(Shelf::Queued).await, []);
        if commits { tx.commit(A, &[]).await.map(drop) } else { tx.rollback().await }.unwrap();
        assert_eq!(rig.bodies(Shelf::Queued).await, queued);
        assert_eq!(rig.bodies(Shelf::Timers).await, timers);
    }
}
