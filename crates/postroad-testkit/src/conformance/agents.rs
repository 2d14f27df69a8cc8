//! Named leases, agents and the node log.

use std::collections::BTreeSet;

use postroad_core::NodeId;
use postroad_core::store::*;

use super::*;

fn names<const N: usize>(names: [&str; N]) -> Vec<String> {
    names.map(String::from).into()
}

async fn take(rig: &Rig, node: NodeId, name: &str) -> i64 {
    let (token, taken) = rig.acquire("app", node, &names([name])).await.unwrap();
    assert_eq!(taken, [name]);
    token
}

async fn events(rig: &Rig) -> Vec<String> {
    rig.node_log(i64::MAX, 100).await.unwrap().into_iter().rev().map(|entry| entry.event).collect()
}

fn placement(uri: &str, node: Option<NodeId>) -> Placement {
    Placement { uri: uri.into(), node, why: "so".into() }
}

pub async fn a_commit_under_an_old_token_is_refused_however_the_lease_ended(rig: Rig) {
    rig.member(A).await;
    let commit = async |token| {
        let lease = Some(Lease::named("app", "x://1", token));
        let steps = [Effects { lease, letters: vec![letter(format!("{token}"))], ..Effects::default() }];
        rig.begin().await.unwrap().commit(A, &steps).await
    };
    let first = take(&rig, A, "x://1").await;
    commit(first).await.unwrap();
    // As after an answer that was lost.
    let second = take(&rig, A, "x://1").await;
    assert_eq!(refusal(commit(first).await), "membership-lost");
    rig.relinquish("app", &[("x://1".into(), first)], "").await.unwrap();
    commit(second).await.unwrap();
    rig.relinquish("app", &[("x://1".into(), second)], "").await.unwrap();
    assert_eq!(refusal(commit(second).await), "membership-lost");
    let third = take(&rig, A, "x://1").await;
    assert_eq!(rig.raise_tokens(1 << 40).await.unwrap(), (third, 1 << 40));
    assert_eq!(refusal(commit(third).await), "membership-lost");
    assert_eq!(rig.raise_tokens(7).await.unwrap(), (1 << 40, 1 << 40));
    assert_eq!([first, second, third, take(&rig, A, "x://1").await], [1, 2, 3, (1 << 40) + 1]);
    assert_eq!(rig.bodies(Shelf::Queued).await, ["1", "2"]);
}

pub async fn no_token_is_given_after_the_last(rig: Rig) {
    rig.member(A).await;
    rig.raise_tokens(i64::MAX - 1).await.unwrap();
    assert_eq!(take(&rig, A, LEADER).await, i64::MAX);
    assert_eq!(refusal(rig.acquire("app", A, &names(["x://1"])).await), "tokens-exhausted");
    assert_eq!(rig.board("app", None).await.unwrap().holder("x://1"), None);
}

pub async fn racing_nodes_get_each_name_once_and_a_dead_nodes_names_are_free(rig: Rig) {
    rig.member(A).await;
    rig.member(B).await;
    let (all, other) = (Vec::from_iter((0..2_500).map(|n| format!("x://{n}"))), rig.another().await);
    let (a, b) = tokio::join!(
        past_locks(|| rig.acquire("app", A, &all[..2_200])),
        past_locks(|| other.acquire("app", B, &all[100..]))
    );
    let ((_, a), (_, b)) = (a.unwrap(), b.unwrap());
    assert_eq!((a.len() + b.len(), BTreeSet::from_iter(a.iter().chain(&b)).len()), (2_500, 2_500));
    assert_eq!(rig.acquire("another", A, &all[2_499..]).await.unwrap().1.len(), 1);

    rig.pulse(B).leave().await.unwrap();
    assert_eq!(rig.board("app", None).await.unwrap().leases.len(), a.len());
    assert_eq!(rig.acquire("app", B, &b).await.unwrap().1, names([]));
    let (token, taken) = rig.acquire("app", A, &b).await.unwrap();
    assert_eq!((token, taken.len()), (4, b.len()));
    assert_eq!(events(&rig).await, ["joined", "joined", "left"]);
}

pub async fn a_glance_shows_vitals_offers_and_an_order_to_drain(rig: Rig) {
    rig.member(A).await;
    rig.join(B, &profile("another", &[])).await.unwrap();
    let vitals = Vitals { name: "n".into(), load: Some(7), token: i64::MAX, ..Vitals::default() };
    rig.offer(A, -5, "{}").await.unwrap();
    assert!(rig.drain(A).await.unwrap() && !rig.drain(NodeId(9)).await.unwrap());
    assert_eq!(rig.pulse(A).beat(false, &vitals).await.unwrap()[0].standing, Standing::Draining);
    let [seen] = rig.glance("app").await.unwrap().nodes.try_into().unwrap();
    assert_eq!((seen.node, seen.draining, seen.offer, seen.vitals), (A, true, Some(-5), vitals));
    assert_eq!(
        (rig.offered(A).await.unwrap(), rig.offered(B).await.unwrap()),
        (Some((-5, "{}".into())), None)
    );
}

pub async fn only_the_leader_places_and_marks_outlast_an_agent(rig: Rig) {
    rig.member(A).await;
    let (token, changes) = (take(&rig, A, LEADER).await, async || rig.glance("app").await.unwrap().changes);
    let (before, uris) = (changes().await, names(["x://1", "x://2", "x://3"]));
    let placements = [placement("x://1", Some(A)), placement("x://2", Some(B)), placement("x://3", None)];
    assert_eq!(refusal(rig.place("app", token + 1, &placements, &[]).await), "membership-lost");
    take(&rig, A, "lease://own").await;
    assert_eq!((rig.board("app", None).await.unwrap().agents.len(), changes().await), (0, before));

    rig.place("app", token, &placements, &[]).await.unwrap();
    assert_ne!(changes().await, before);
    take(&rig, A, "x://2").await;
    let part = async |node| {
        let board = rig.board("app", Some(node)).await.unwrap();
        (Vec::from_iter(board.agents.into_keys()), Vec::from_iter(board.leases.into_keys()))
    };
    assert_eq!(part(A).await, (uris[..2].to_vec(), names([LEADER, "lease://own", "x://2"])));
    assert_eq!(part(B).await, (names(["x://2"]), names([LEADER, "x://2"])));

    let marks = [Mark::Pin(Some("n".into())), Mark::Paused(true), Mark::Failures(2, Some("oh".into()))];
    for (uri, mark) in uris.iter().zip(&marks) {
        assert!(rig.mark("app", uri, mark).await.unwrap() && !rig.mark("another", uri, mark).await.unwrap());
    }
    // As by a node that read the board just before the pause.
    assert_eq!(rig.acquire("app", A, &uris[..2]).await.unwrap().1, uris[..1]);
    let failing =
        AgentRecord { why: "so".into(), failures: 2, error: Some("oh".into()), ..Default::default() };
    assert_eq!(rig.board("app", None).await.unwrap().agents["x://3"], failing);
    rig.place("app", token, &[placement("x://2", Some(A))], &uris).await.unwrap();
    assert_eq!(Vec::from_iter(rig.board("app", None).await.unwrap().agents.into_keys()), uris[..2]);
    let [moved] = rig.node_log(i64::MAX, 1).await.unwrap().try_into().unwrap();
    assert_eq!(
        (moved.node, moved.agent.as_deref(), &*moved.detail),
        (Some(A), Some("x://2"), "so, from node 2")
    );
}

pub async fn the_node_log_is_bounded_and_can_be_emptied(rig: Rig) {
    rig.member(A).await;
    let token = take(&rig, A, LEADER).await;
    let many = Vec::from_iter((0..LOG_ENTRIES / 4).map(|n| placement(&format!("x://{n}"), None)));
    for _ in 0..4 {
        rig.place("app", token, &many, &[]).await.unwrap();
    }
    rig.sweep(1_000).await.unwrap();
    assert_eq!(rig.clear_node_log().await.unwrap(), LOG_ENTRIES);
    assert_eq!(rig.board("app", Some(A)).await.unwrap().holder(LEADER), Some(A));
    rig.relinquish("app", &[(LEADER.into(), token)], "why not").await.unwrap();
    take(&rig, A, LEADER).await;
    rig.pulse(A).leave().await.unwrap();
    assert_eq!(events(&rig).await, ["stood-down", "elected", "left"]);
}

pub async fn a_backlog_is_counted_up_to_a_limit_and_has_an_age(rig: Rig) {
    let lanes = [vec![open("m")], slots()].concat();
    assert_eq!(rig.backlog(&lanes, 9).await.unwrap(), Default::default());
    rig.post([letter("1"), keyed("k", "2"), keyed("k", "3"), named("other", letter("4"))]).await;
    rig.ahead(HOUR * 2).await;
    let (count, age) = rig.backlog(&lanes, 9).await.unwrap();
    assert!(count == 3 && is_hours(age, 2), "{count} {age:?}");
    assert_eq!(rig.backlog(&lanes, 2).await.unwrap().0, 2);
}
