//! What every transport must do. To add one, give it a [`Rig`].

use postroad::Tenant;
use postroad_testkit::servers::Postgres;

use super::*;
use crate::engine::lab::sender;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Memory,
    Store,
    Http,
    RabbitMq,
    Nats,
    Redis,
    Mqtt,
    Kafka,
    Sqs,
    SqsFifo,
    Sns,
}

macro_rules! conformance {
    ($($way:ident)*: $tests:tt) => { $(conformance!(@one $way $tests);)* };
    (@one $way:ident [$($test:ident)*]) => {
        #[allow(non_snake_case)]
        mod $way {
            $(
                #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
                async fn $test() {
                    let Some(rig) = super::Rig::new(super::Way::$way) else { return };
                    super::patiently(super::$test(rig)).await;
                }
            )*
        }
    };
}

conformance!(Memory Store Http RabbitMq Nats Redis Mqtt Kafka Sqs SqsFifo Sns: [
    a_message_crosses_whole_once_and_in_key_order_and_is_answered
    an_outage_stops_no_node_and_costs_no_attempt
    what_cannot_cross_is_a_dead_letter_alone
    a_disabled_tenant_waits_in_order_and_holds_up_no_other
]);

struct Rig {
    way: Way,
    name: String,
    memory: MemoryQueue,
    broker: Option<&'static Broker>,
    /// Its clients go to the address that it gives them, and so past any proxy.
    kafka: Option<Mutex<Broker>>,
    store: Option<TestStore>,
    /// For a server of the listener's own.
    port: u16,
    proxy: Proxy,
}

impl Rig {
    fn new(way: Way) -> Option<Self> {
        let shared = |kind| Broker::shared(kind).map(Some);
        let broker = match way {
            Way::RabbitMq => shared(BrokerKind::RabbitMq)?,
            Way::Nats => shared(BrokerKind::Nats)?,
            Way::Redis => shared(BrokerKind::Redis)?,
            Way::Mqtt => shared(BrokerKind::Mqtt)?,
            Way::Sqs | Way::SqsFifo | Way::Sns => shared(BrokerKind::Aws)?,
            _ => None,
        };
        let kafka = if way == Way::Kafka { Some(Broker::start(BrokerKind::Kafka)?.into()) } else { None };
        let store = if way == Way::Store { Some(TestStore::new(Kind::Postgres)?) } else { None };
        let port = match (broker, &store) {
            (Some(broker), _) => broker.port(),
            (_, Some(_)) => Postgres::shared()?.port(),
            _ => postroad_testkit::servers::lasting_port(),
        };
        let (name, memory) = (fresh_name(), MemoryQueue::new("q"));
        Some(Self { way, name, memory, broker, kafka, store, port, proxy: Proxy::start(port) })
    }

    fn endpoint(&self, suffix: &str, listens: bool) -> Endpoint {
        let name = format!("{}{suffix}", self.name);
        let at = |name: &str| self.broker.unwrap().url_at(self.proxy.port(), name);
        let url = match self.way {
            Way::Memory => return self.memory.beside(name).into(),
            Way::Store => format!("{}&queue={name}", self.proxy.url(&self.store.as_ref().unwrap().url)),
            Way::Http => {
                format!("http://127.0.0.1:{}/in", if listens { self.port } else { self.proxy.port() })
            }
            Way::Kafka => self.kafka.as_ref().unwrap().lock().unwrap().url(&name),
            Way::SqsFifo => at(&format!("{name}.fifo")),
            Way::Sns if listens => format!("{}&topic={name}", at(&name)),
            Way::Sns => at(&name).replace("sqs:", "sns:"),
            _ => at(&name),
        };
        Endpoint::new(url).timeout(SECOND * if self.way == Way::Kafka { 5 } else { 30 })
    }

    fn to(&self) -> Endpoint {
        self.endpoint("", false)
    }

    fn from(&self) -> Endpoint {
        self.endpoint("", true)
    }

    fn set_down(&self, is_down: bool) {
        self.memory.set_down(is_down);
        self.proxy.refuse(is_down);
        is_down.then(|| self.proxy.cut());
        if let Some(mut kafka) = self.kafka.as_ref().map(|kafka| kafka.lock().unwrap()) {
            if is_down { kafka.kill() } else { kafka.revive() }
        }
    }

    #[track_caller]
    fn check_order(&self, far: &Far) {
        (!matches!(self.way, Way::Sqs | Way::Sns)).then(|| far.is_in_key_order());
    }
}

async fn a_message_crosses_whole_once_and_in_key_order_and_is_answered(rig: Rig) {
    let (far, asks) = (Far::new(), !matches!(rig.way, Way::Http | Way::Sns | Way::Store));
    let (listening, relay) = (far.listen(rig.from()).await, Relay::queue("out", rig.to()));
    let relay = if asks { relay.replies(rig.endpoint("-replies", true)) } else { relay };
    let node = App::new("near").relay(relay).start("memory://").await.unwrap();

    let odd = "ünï cödé\r\n%41: \"x\"";
    let first = node.bus().send(note(odd, 0).tenant(odd).header("Größe", odd)).await.unwrap().id;
    node.bus().send_all(notes(1..80).chain([padded("", 80, 100_000)])).await.unwrap();
    far.has(0..=80).await;
    rig.check_order(&far);
    let seen = |n| far.seen().into_iter().find(|seen| seen.note.1 == n).unwrap();
    let Seen { key, tenant, header, conversation, .. } = seen(0);
    assert_eq!(([key, tenant, header], conversation), ([odd; 3].map(|it| Some(it.into())), first));
    assert_eq!((seen(80).key, seen(80).note.2.len()), (None, 100_000));

    if asks {
        assert_eq!(node.bus().request::<u32>(note("", 100), AGES).await.unwrap(), 200);
        let failed = node.bus().request::<u32>(note("", 666), AGES).await.unwrap_err();
        assert!(failed.is(faults::REQUEST_FAILED) && failed.message().contains("unlucky"), "{failed}");
    }
    listening.until_drained().await.unwrap();
    node.until_idle().await.unwrap();
    assert!(
        metric(&node, "transport_sent_total") >= 81 && metric(&listening, "transport_received_total") >= 81
    );
    assert_eq!(far.numbers().len(), 81 + usize::from(asks));
}

async fn an_outage_stops_no_node_and_costs_no_attempt(rig: Rig) {
    let (far, other) = (Far::new(), MemoryQueue::new("other"));
    rig.set_down(true);
    let listening = far.listen(rig.from()).await;
    let app =
        near(rig.to()).default_policy(Policy::new().attempts(1)).relay(Relay::queue("other", other.clone()));
    let node = app.start("memory://").await.unwrap();
    for round in 0..2 {
        node.bus().send_all(notes(round * 30..round * 30 + 30)).await.unwrap();
        is_held_up(&node, "the relay of \"out\"").await;
        node.bus().send(note("", 0).queue("other")).await.unwrap();
        eventually("the other relay goes on", async || other.frames().len() > round as usize).await;
        assert!(
            node.bus().health().await.ready
                && sighted(&node.bus().metrics(), faults::TRANSPORT_UNAVAILABLE) > 0
        );
        assert_eq!(metric(&node, "transports_down"), 1);
        rig.set_down(false);
        far.has(0..round * 30 + 30).await;
        node.until_idle().await.unwrap();
        is_well(&node).await;
        listening.until_drained().await.unwrap();
        rig.set_down(round == 0);
    }
    rig.check_order(&far);
    assert!(dead(node.bus()).await.is_empty());
}

async fn what_cannot_cross_is_a_dead_letter_alone(rig: Rig) {
    let far = Far::new();
    let (listening, node) = (far.listen(rig.from()).await, relay(rig.to()).await);
    let has_limit = !matches!(rig.way, Way::Memory | Way::Store | Way::Http);
    if has_limit {
        node.bus()
            .send_all(notes(0..5).chain([padded("", 99, 1_100_000)]).chain(notes(5..10)))
            .await
            .unwrap();
    } else {
        node.bus().send_all(notes(0..10)).await.unwrap();
    }
    far.has(0..10).await;
    node.until_idle().await.unwrap();
    let refused = Vec::from_iter(has_limit.then(|| vec![faults::RELAY_REFUSED.id()]));
    assert_eq!(dead_faults(node.bus()).await, refused);

    if let Some(store) = &rig.store {
        let garbled = Outgoing::raw("note", "application/json", *b"\xff{\0").queue(&rig.name);
        sender(store)
            .await
            .send_all([garbled, note("a", 10).queue(&rig.name), note("a", 11).queue(&rig.name)])
            .await
            .unwrap();
    } else {
        let mut garbled = raw(Some("garbled"), "a", 0);
        garbled.body = b"\xff{\0".into();
        publish(
            &rig.to(),
            &[garbled, raw(Some("twice"), "a", 10), raw(Some("twice"), "a", 10), raw(None, "a", 11)],
        )
        .await;
    }
    far.has(0..12).await;
    listening.until_drained().await.unwrap();
    let [letter] = &dead(listening.bus()).await[..] else { panic!("one dead letter") };
    assert_eq!(letter.message.payload.as_ref().unwrap().body, b"\xff{\0");
    assert_eq!((errors(letter)[0].fault, far.numbers().len()), (faults::UNDECODABLE.id(), 12));
}

async fn a_disabled_tenant_waits_in_order_and_holds_up_no_other(rig: Rig) {
    let far = Far::new();
    let app = far.app().listen(Listener::new("in", rig.from())).heartbeat(SECOND / 10, SECOND * 60);
    let (listening, node) = (app.start("memory://").await.unwrap(), relay(rig.to()).await);
    for tenant in ["asleep", "awake"] {
        listening.bus().add_tenant(Tenant::new(tenant)).await.unwrap();
    }
    listening.bus().disable_tenant("asleep").await.unwrap();
    node.bus().send_all(notes(20..30).map(|it| it.tenant("asleep"))).await.unwrap();
    node.bus().send_all(notes(0..20).map(|it| it.tenant("awake"))).await.unwrap();
    far.has(0..20).await;
    if !matches!(rig.way, Way::Kafka | Way::Mqtt | Way::Nats) {
        eventually("some are put back", async || metric(&listening, "transport_put_back_total") > 0).await;
    }
    listening.bus().enable_tenant("asleep").await.unwrap();
    node.bus().send_all(notes(30..40).map(|it| it.tenant("asleep"))).await.unwrap();
    far.has(0..40).await;
    listening.until_drained().await.unwrap();
    rig.check_order(&far);
    assert_eq!((far.numbers().len(), dead(node.bus()).await.len()), (40, 0));
}
