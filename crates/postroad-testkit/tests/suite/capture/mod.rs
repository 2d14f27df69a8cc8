//! Change capture, from real servers.

mod changes;
mod kills;
mod positions;

use std::time::Duration;

use postroad::capture::{Capture, Change, IfGone, Operation, Order};
use postroad::{Bus, Error, faults};
use postroad_core::store::{Filter, Shelf};
use postroad_testkit::servers::Postgres;
use postroad_testkit::{Kind, TestStore, eventually, patiently, sighted};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::engine::lab::{depth, reports, sender};

/// A source with the table `t`, on a server of its own since a slot holds back a whole server, and a store.
struct Rig {
    server: Postgres,
    url: String,
    store: TestStore,
    bus: Bus,
}

impl Rig {
    async fn new(server: Option<Postgres>, kind: Kind) -> Option<Self> {
        let (mut server, store) = (server?, TestStore::new(kind)?);
        server.psql(&server.url("postgres"), "alter system set wal_level = logical");
        server.restart();
        let (url, bus) = (server.database(), sender(&store).await);
        server.psql(&url, "create table t (id int primary key, note text)");
        Some(Self { server, url, store, bus })
    }

    #[track_caller]
    fn sql(&self, sql: &str) -> String {
        self.server.psql(&self.url, sql)
    }

    fn capture(&self) -> Capture {
        Capture::new("q", &self.url).table("public.t").queue("q")
    }

    /// It runs until the result is dropped.
    fn spawn(&self, capture: Capture) -> JoinSet<Error> {
        let (mut task, bus) = (JoinSet::new(), self.bus.clone());
        task.spawn(async move { capture.run(&bus).await.unwrap_err() });
        task
    }

    async fn start(&self, capture: Capture) -> JoinSet<Error> {
        let mut task = self.spawn(capture);
        eventually("it is capturing", async || {
            assert!(task.try_join_next().inspect(|error| println!("{error:?}")).is_none());
            self.is_streaming()
        })
        .await;
        task
    }

    fn is_streaming(&self) -> bool {
        self.sql("select count(*) from pg_stat_replication where state <> 'startup'") == "1"
    }

    async fn stop(&self, mut task: JoinSet<Error>) {
        task.shutdown().await;
        eventually("it has left", async || self.sql("select count(*) from pg_stat_replication") == "0").await;
        // A commit that it had asked for goes on without it, and has SQLite's one write lock until it ends.
        self.bus.store().begin().await.unwrap().rollback().await.unwrap();
    }

    async fn refusal(&self, capture: Capture) -> Error {
        patiently(capture.run(&self.bus)).await.unwrap_err()
    }

    /// All that it has sent, with their keys, once that are so many.
    async fn sent(&self, count: u64) -> Vec<(String, Change)> {
        eventually(&format!("{count} changes are sent"), async || depth(&self.bus, "q").await.ready >= count)
            .await;
        let list = async |after, most| {
            self.bus.store().list(Shelf::Queued, &Filter::default(), after, most).await.unwrap()
        };
        let (mut changes, mut after) = (Vec::new(), 0);
        while let page @ [_, ..] = &list(after, 1_000).await[..] {
            for entry in page {
                let payload = match entry.message.payload.clone() {
                    None => list(after, 1).await.remove(0).message.payload,
                    small => small,
                };
                let change: Change = serde_json::from_slice(&payload.unwrap().body).unwrap();
                changes.push((entry.message.key.clone().unwrap(), change));
                after = entry.position;
            }
        }
        assert!(changes.iter().map(|(_, change)| change.sequence).eq(1..=count), "{} changes", changes.len());
        changes
    }

    /// The operation and the id of each.
    async fn gist(&self, count: u64) -> String {
        let gist = |(_, change): (String, Change)| {
            format!("{:?} {}", change.operation, change.key.get("id").unwrap_or(&json!("all")))
        };
        Vec::from_iter(self.sent(count).await.into_iter().map(gist)).join(", ").replace('"', "")
    }
}
