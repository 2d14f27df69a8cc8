//! Half an hour of mixed load on three nodes, after which nothing may still be growing. `scripts/soak` runs it.
//!
//! The store's clock leaps half a day at each sample, so that all that is kept for a time goes, on default settings.

use std::time::Duration;

use postroad::{
    App, Append, Bus, Failure, Flow, Keyring, Limit, Listener, Lookup, Message, Outgoing, Relay, Result,
    Saga, Step, StoreOptions, Turn, View, Workflow,
};
use postroad_testkit::eventually;
use postroad_testkit::servers::{Broker, BrokerKind, Postgres};
use serde::{Deserialize, Serialize};

use crate::databases::shop::Db;
use crate::engine::lab::DAY;

const SAMPLE: Duration = Duration::from_secs(10);
const ROUNDS_A_SAMPLE: u64 = 40;
/// Streams and subjects are kept for good, so these come again.
const PEOPLE: u64 = 200;
/// Each with how far it may rise from the second third of the run to the last.
const MEASURES: [(&str, u64); 5] =
    [("KiB of memory", 1_024), ("connections", 4), ("tasks", 10), ("rows", 500), ("KiB of tables", 512)];

#[derive(Serialize, Deserialize, Message)]
#[message(name = "work", queue = "work")]
struct Work(u64, String);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "done")]
struct Done(u64);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "order")]
struct Order(u64);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "opened")]
struct Opened(u64);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "abroad", queue = "abroad")]
struct Abroad(u64);

async fn work(Work(n, _): Work, step: &mut Step) -> Result<u64> {
    if n % 3 == 0 {
        sqlx::query("select 1").execute(step.tx::<sqlx::Postgres>().await?).await?;
    }
    step.publish(Done(n));
    if n % 20 == 0 && step.delivery().attempt() == 1 { Err(Failure::retry("once")) } else { Ok(n) }
}

async fn order(Order(n): Order, flow: Flow) -> Result {
    flow.call(Work(n, String::new())).await?;
    flow.sleep(Duration::from_secs(1)).await;
    Ok(())
}

fn opened(_: &mut (), Opened(n): Opened, turn: &mut Turn) -> Result {
    turn.set_timer("end", Duration::from_secs(1), Done(n));
    Ok(())
}

fn closed(_: &mut (), _: Done, turn: &mut Turn) -> Result {
    turn.complete();
    Ok(())
}

async fn arrived(Abroad(n): Abroad, step: &mut Step) -> Result {
    step.append(Append::to(format!("person-{}", n % PEOPLE)).event(Done(n))).await?;
    Ok(())
}

fn app(broker: &str) -> App {
    let saga = Saga::new("case").start(opened, |Opened(n), _| Lookup::from(n.to_string())).on_own(closed);
    App::new("soak")
        .handle(work)
        .subscribe("batch", |_: Vec<Done>, _: &mut Step| async { Ok(()) })
        .workflow(Workflow::new("order", order))
        .saga(saga)
        .view(View::new("count").on(|count: &mut u64, _: &Done, _| *count += 1))
        .relay(Relay::queue("outbound", broker))
        .listen(Listener::new("inbound", broker).queue("abroad"))
        .handle(arrived)
        .limit_by(&Limit::new("each").concurrency(2), |Work(n, _): &Work| n / 50)
}

/// No key, id, tenant, group or instance ever comes again.
async fn send(bus: &Bus, round: u64) {
    let (name, work) = (round.to_string(), |n, bytes| Outgoing::new(&Work(round * 7 + n, "x".repeat(bytes))));
    let messages = [
        work(0, 10).id(&name).keep_result(DAY).encrypt(format!("person-{}", round % PEOPLE)),
        work(1, 10).key(&name).tenant(&name),
        work(2, 6_000).delay(Duration::from_secs(2)),
        work(3, 10).unique(&name),
        work(4, 10).group(&name),
        work(5, 10).seals(&name),
        work(6, 10).delay(DAY).expires_after(DAY / 4),
        Outgoing::new(&Order(round)).to("soak/order", name.clone()),
        Outgoing::new(&Opened(round)).queue("soak/case"),
        Outgoing::new(&Abroad(round)).key(&name).queue("outbound"),
    ];
    bus.send_all(messages).await.unwrap();
}

async fn measure(db: &Db) -> [u64; 5] {
    let memory = super::own_kibibytes();
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let connections =
        db.number("select count(*) from pg_stat_activity where application_name ^@ 'postroad:'").await;
    // Events are kept for good.
    let tables = "from pg_stat_user_tables where schemaname = 'postroad' and relname <> 'events'";
    let rows = db.number(&format!("select sum(n_live_tup)::bigint {tables}")).await;
    let size = db.number(&format!("select sum(pg_total_relation_size(relid))::bigint / 1024 {tables}")).await;
    [memory, connections as u64, tasks as u64, rows as u64, size as u64]
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "it takes half an hour"]
async fn memory_connections_tasks_and_tables_level_off() {
    let (server, broker) = (Postgres::start().unwrap(), Broker::start(BrokerKind::Nats).unwrap());
    let (db, mut nodes, mut samples) = (Db::existing(&server.database()), Vec::new(), Vec::new());
    let options = StoreOptions::new(&db.url).keyring(Keyring::in_memory());
    for _ in 0..3 {
        nodes.push(app(&broker.url("soak")).start(options.clone()).await.unwrap());
    }
    let bus = Bus::connect(options).await.unwrap();
    let mut ticks = tokio::time::interval(SAMPLE / ROUNDS_A_SAMPLE as u32);
    for sample in 0..180 {
        for round in 0..ROUNDS_A_SAMPLE {
            ticks.tick().await;
            send(&bus, sample * ROUNDS_A_SAMPLE + round).await;
        }
        samples.push(measure(&db).await);
        println!("{sample} {:?}", samples.last().unwrap());
        bus.store().shift_clock((DAY.as_micros() as u64 / 2 * (sample + 1)) as i64).await.unwrap();
    }
    assert_eq!(db.number("select count(*) from postroad.dead_letters").await, 0);
    let counted =
        "select coalesce(sum(body::bigint), 0)::bigint from postroad.documents where folder like 'view %'";
    eventually("all has crossed the broker", async || {
        db.number(counted).await as u64 == 180 * ROUNDS_A_SAMPLE
    })
    .await;
    let mut growing = Vec::new();
    for (index, (what, slack)) in MEASURES.into_iter().enumerate() {
        let [first, second, last] =
            [0, 60, 120].map(|from| samples[from..from + 60].iter().map(|it| it[index]).sum::<u64>() / 60);
        println!("{what}: {first}, {second}, {last}");
        growing.extend((last > second + slack).then_some(what));
    }
    assert!(growing.is_empty(), "{growing:?}");
}
