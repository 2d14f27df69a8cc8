//! What can go wrong on each real broker.

use postroad::Tenant;
use postroad::transport::Settlement;

use super::*;
use BrokerKind::*;

macro_rules! on_brokers {
    ($($test:ident: $($kind:ident)*;)*) => {$(
        mod $test {
            $(
                #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
                #[allow(non_snake_case)]
                async fn $kind() {
                    let Some(broker) = super::Broker::shared(super::$kind) else { return };
                    super::patiently(super::$test(broker, &super::fresh_name())).await;
                }
            )*
        }
    )*};
}

on_brokers! {
    tls_and_a_login_work_and_a_wrong_password_is_not_shown: RabbitMq Nats Redis Mqtt;
    topology_that_is_only_checked_is_waited_for: RabbitMq Nats Redis Aws;
    a_publish_that_the_broker_never_gets_stays_in_the_store: RabbitMq Nats Redis Mqtt Aws;
    a_lost_confirmation_is_a_duplicate: RabbitMq Nats Redis Mqtt Aws;
    a_long_header_or_id_costs_at_most_its_message: RabbitMq Nats Redis Mqtt Kafka Aws;
    what_a_listener_has_not_acknowledged_comes_again_in_order: RabbitMq Nats Redis Mqtt;
    an_exchange_that_routes_nowhere_has_not_delivered: RabbitMq;
    consuming_resumes_when_the_queue_is_deleted: RabbitMq Nats Redis Aws;
    one_id_reaches_two_subjects_of_a_stream_and_can_be_sent_again: Nats;
    a_message_goes_back_more_often_than_its_queue_would_deliver_it: RabbitMq;
    a_backlog_that_keeps_going_back_holds_up_no_other_tenant: Redis;
    what_a_lost_read_has_taken_comes_again: Redis;
    a_reply_to_a_subject_with_no_stream_fails_alone: Nats;
    a_topic_with_no_subscription_is_waited_for_and_one_id_reaches_two_queues: Aws;
    a_wildcard_that_no_one_stream_covers_is_refused: Nats;
    shutdown_ends_though_the_broker_has_gone_silent: RabbitMq Nats Redis Mqtt Aws;
    idleness_is_no_fault: RabbitMq Nats Redis Mqtt Kafka Aws;
    a_queue_that_redrives_gets_nothing_back: Aws;
    a_fifo_queue_takes_one_id_twice_and_gives_again_what_a_lost_read_has_taken: Aws;
    the_clients_of_webhooks_and_of_aws_verify_their_server: Redis;
}

async fn tls_and_a_login_work_and_a_wrong_password_is_not_shown(broker: &Broker, name: &str) {
    let (far, url) = (Far::new(), broker.tls_url(name));
    let (_far, node) = (far.listen(&url).await, relay(&url).await);
    node.bus().send_all(notes(0..3)).await.unwrap();
    far.has(0..3).await;
    let unverified = url.split('&').filter(|part| !part.starts_with("ca=")).collect::<Vec<_>>().join("&");
    for (url, words) in [(url.replace("s3cret", "s3cre7"), ""), (unverified, "ertificate")] {
        let node = relay(url).await;
        is_held_up(&node, words).await;
        assert!(!format!("{:?}", node.bus().health().await).contains("s3cre"));
    }
}

async fn topology_that_is_only_checked_is_waited_for(broker: &Broker, name: &str) {
    let (far, checked) = (Far::new(), Endpoint::new(broker.url(name)).declare(false));
    let (listening, node) = (far.listen(checked.clone()).await, relay(checked).await);
    node.bus().send_all(notes(0..3)).await.unwrap();
    is_held_up(&node, "let Postroad declare it").await;
    is_held_up(&listening, "let Postroad declare it").await;
    drop(
        Endpoint::new(broker.url(name))
            .transport(true)
            .unwrap()
            .receiver(&Terms::new("far/in"))
            .await
            .unwrap(),
    );
    far.has(0..3).await;
}

async fn breaking(broker: &Broker, name: &str, harm: impl Fn(&Proxy)) {
    let (far, proxy) = (Far::new(), Proxy::start(broker.port()));
    let (listening, node) =
        (far.listen(broker.url(name)).await, relay(broker.url_at(proxy.port(), name)).await);
    listening.until_drained().await.unwrap();
    harm(&proxy);
    node.bus().send_all([note("needle", 0), note("needle", 1)]).await.unwrap();
    node.until_idle().await.unwrap();
    listening.until_drained().await.unwrap();
    far.has(0..2).await;
    assert_eq!((proxy.tripped(), dead(node.bus()).await.len()), (1, 0));
}

async fn a_publish_that_the_broker_never_gets_stays_in_the_store(broker: &Broker, name: &str) {
    breaking(broker, name, |proxy| proxy.lose_request(b"needle")).await;
}

async fn a_lost_confirmation_is_a_duplicate(broker: &Broker, name: &str) {
    breaking(broker, name, |proxy| proxy.lose_answer_to(b"needle")).await;
}

async fn a_long_header_or_id_costs_at_most_its_message(broker: &Broker, name: &str) {
    let (far, endpoint) = (Far::new(), Endpoint::new(broker.url(name)).format(Format::json()));
    let app = far.app().listen(Listener::new("in", endpoint.clone()).default_type("note"));
    let (listening, node) = (app.start("memory://").await.unwrap(), relay(endpoint).await);
    let odd = [
        note("", 0).header("long", "é".repeat(32_000)),
        note("", 1).header("n".repeat(9_000), "x"),
        note("", 2).header("a b:", "\r\n\0\u{ffff}"),
        note(&"é".repeat(500), 3).id("i".repeat(1_000)),
    ];
    node.bus().send_all(odd.into_iter().chain(notes(4..10))).await.unwrap();
    node.until_idle().await.unwrap();
    listening.until_drained().await.unwrap();
    let refused = dead_faults(node.bus()).await;
    assert!(refused.iter().all(|faults| *faults == [faults::RELAY_REFUSED.id()]));
    assert!(
        (3..10).all(|n| far.numbers().contains(&n)) && far.numbers().len() + refused.len() == 10,
        "{:?}",
        far.numbers()
    );
}

async fn what_a_listener_has_not_acknowledged_comes_again_in_order(broker: &Broker, name: &str) {
    let (far, endpoint) = (Far::new(), Endpoint::new(broker.url(name)));
    let mut doomed = endpoint.transport(true).unwrap().receiver(&Terms::new("far/in")).await.unwrap();
    let node = relay(endpoint.clone()).await;
    node.bus().send_all(notes(0..30)).await.unwrap();
    while doomed.receive(5, SECOND).await.unwrap().is_empty() {}
    drop(doomed);
    let _far = far.listen(endpoint).await;
    far.has(0..30).await;
    far.is_in_key_order();
}

async fn an_exchange_that_routes_nowhere_has_not_delivered(broker: &Broker, name: &str) {
    let (far, bound) = (Far::new(), format!("{}&exchange={name}", broker.url(name)));
    let node = near(bound.replace(&format!("queue={name}&"), "")).default_policy(eager().attempts(2));
    let node = node.start("memory://").await.unwrap();
    node.bus().send(note("", 1)).await.unwrap();
    node.until_idle().await.unwrap();
    assert_eq!(dead_faults(node.bus()).await, [[faults::RELAY_FAILED.id(); 2]]);
    let listening = far.listen(bound).await;
    listening.until_drained().await.unwrap();
    replay(node.bus()).await;
    far.has([1]).await;
}

async fn consuming_resumes_when_the_queue_is_deleted(broker: &Broker, name: &str) {
    let (far, url) = (Far::new(), broker.url(name));
    let (listening, node) = (far.listen(&url).await, relay(&url).await);
    node.bus().send(note("k", 0)).await.unwrap();
    far.has([0]).await;
    listening.until_drained().await.unwrap();
    match &url[..4] {
        "amqp" => _ = broker.control(&format!("delete_queue {name}")),
        "nats" => {
            _ = foreign::nats(
                broker,
                &format!("PUB $JS.API.STREAM.DELETE.{name} answer 0\r\n\r\n"),
                "success",
            )
            .await
        }
        "sqs:" => foreign::boto(broker, &format!("sqs.delete_queue(QueueUrl=url('{name}'))")),
        _ => _ = foreign::redis_cli(broker, &["DEL", name]),
    }
    node.bus().send(note("k", 1)).await.unwrap();
    far.has(0..2).await;
}

async fn one_id_reaches_two_subjects_of_a_stream_and_can_be_sent_again(broker: &Broker, name: &str) {
    let (far, at) = (Far::new(), |subject| format!("{}.{subject}&stream={name}", broker.url(name)));
    let listening = far.listen(at("*")).await;
    listening.until_drained().await.unwrap();
    let app = App::new("near").relay(Relay::subscription("a", ["note"], at("a"))).relay(Relay::subscription(
        "b",
        ["note"],
        at("b"),
    ));
    let node = app.start("memory://").await.unwrap();
    node.bus().publish(Note(None, 1, String::new())).await.unwrap();
    far.has([1, 1]).await;
    publish(&at("a").into(), &[raw(Some("x"), "k", 2), raw(Some("x"), "k", 2)]).await;
    listening.until_drained().await.unwrap();
    assert_eq!(metric(&listening, "transport_received_total"), 4);
}

/// A listener that has the tenants `asleep`, which is disabled, and `awake`.
async fn half_asleep(far: &Arc<Far>, url: &str) -> Node {
    let listening = far.listen(url).await;
    for tenant in ["asleep", "awake"] {
        listening.bus().add_tenant(Tenant::new(tenant)).await.unwrap();
    }
    listening.bus().disable_tenant("asleep").await.unwrap();
    listening
}

async fn a_message_goes_back_more_often_than_its_queue_would_deliver_it(broker: &Broker, name: &str) {
    broker.control(&format!(r#"set_policy {name} ^{name}$ {{"delivery-limit":1}}"#));
    let far = Far::new();
    let (listening, node) = (half_asleep(&far, &broker.url(name)).await, relay(broker.url(name)).await);
    node.bus().send(note("", 1).tenant("asleep")).await.unwrap();
    eventually("it has gone back", async || metric(&listening, "transport_put_back_total") >= 3).await;
    listening.bus().enable_tenant("asleep").await.unwrap();
    far.has([1]).await;
}

async fn a_backlog_that_keeps_going_back_holds_up_no_other_tenant(broker: &Broker, name: &str) {
    let node = relay(broker.url(name)).await;
    let mut receiver = Endpoint::new(broker.url(name))
        .transport(true)
        .unwrap()
        .receiver(&Terms::new("far/in"))
        .await
        .unwrap();
    node.bus().send_all((0..3).map(|n| note("", n))).await.unwrap();
    node.until_idle().await.unwrap();
    // It is so slow that some are always due again.
    let mut seen = Vec::new();
    while !seen.contains(&2) {
        seen.extend(receiver.receive(1, SECOND).await.unwrap().iter().map(number));
        receiver.settle(&[Settlement::PutBack]).await.unwrap();
        let has_idled = format!("XPENDING {name} far_in IDLE 2000 - + 1 postroad-later");
        let is_due = || {
            foreign::redis_cli(broker, &Vec::from_iter(has_idled.split(' ')))
                .is_none_or(|it| it.contains("later"))
        };
        eventually("one is due", async || seen.contains(&2) || is_due()).await;
    }
    assert_eq!(seen, [0, 0, 1, 0, 2]);
}

async fn what_a_lost_read_has_taken_comes_again(broker: &Broker, name: &str) {
    let (far, proxy, node) = (Far::new(), Proxy::start(broker.port()), relay(broker.url(name)).await);
    node.bus().send_all(notes(0..30)).await.unwrap();
    node.until_idle().await.unwrap();
    proxy.lose_answer_to(b"BLOCK");
    let _far = far.listen(broker.url_at(proxy.port(), name)).await;
    far.has(0..30).await;
    far.is_in_key_order();
    assert_eq!(proxy.tripped(), 1);
}

async fn a_reply_to_a_subject_with_no_stream_fails_alone(broker: &Broker, name: &str) {
    let transport = Endpoint::new(broker.url(name)).transport(false).unwrap();
    let (sender, mut reply) = (transport.sender(&Terms::new("far")).await.unwrap(), raw(None, "k", 1));
    reply.address = Some(format!("{name}-deaf"));
    let _deaf = foreign::nats(broker, format!("SUB {name}-deaf 2\r\nPING\r\n"), "PONG").await;
    let failed = Trouble::failed(format!("no stream answers for its caller's subject \"{name}-deaf\""));
    assert_eq!(sender.send(&[&reply, &raw(None, "l", 2)]).await, [Err(failed), Ok(None)]);
}

async fn a_topic_with_no_subscription_is_waited_for_and_one_id_reaches_two_queues(
    broker: &Broker,
    name: &str,
) {
    let (far, topic) = (Far::new(), format!("{name}.fifo"));
    let at = |queue: &str| format!("{}&topic={topic}", broker.url(&format!("{name}{queue}.fifo")));
    let node = relay(broker.url(&topic).replace("sqs:", "sns:")).await;
    node.bus().send(note("k", 1)).await.unwrap();
    is_held_up(&node, "no subscription").await;
    let _first = far.listen(at("a")).await;
    far.has([1]).await;
    node.until_idle().await.unwrap();
    let other = Far::new();
    let second = other.listen(at("b")).await;
    second.until_drained().await.unwrap();
    node.bus().send(note("k", 2)).await.unwrap();
    far.has([1, 2]).await;
    eventually("both have it", async || other.numbers().contains(&2)).await;
}

async fn a_wildcard_that_no_one_stream_covers_is_refused(broker: &Broker, name: &str) {
    let (far, at) = (Far::new(), |subject: &str| format!("{}.{subject}", broker.url(name)));
    let mut marked = raw(None, "k", 1);
    marked.body.splice(..0, "\u{feff}".bytes());
    publish(&at(&format!("eu&stream={name}")).into(), &[marked]).await;
    is_held_up(&far.listen(at("*")).await, "only part of").await;
    let app = App::new("far").listen(Listener::new("in", at(&format!("*&stream={name}"))));
    let listening = app.start("memory://").await.unwrap();
    listening.until_drained().await.unwrap();
    let shelf = postroad_core::store::Shelf::Queued;
    let waiting = listening.bus().store().list(shelf, &Default::default(), 0, 1).await.unwrap();
    let payload = waiting[0].message.payload.as_ref().unwrap();
    assert!(
        payload.meta.as_ref().unwrap().contains(&format!("{name}.eu")) && payload.body == br#"["k",1,""]"#,
        "{payload:?}"
    );
}

async fn idleness_is_no_fault(broker: &Broker, name: &str) {
    let listening = Far::new().listen(broker.url(name)).await;
    // Each round is a read that waits its whole time.
    listening.until_drained().await.unwrap();
    assert_eq!(listening.bus().metrics().faults(faults::TRANSPORT_UNAVAILABLE), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_counts_as_sent_while_rabbitmq_blocks_publishers() {
    let Some(broker) = Broker::start(RabbitMq) else { return };
    let (far, endpoint) = (Far::new(), Endpoint::new(broker.url("q")).timeout(SECOND * 3));
    let (_far, node) = (far.listen(endpoint.clone()).await, relay(endpoint).await);
    node.bus().send(note("k", 0)).await.unwrap();
    node.until_idle().await.unwrap();
    broker.control("set_vm_memory_high_watermark 0");
    node.bus().send_all((1..9).map(|n| note("k", n))).await.unwrap();
    is_held_up(&node, "").await;
    assert_eq!(metric(&node, "transport_sent_total"), 1);
    broker.control("set_vm_memory_high_watermark 0.4");
    far.has(0..9).await;
    far.is_in_key_order();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn redis_gets_nothing_while_it_would_lose_that_at_a_restart_and_then_keeps_it() {
    let Some(mut broker) = Broker::start(BrokerKind::Redis) else { return };
    let ask =
        |broker: &Broker, words: &str| super::foreign::redis_cli(broker, &Vec::from_iter(words.split(' ')));
    let Some(_) = ask(&broker, "acl setuser default -@all") else { return };
    let node = relay(broker.url("kept")).await;
    is_held_up(&node, "user default off ~* +@all").await;

    ask(&broker, "acl setuser default +@all");
    is_well(&node).await;
    publish(&broker.url("kept").into(), &[Frame::new("1"), Frame::new("2")]).await;
    tokio::task::block_in_place(|| (broker.kill(), broker.revive()));
    assert_eq!(ask(&broker, "xlen kept").unwrap().trim(), "2");
}

async fn shutdown_ends_though_the_broker_has_gone_silent(broker: &Broker, name: &str) {
    let (far, proxy) = (Far::new(), Proxy::start(broker.port()));
    // Longer than the test's patience, so that only the drain's deadline can end it.
    let endpoint = Endpoint::new(broker.url_at(proxy.port(), name)).timeout(AGES);
    let app = far.app().relay(Relay::queue("out", endpoint.clone())).listen(Listener::new("in", endpoint));
    let node = app.drain_timeout(SECOND).start("memory://").await.unwrap();
    node.until_drained().await.unwrap();
    node.bus().send(note("k", 0)).await.unwrap();
    far.has([0]).await;
    proxy.refuse(true);
    proxy.silence();
    node.shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn what_kafkas_client_has_only_buffered_is_not_sent_and_holds_up_no_shutdown() {
    let Some(mut broker) = Broker::start(Kafka) else { return };
    let (far, endpoint) = (Far::new(), Endpoint::new(broker.url("q")).timeout(AGES));
    let app = far.app().relay(Relay::queue("out", endpoint.clone())).listen(Listener::new("in", endpoint));
    let store = TestStore::new(Kind::Sqlite).unwrap();
    let node = app.drain_timeout(SECOND).start(&store.url).await.unwrap();
    node.bus().send(note("k", 0)).await.unwrap();
    far.has([0]).await;
    patiently(node.until_idle()).await.unwrap();
    broker.kill();
    node.bus().send(note("", 1)).await.unwrap();
    eventually("the relay has it", async || depth(node.bus(), "out").await.claimed == 1).await;
    patiently(node.shutdown()).await.unwrap();
    assert_eq!(depth(&Bus::connect(&store.url).await.unwrap(), "out").await.ready, 1);
}

async fn a_queue_that_redrives_gets_nothing_back(broker: &Broker, name: &str) {
    foreign::boto(
        broker,
        &format!(
            "dead = sqs.get_queue_attributes(QueueUrl=sqs.create_queue(QueueName='{name}-dead')['QueueUrl'], AttributeNames=['QueueArn'])
policy = json.dumps(dict(deadLetterTargetArn=dead['Attributes']['QueueArn'], maxReceiveCount=1))
sqs.create_queue(QueueName='{name}', Attributes=dict(RedrivePolicy=policy))"
        ),
    );
    let far = Far::new();
    let (listening, node) = (half_asleep(&far, &broker.url(name)).await, relay(broker.url(name)).await);
    node.bus().send(note("", 1).tenant("asleep")).await.unwrap();
    eventually("it is stored", async || metric(&listening, "transport_received_total") == 1).await;
    assert_eq!((metric(&listening, "transport_put_back_total"), far.numbers()), (0, vec![]));
    listening.bus().enable_tenant("asleep").await.unwrap();
    far.has([1]).await;
}

async fn a_fifo_queue_takes_one_id_twice_and_gives_again_what_a_lost_read_has_taken(
    broker: &Broker,
    name: &str,
) {
    let (far, proxy, name) = (Far::new(), Proxy::start(broker.port()), &format!("{name}.fifo"));
    publish(
        &broker.url(name).into(),
        &[raw(Some("x"), "k", 1), raw(Some("x"), "k", 1), raw(Some("y"), "k", 2)],
    )
    .await;
    foreign::boto(
        broker,
        &format!("sqs.set_queue_attributes(QueueUrl=url('{name}'), Attributes=dict(VisibilityTimeout='5'))"),
    );
    proxy.lose_answer_to(b"ReceiveMessage");
    let listening = far.listen(broker.url_at(proxy.port(), name)).await;
    far.has([1, 2]).await;
    listening.until_drained().await.unwrap();
    assert!(proxy.tripped() == 1 && metric(&listening, "transport_received_total") >= 3);
}

/// Any server will do whose certificate nobody vouches for.
async fn the_clients_of_webhooks_and_of_aws_verify_their_server(broker: &Broker, name: &str) {
    let port = url::Url::parse(&broker.tls_url(name)).unwrap().port().unwrap();
    let server = format!("https://127.0.0.1:{port}");
    for url in [format!("sqs://id:key@{name}?region=us-east-1&endpoint={server}"), server] {
        let node = relay(url).await;
        node.bus().send(note("", 1)).await.unwrap();
        is_held_up(&node, "ertificate").await;
    }
}
