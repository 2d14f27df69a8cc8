//! The lanes of tenants, and the calls that take a base lane to mean them all.

use postroad_core::store::*;
use postroad_core::*;

use super::*;

fn lane(base: Lane, tenant: &str) -> Lane {
    base.for_tenant(Some(tenant))
}

/// A key of this tenant in the slot of the key `k` of no tenant.
fn in_one_slot(tenant: &str, body: &str) -> Letter {
    let fits = |key: &String| Lane::slot("q", Lane::key("q", Some(tenant), key)) == slot_of("k");
    of_tenant(tenant, keyed(&(0..).map(|n: u32| n.to_string()).find(fits).expect("a key"), body))
}

pub async fn a_scan_finds_the_tenants_of_its_base_lanes_and_no_others(rig: Rig) {
    let mut node = rig.member(A).await;
    let other_type = of_tenant("c", named("other", letter("4")));
    rig.post([letter("0"), of_tenant("a", letter("1")), of_tenant("a", letter("2")), other_type]).await;
    rig.post([of_tenant("b", letter("3")), in_one_slot("a", "5")]).await;
    let scan = [vec![open("m")], slots()].concat();
    let read = Read { node: A, since: None, follow: Vec::new(), claim: Vec::new(), scan };
    let mut news = rig.read(&read).await.unwrap().news;
    news.sort_by_key(|cursor| cursor.lane);
    let mut lanes = [lane(open("m"), "a"), lane(open("m"), "b"), lane(slot_of("k"), "a")];
    lanes.sort();
    assert_eq!(news, lanes.map(|lane| Cursor { lane, from: Cursor::START }));

    assert_eq!(bodies(&node.claim(9).await), ["0"]);
    assert_eq!(bodies(&node.read(&[], &[lane(open("m"), "a")], 9).await.unwrap().messages), ["1", "2"]);
}

pub async fn the_outlook_and_the_backlog_of_a_base_lane_cover_its_tenants(rig: Rig) {
    let (mut node, lanes) = (rig.member(A).await, [open("m")]);
    let state = async || rig.outlook(&lanes).await.map(|outlook| (outlook.busy, outlook.retrying)).unwrap();
    rig.post([of_tenant("a", named("other", letter("0"))), of_tenant("a", letter("1"))]).await;
    assert_eq!(state().await, (true, false));
    let claimed = node.read(&[], &[lane(open("m"), "a")], 1).await.unwrap().messages;
    node.end(&claimed[0], retry(HOUR)).await;
    assert_eq!(state().await, (false, true));
    rig.ahead(HOUR * 2).await;
    assert_eq!(state().await, (true, true));

    rig.post(["a", "b", "b"].map(|tenant| of_tenant(tenant, letter("2")))).await;
    rig.ahead(HOUR * 5).await;
    let (count, oldest) = rig.backlog(&lanes, 9).await.unwrap();
    assert!(count == 3 && is_hours(oldest, 3), "{count} for {oldest:?}");
}

pub async fn a_dead_nodes_slot_counts_a_crash_against_each_tenants_first_message(rig: Rig) {
    rig.member(A).await;
    rig.post([keyed("k", "1"), in_one_slot("a", "2"), in_one_slot("a", "3"), in_one_slot("b", "4")]).await;
    rig.pulse(A).leave().await.unwrap();
    rig.member(B).await;
    assert_eq!(Vec::from_iter(rig.shelf(Shelf::Queued).await.iter().map(|m| m.crashes)), [1, 1, 0, 1]);
}

pub async fn a_tenants_key_is_moved_aside_and_resumed_under_its_slots_lease(rig: Rig) {
    let mut node = rig.member(A).await;
    rig.post([in_one_slot("a", "1"), in_one_slot("b", "2")]).await;
    let read = node.read(&[lane(slot_of("k"), "a")], &[], 9).await.unwrap().messages;
    rig.move_aside(&[node.aside(&read[0], None)]).await.unwrap();
    let resumed = rig.resume(&node.everything()).await.unwrap().keys;
    assert_eq!(
        Vec::from_iter(resumed.iter().map(|(slot, key)| (*slot, bodies(key)))),
        [(slot_of("k"), vec!["1".into()])]
    );
}
