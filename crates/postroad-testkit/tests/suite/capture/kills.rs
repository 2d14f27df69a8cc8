//! The command under load, killed again and again.

use std::collections::BTreeMap;
use std::process::Stdio;

use super::*;
use crate::commands::programs::{command, postroad};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn under_pgbench_with_kills_tables_rebuilt_from_the_changes_equal_their_source() {
    let Some(mut rig) = Rig::new(Postgres::start(), Kind::Postgres).await else { return };
    // The store is in the source's database, so the capture's own writes are in the log that it reads.
    rig.store.url.clone_from(&rig.url);
    rig.bus = sender(&rig.store).await;
    assert!(rig.server.tool("pgbench").args(["-i", "-q", &rig.url]).output().unwrap().status.success());
    rig.sql("delete from pgbench_accounts where aid % 40 <> 0; alter table pgbench_history add id serial primary key");
    let tables = [
        ("pgbench_accounts", "aid", "abalance"),
        ("pgbench_tellers", "tid", "tbalance"),
        ("pgbench_history", "id", "delta"),
    ];
    let mut load = tokio::process::Command::from(rig.server.tool("pgbench"));
    let mut load = load
        .args(["-n", "-c", "3", "-R", "200", "-T", "3600", &rig.url])
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();

    let named = String::from_iter(tables.map(|(table, ..)| format!(" --table public.{table}")));
    let words = format!("capture --source {} --queue q --snapshot --table t{named}", rig.url);
    let (start, mut random) =
        (|| command(&rig.store, &words).stderr(Stdio::null()).spawn().unwrap(), fastrand::Rng::with_seed(9));
    let count = async || depth(&rig.bus, "q").await.ready;
    let has_begun = async || {
        rig.bus.projection("capture/q").status().await.unwrap().state == postroad::ProjectionState::Current
    };
    // The first comes as soon as the snapshot has begun.
    for more in [1].into_iter().chain((0..6).map(|_| random.u64(50..400))) {
        let (mut capture, before) = (start(), count().await);
        eventually("it has sent some", async || {
            count().await >= before + more && (more == 1 || has_begun().await)
        })
        .await;
        assert_eq!(capture.try_wait().unwrap(), None, "it ended by itself");
        capture.kill().await.unwrap();
    }
    let _capture = start();
    load.kill().await.unwrap();
    eventually("the load has ended", async || {
        rig.sql("select count(*) from pg_stat_activity where application_name = 'pgbench'") == "0"
    })
    .await;
    rig.sql("insert into t values (1)");
    eventually("all is sent", async || {
        rig.sql("select count(*) from postroad.messages where key = 'public.t [1]'") == "1"
    })
    .await;

    let mut copies = BTreeMap::<String, BTreeMap<i64, Value>>::new();
    for (_, change) in rig.sent(count().await).await {
        let (copy, id) =
            (copies.entry(change.table).or_default(), change.key.values().next().and_then(Value::as_i64));
        match change.operation {
            Operation::Truncate => copy.clear(),
            operation => assert_eq!(
                copy.insert(id.unwrap(), change.row.into()).is_some(),
                operation == Operation::Update
            ),
        }
    }
    for (table, key, value) in tables {
        let copy = Vec::from_iter(
            copies[&format!("public.{table}")].values().map(|row| format!("{}|{}", row[key], row[value])),
        );
        assert_eq!(
            copy.join("\n"),
            rig.sql(&format!("select {key}, {value} from {table} order by 1")),
            "{table}"
        );
    }
    let own = format!("capture --source {} --queue own --table postroad.messages", rig.url);
    postroad(&rig.store, &own).await.ended(1, "Postroad's own");
}
