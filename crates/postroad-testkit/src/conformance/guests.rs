//! The register of tenants, and what passes between stores.

use std::collections::BTreeMap;

use postroad_core::store::*;
use postroad_core::*;

use super::*;

fn record(name: &str, database: &str) -> TenantRecord {
    let location = Location::Database(database.into());
    TenantRecord { name: name.into(), store: "s".into(), location, state: TenantState::Active }
}

pub async fn the_register_changes_only_from_the_edition_that_was_read(rig: Rig) {
    let edition = async || rig.tidings(i64::MAX).await.unwrap().edition;
    assert_eq!(edition().await, 0);
    rig.enlist(&record("b", "old"), 0).await.unwrap();
    assert_eq!(refusal(rig.enlist(&record("a", "new"), 0).await), "conflict");
    let first = edition().await;
    rig.enlist(&record("a", "new"), first).await.unwrap();
    assert!(edition().await > first);
    assert_eq!(rig.tenants().await.unwrap(), [record("a", "new"), record("b", "new")]);
}

pub async fn tidings_have_each_nudge_since_the_last_ones(rig: Rig) {
    let [a, b] = ["a", "b"].map(StoreId::of);
    rig.nudge(&[(a, Wake::TIMERS)]).await.unwrap();
    let first = rig.tidings(i64::MAX).await.unwrap();
    assert_eq!(first.nudges, BTreeMap::new());
    rig.nudge(&[(a, Wake::MESSAGES), (b, Wake::HELP)]).await.unwrap();
    rig.nudge(&[(b, Wake::HOLDS)]).await.unwrap();
    let second = rig.tidings(first.number).await.unwrap();
    assert_eq!(second.nudges, [(a, Wake::MESSAGES), (b, Wake::HELP | Wake::HOLDS)].into());
    assert_eq!(
        rig.tidings(second.number).await.unwrap(),
        Tidings { number: second.number, ..Tidings::default() }
    );
}

pub async fn a_store_keeps_its_first_name(rig: Rig) {
    assert_eq!(rig.identify(None).await.unwrap(), None);
    for name in [Some("first"), Some("second"), None] {
        assert_eq!(rig.identify(name).await.unwrap().as_deref(), Some("first"));
    }
}

pub async fn a_guest_has_the_rules_that_it_adopted_and_none_of_a_visitors(rig: Rig) {
    let handles = [address("m"), subscriber("app/s", "new"), subscriber("app/s", "old")];
    rig.join(A, &Profile { limits: vec![("q".into(), 5)], ..profile("app", &handles) }).await.unwrap();
    rig.set_paused("app/s", true).await.unwrap();
    let rules = rig.rules().await.unwrap();
    assert_eq!(rules.queues, [("app/s".into(), true, None), ("q".into(), false, Some(5))]);

    rig.adopt(&Rules::default()).await.unwrap();
    rig.join(A, &Profile { host: Some(9), ..profile("app", &handles) }).await.unwrap();
    assert_eq!(rig.rules().await.unwrap(), Rules::default());
    rig.adopt(&rules).await.unwrap();
    assert_eq!(rig.rules().await.unwrap(), rules);
    let published = Letter { to: Destination::Subscribers(Vec::new()), ..named("old", letter("1")) };
    assert_eq!(rig.post([published]).await[0].copies, 1);
}

pub async fn a_receipt_lasts_until_some_time_after_it_is_settled(rig: Rig) {
    let parcels = ["1", "2"].map(|body| (MessageId::derive(&[body]), keyed("k", body)));
    let receive = async |parcels, settled| rig.receive(parcels, settled, HOUR).await.unwrap().len();
    let settled = [parcels[0].0];
    assert_eq!((receive(&parcels[..1], &[]).await, receive(&parcels, &[]).await), (1, 1));
    assert_eq!((receive(&[], &settled).await, receive(&parcels, &[]).await), (0, 0));
    rig.ahead(HOUR * 10_000).await;
    rig.sweep(100).await.unwrap();
    assert_eq!(receive(&parcels, &[]).await, 1);
    assert_eq!(rig.bodies(Shelf::Queued).await, ["1", "2", "1"]);
}

pub async fn a_limited_queue_is_counted_by_tenant(rig: Rig) {
    rig.post([
        letter("1"),
        of_tenant("a", letter("2")),
        of_tenant("a", keyed("k", "3")),
        delayed(HOUR, letter("4")),
    ])
    .await;
    assert_eq!(rig.depth_limits().await.unwrap(), []);
    rig.set_depth_limit("q", Some(7)).await.unwrap();
    let depths = [(String::new(), 1), ("a".into(), 2)].into();
    assert_eq!(
        rig.depth_limits().await.unwrap(),
        [DepthLimit { queue: "q".into(), most: 7, types: Vec::new(), depths }]
    );
    rig.set_depth_limit("q", None).await.unwrap();
    assert_eq!(rig.depth_limits().await.unwrap(), []);
}
