//! What limits promise about time, on three nodes and a virtual clock.

use postroad::{Node, faults};
use postroad_core::ledger::{GateId, Line};
use postroad_core::store::*;
use postroad_core::{Address, Lane};
use postroad_stores::memory::Memory;
use postroad_testkit::sighted;

use super::*;
use crate::engine::wire::{Wire, memory, start_wired};
use crate::tenants::estate::{Estate, time_until};

async fn three(app: impl Fn() -> App) -> (Memory, Vec<(Node, Arc<Wire>)>) {
    let (store, mut nodes) = (memory(), Vec::new());
    for _ in 0..3 {
        nodes.push(start_wired(app(), &store).await);
    }
    sleep(SECOND * 5).await;
    (store, nodes)
}

fn put_off(nodes: &[(Node, Arc<Wire>)]) -> u64 {
    nodes.iter().filter_map(|(node, _)| node.bus().metrics().get("postroad_messages_put_off_total")).sum()
}

#[tokio::test(start_paused = true)]
async fn a_rate_holds_across_nodes_and_queues_and_is_used() {
    let (provider, limit) = (Arc::<Provider>::default(), Limit::new("provider").rate(100, SECOND));
    let (_, nodes) = three(|| provider.under(&limit)).await;
    let message = |n| match n % 2 {
        0 => charge(n, n, 10),
        _ => Outgoing::new(&Checkout(Charge { n, customer: n, millis: 10 })),
    };
    nodes[0].0.bus().send_all((0..3_000).map(message)).await.unwrap();
    let took = time_until(|| provider.count() == 3_000).await;
    assert_eq!(most_within(&provider.calls(), SECOND), 100);
    assert!(took < SECOND * 34, "{took:?}");
    provider.assert_each_once(3_000);
    // The backlog has waited in its queues, unread.
    assert_eq!(put_off(&nodes), 0);
    assert!(sighted(&nodes[0].0.bus().metrics(), faults::LIMIT_REACHED) > 0);
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_holds_across_nodes_and_is_used() {
    for most in [1, 10] {
        let (provider, limit) = (Arc::<Provider>::default(), Limit::new("provider").concurrency(most));
        let (_, nodes) = three(|| provider.under(&limit)).await;
        let count = i64::from(most) * 200;
        nodes[0].0.bus().send_all((0..count).map(|n| charge(n, n, 100))).await.unwrap();
        let took = time_until(|| provider.count() == count as usize).await;
        assert_eq!(most_at_once(&provider.calls()), most as usize);
        assert!(took < SECOND * 23, "{most}: {took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_higher_priority_goes_first_and_an_equal_one_takes_turns_with_a_backlog() {
    for limit in [Limit::new("provider").concurrency(4), Limit::new("provider").rate(4, SECOND / 10)] {
        let provider = Arc::<Provider>::default();
        let (_, nodes) = three(|| provider.under(&limit)).await;
        let bus = nodes[0].0.bus();
        bus.send_all((0..5_000).map(|n| charge(n, n, 100))).await.unwrap();
        let checkout = |n| Outgoing::new(&Checkout(Charge { n, customer: n, millis: 100 }));
        for (n, message) in [
            (-1, charge(-1, 0, 100).priority(Priority::High)),
            (-2, checkout(-2)),
            (-3, checkout(-3).key("k")),
        ] {
            sleep(SECOND * 3).await;
            bus.send(message).await.unwrap();
            let waited = time_until(|| provider.has_begun(n)).await;
            assert!(waited < SECOND * 3 / 2, "{n} under {limit:?}: {waited:?}");
        }
        // All of them, wherever they wait.
        bus.send_all((10_000..10_100).map(|n| checkout(n).priority(Priority::High))).await.unwrap();
        let before = provider.count();
        time_until(|| (10_000..10_100).all(|n| provider.has_begun(n))).await;
        assert!(provider.count() - before < 125, "{limit:?}: {}", provider.count() - before);
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_holds_no_worker_and_delays_no_other_type_or_customer() {
    for keyed in [false, true] {
        let (provider, limit) = (Arc::<Provider>::default(), Limit::new("customer").concurrency(1));
        let (_, nodes) = three(|| provider.by_customer(&limit).concurrency("pay", 2)).await;
        let with_key = |message: Outgoing, n: i64| if keyed { message.key(n.to_string()) } else { message };
        let bus = nodes[0].0.bus();
        bus.send_all((0..1_000).map(|n| with_key(charge(n, 0, 50), n))).await.unwrap();
        bus.send(with_key(charge(1_000, 1, 50), 1_000)).await.unwrap();
        bus.send(with_key(Outgoing::new(&Note(Charge { n: 1_001, customer: 2, millis: 0 })), 1_001))
            .await
            .unwrap();
        let waited = time_until(|| provider.has_begun(1_000) && provider.has_begun(1_001)).await;
        assert!(waited < SECOND * 2, "keyed {keyed}: {waited:?}");

        let took = time_until(|| provider.count() == 1_002).await;
        assert_eq!(most_at_once(&of(&provider.calls(), 0)), 1);
        assert!(took < SECOND * 70, "keyed {keyed}: {took:?}");
        provider.assert_each_once(1_002);
        assert!((500..3_000).contains(&put_off(&nodes)), "keyed {keyed}: {}", put_off(&nodes));
    }
}

#[tokio::test(start_paused = true)]
async fn keys_keep_their_order_under_a_limit_and_other_types_pass_them() {
    let (provider, limit) = (Arc::<Provider>::default(), Limit::new("provider").rate(50, SECOND));
    let (_, nodes) = three(|| provider.under(&limit)).await;
    let bus = nodes[0].0.bus();
    bus.send_all((0..1_500).map(|n| charge(n, n % 300, 5).key((n % 300).to_string()))).await.unwrap();
    bus.send(Outgoing::new(&Note(Charge { n: 1_500, customer: -1, millis: 0 })).key("other")).await.unwrap();
    assert!(time_until(|| provider.has_begun(1_500)).await < SECOND * 2);
    let took = time_until(|| provider.count() == 1_501).await;
    assert!(took < SECOND * 36, "{took:?}");
    provider.assert_each_once(1_501);
    let calls = provider.calls();
    assert!((0..300).all(|customer| of(&calls, customer).is_sorted_by_key(|call| call.n)));
}

#[tokio::test(start_paused = true)]
async fn two_limits_on_one_message_both_hold_and_neither_starves_it() {
    let provider = Arc::<Provider>::default();
    let (whole, each) =
        (Limit::new("provider").rate(2, SECOND * 10), Limit::new("customer").rate(1, SECOND * 7));
    let (_, nodes) =
        three(|| provider.under(&whole).limit_by(&each, |charge: &Charge| charge.customer)).await;
    let checkouts = (100..400).map(|n| Outgoing::new(&Checkout(Charge { n, customer: n, millis: 1 })));
    nodes[0].0.bus().send_all(checkouts.chain((0..10).map(|n| charge(n, n % 2, 1)))).await.unwrap();
    let took = time_until(|| (0..10).all(|n| provider.has_begun(n))).await;
    assert!(took < SECOND * 600, "{took:?}");
    let calls = provider.calls();
    assert_eq!([most_within(&calls, SECOND * 10), most_within(&of(&calls, 0), SECOND * 7)], [2, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_dead_nodes_share_comes_back_and_a_cut_off_one_begins_nothing() {
    let (provider, limit) =
        (Arc::<Provider>::default(), Limit::new("provider").concurrency(6).rate(200, SECOND));
    let (_, mut nodes) = three(|| provider.under(&limit)).await;
    nodes[0].0.bus().send_all((0..4_000).map(|n| charge(n, n, 100))).await.unwrap();
    sleep(SECOND * 3).await;
    nodes.remove(0).0.crash().await;
    nodes[0].1.frozen.send_replace(true);
    sleep(SECOND * 20).await;
    let before = provider.count();
    sleep(SECOND * 10).await;
    assert!(provider.count() - before >= 590, "{}", provider.count() - before);
    nodes[0].1.frozen.send_replace(false);
    sleep(SECOND * 10).await;
    assert_eq!(most_at_once(&provider.calls()), 6);
}

#[tokio::test(start_paused = true)]
async fn a_change_reaches_every_node_and_the_messages_that_were_put_off() {
    let (provider, limit) = (Arc::<Provider>::default(), Limit::new("customer").rate(2, SECOND * 86_400));
    let (store, nodes) = three(|| provider.by_customer(&limit)).await;
    let bus = nodes[0].0.bus();
    bus.send_all(
        (0..600).map(|n| if n % 3 == 0 { charge(n, 0, 1).key(n.to_string()) } else { charge(n, n % 3, 1) }),
    )
    .await
    .unwrap();
    sleep(SECOND * 60).await;
    assert_eq!((provider.count(), store.limits().await.unwrap()[0].put_off), (6, 594));

    bus.set_limit(&Limit::new("customer").rate(100, SECOND)).await.unwrap();
    assert!(time_until(|| provider.count() == 600).await < SECOND * 6);
    assert_eq!(most_within(&of(&provider.calls(), 1), SECOND).max(100), 100);
    bus.set_limit(&Limit::new("customer").concurrency(0)).await.unwrap();
    sleep(SECOND).await;
    bus.send(charge(600, 0, 1)).await.unwrap();
    sleep(SECOND * 60).await;
    assert_eq!(provider.count(), 600);
    bus.reset_limit("customer").await.unwrap();
    assert!(time_until(|| provider.count() == 601).await < SECOND);
    provider.assert_each_once(601);
    assert!(bus.reset_limit("nobody's").await.unwrap_err().is(faults::NOT_FOUND));
}

#[tokio::test(start_paused = true)]
async fn a_node_with_only_long_steps_keeps_no_stock_under_old_terms() {
    let free = || Limit::new("provider");
    // With four workers, the others are at hand as each step ends.
    for (limit, workers) in [(free(), 20), (free().rate(10, SECOND), 20), (free().concurrency(4), 4)] {
        let provider = Arc::<Provider>::default();
        let (node, _) = start_wired(provider.under(&limit).concurrency("pay", workers), &memory()).await;
        node.bus().send_all((0..4).map(|n| charge(n, n, 25_000))).await.unwrap();
        sleep(SECOND * 3).await;
        node.bus().set_limit(&Limit::new("provider").concurrency(0)).await.unwrap();
        sleep(SECOND).await;
        node.bus().send_all((4..12).map(|n| charge(n, n, 1))).await.unwrap();
        sleep(SECOND * 90).await;
        assert_eq!(provider.count(), 4, "{limit:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_with_only_long_steps_leaves_the_rate_to_others() {
    let (provider, limit, store) =
        (Arc::<Provider>::default(), Limit::new("provider").rate(10, SECOND), memory());
    let slow = App::new("slow").handle_with(provider.clone(), Provider::charge).limit::<Charge>(&limit);
    let busy = App::new("busy").handle_with(provider.clone(), Provider::checkout).limit::<Checkout>(&limit);
    let (slow, _busy) = (start_wired(slow, &store).await.0, start_wired(busy, &store).await);
    slow.bus().send_all((0..5).map(|n| charge(n, n, 25_000))).await.unwrap();
    sleep(SECOND * 3).await;
    slow.bus().send_all((5..105).map(|n| Checkout(Charge { n, customer: n, millis: 1 }))).await.unwrap();
    let took = time_until(|| provider.count() == 105).await;
    assert!(took < SECOND * 11, "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn a_higher_priority_goes_first_among_those_that_were_put_off() {
    let (provider, limit) = (Arc::<Provider>::default(), Limit::new("customer").rate(1, SECOND * 8));
    let (store, nodes) = three(|| provider.by_customer(&limit)).await;
    let mut sent = Vec::new();
    for (n, priority) in [(0, Priority::Normal), (2, Priority::Normal), (1, Priority::High)] {
        let all = (0..40).map(|who| charge(n, who, 1).priority(priority));
        sent.push(nodes[0].0.bus().send_all(all).await.unwrap()[0].id);
        sleep(SECOND).await;
    }
    // On a real clock, two that were due together would race.
    let timers = store.list(Shelf::Timers, &Filter::default(), 0, 999).await.unwrap();
    let due = |id| timers.iter().find(|timer| timer.message.id == id).unwrap().message.due;
    assert_eq!(due(sent[1]).since(due(sent[2])), SECOND / 10);
    time_until(|| provider.count() == 120).await;
    assert!((0..40).all(|customer| of(&provider.calls(), customer).is_sorted_by_key(|call| call.n)));
}

#[tokio::test(start_paused = true)]
async fn a_node_recalls_what_it_put_off_under_terms_that_have_changed() {
    let provider = Arc::<Provider>::default();
    let (store, nodes) = three(|| provider.by_customer(&Limit::new("customer").concurrency(0))).await;
    nodes[0].0.bus().send_all((0..90).map(|n| charge(n, n, 1))).await.unwrap();
    sleep(SECOND * 5).await;
    // Nobody hastens them, as when they are committed just after the change.
    store.set_limit("customer", Some(Default::default())).await.unwrap();
    assert!(time_until(|| provider.count() == 90).await < SECOND * 3);
}

#[tokio::test(start_paused = true)]
async fn lines_that_nobody_is_left_to_recall_move_again_once_a_node_is_evicted() {
    let provider = Arc::<Provider>::default();
    let (store, mut nodes) = three(|| provider.by_customer(&Limit::new("customer").concurrency(1))).await;
    let (dying, bus) = (nodes.remove(0).0, nodes[0].0.bus());
    store.control("pay", Control::Pause("charge".into())).await.unwrap();
    sleep(SECOND * 100).await;
    let member = |n| charge(n, 7, 1).group(["behind", "resumed", "paused"][n as usize / 10]);
    bus.send_all((0..30).map(member).chain([charge(30, 7, 1).seals("paused")])).await.unwrap();
    bus.group("paused").pause().await.unwrap();
    // As a node leaves them that dies just before its recalls.
    let address = Address { queue: "pay".into(), subscription: None, name: "charge".into() };
    let (node, lane) = (store.members().await.unwrap()[0].0, Lane::open(&address, Priority::Normal));
    let claim = vec![Claim { lanes: vec![Cursor { lane, from: Cursor::START }], limit: 30 }];
    let read = Read { node, since: None, follow: Vec::new(), claim, scan: Vec::new() };
    let of_limit = Line::of_limit("customer").0.of_gate(GateId::of_value("customer", None, "7"));
    let lines = [of_limit, Line::of_members("resumed"), Line::of_members("paused")];
    let put_off = |(n, message): (usize, Stored)| {
        (message.receipt(None), Outcome::PutOff { delay: SECOND * 3_000, line: lines[n / 10] })
    };
    let outcomes = store.read(&read).await.unwrap().messages.into_iter().enumerate().map(put_off).collect();
    store.commit(node, &[Effects { outcomes, ..Effects::default() }]).await.unwrap();
    store.control("pay", Control::Resume("charge".into())).await.unwrap();
    let waiting = async || store.list(Shelf::Timers, &Filter::default(), 0, 99).await.unwrap();
    let before = waiting().await;
    dying.crash().await;
    assert!(time_until(|| provider.count() == 20).await < SECOND * 120);
    let is_untouched = |entry: &Entry| before.iter().any(|old| old.message == entry.message);
    assert_eq!(waiting().await.iter().filter(|entry| is_untouched(entry)).count(), 11);
}

#[tokio::test(start_paused = true)]
async fn a_message_that_may_have_crashed_its_node_stays_a_suspect_while_it_waits() {
    let (provider, limit) = (Arc::<Provider>::default(), Limit::new("customer").rate(1, SECOND * 60));
    let store = memory();
    let (mut node, _) = start_wired(provider.by_customer(&limit), &store).await;
    node.bus().send(charge(0, 0, 10_000)).await.unwrap();
    for runs in 1.. {
        let has_died = || sighted(&node.bus().metrics(), faults::CRASHED_NODE) > 0;
        time_until(|| provider.count() == runs || node.bus().metrics().faults(faults::CRASHED_NODE) > 0)
            .await;
        if provider.count() < runs {
            assert!(has_died());
            break;
        }
        assert!(runs < 10);
        node.crash().await;
        node = start_wired(provider.by_customer(&limit), &store).await.0;
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_period_is_remembered_through_restarts_and_unused_permits_are_given_back() {
    let (provider, limit, store) =
        (Arc::<Provider>::default(), Limit::new("mail").rate(10, SECOND * 3_600), memory());
    for round in 0..6 {
        let (node, _) = start_wired(provider.under(&limit), &store).await;
        node.bus().send_all((0..3).map(|n| charge(round * 3 + n, 0, 1))).await.unwrap();
        sleep(SECOND / 4).await;
        node.shutdown().await.unwrap();
    }
    assert_eq!(provider.count(), 10);
    let _node = start_wired(provider.under(&limit).poll_interval(SECOND * 10), &store).await;
    assert!(time_until(|| provider.count() == 18).await > SECOND * 3_590);
}

#[tokio::test(start_paused = true)]
async fn a_limit_costs_no_call_for_each_message_and_none_when_idle() {
    let crossings = async |limit: Option<Limit>| {
        let (provider, store) = (Arc::<Provider>::default(), memory());
        let (node, wire) =
            start_wired(limit.map_or(provider.app(), |limit| provider.under(&limit)), &store).await;
        node.bus().send_all((0..5_000).map(|n| charge(n, n, 2))).await.unwrap();
        node.until_idle().await.unwrap();
        assert_eq!(store.depths().await.unwrap().iter().map(|depth| depth.ready).sum::<u64>(), 0);
        sleep(SECOND * 5).await;
        let busy = wire.crossings();
        sleep(SECOND * 60).await;
        (busy, wire.crossings() - busy)
    };
    let (plain, limited) =
        (crossings(None).await, crossings(Some(Limit::new("far").rate(1_000_000, SECOND))).await);
    assert!(limited.0 < plain.0 + 300 && limited.1 < plain.1 + 20, "{plain:?} and {limited:?}");
}

#[tokio::test(start_paused = true)]
async fn a_limit_holds_across_tenant_stores_and_a_value_is_one_tenants() {
    let (provider, estate) = (Arc::<Provider>::default(), Estate::new(4).await);
    let (whole, each) = (Limit::new("provider").concurrency(3), Limit::new("customer").concurrency(1));
    let _nodes = estate.cluster(2, || provider.under(&whole).limit_by(&each, |_: &Charge| "the same")).await;
    for tenant in 0..4 {
        estate.send(&format!("t{tenant}"), (0..100).map(|n| charge(tenant * 100 + n, tenant, 100))).await;
    }
    let took = time_until(|| provider.count() == 400).await;
    assert!(took < SECOND * 20, "{took:?}");
    let calls = provider.calls();
    assert_eq!([most_at_once(&calls), most_at_once(&of(&calls, 0))], [3, 1]);
}
