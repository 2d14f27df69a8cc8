//! Real processes on PostgreSQL, to whose leader everything happens. `agent-node` has the agents.

use std::collections::BTreeMap;
use std::process::Stdio;

use postroad_core::store::LEADER;
use postroad_testkit::servers::{PgBouncer, Postgres, Proxy, faketime};
use postroad_testkit::{eventually, patiently};
use serde_json::Value;
use tokio::process::Child;

use crate::commands::programs::{program, run};

/// A deferred trigger runs after the fence, so `commits` is in the order that counts, and locks nobody out.
const TABLES: &str = "
    create table attempts (id bigserial, uri text, token bigint, pid bigint, skew bigint);
    create table commits (place bigserial primary key, id bigint, uri text, token bigint, pid bigint, skew bigint);
    create table notes (id bigint);
    create function record() returns trigger language plpgsql as $$ begin
        insert into commits (id, uri, token, pid, skew) select new.*;
        return null;
    end $$;
    create constraint trigger record after insert on attempts initially deferred for each row execute function record()";
const WRITERS: i64 = 5;

struct Cluster {
    server: Postgres,
    pooler: Option<PgBouncer>,
    url: String,
    /// By pid.
    nodes: BTreeMap<u32, (Child, Proxy)>,
}

impl Cluster {
    fn number(&self, sql: &str) -> i64 {
        self.server.psql(&self.url, sql).parse().unwrap_or(0)
    }

    fn start(&mut self, clock: Option<&str>) -> u32 {
        let proxy = Proxy::start(self.pooler.as_ref().map_or(self.server.port(), PgBouncer::port));
        let mut command = program("agent-node");
        if let Some((offset, library)) = clock.zip(faketime()) {
            command
                .env("LD_PRELOAD", library)
                .env("FAKETIME", offset)
                .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        }
        let child = command.args([&proxy.url(&self.url), "400"]).stderr(Stdio::null()).spawn().unwrap();
        let pid = child.id().unwrap();
        self.nodes.insert(pid, (child, proxy));
        pid
    }

    fn signal(&self, pid: u32, signal: &str) {
        assert!(self.nodes.contains_key(&pid));
        assert!(
            std::process::Command::new("kill").args([signal, &pid.to_string()]).status().unwrap().success()
        );
    }

    /// Waits until each agent and the leader has written anew, none of them on `gone`, and those writes' messages
    /// are handled. Returns the leader.
    async fn works(&self, after: &str, gone: Option<u32>) -> u32 {
        let (from, gone) = (self.number("select max(place) from commits"), gone.unwrap_or(0));
        let sql = format!(
            "select count(distinct uri) from commits join notes using (id) where place > {from} and pid <> {gone}"
        );
        eventually(&format!("all write after {after}"), async || self.number(&sql) == WRITERS).await;
        self.number(&format!("select pid from commits where uri = '{LEADER}' order by place desc limit 1"))
            as u32
    }

    /// Waits until every process is a member with agents, as an operator sees it.
    async fn is_whole(&self, after: &str) -> u32 {
        eventually(&format!("all are members after {after}"), async || {
            let nodes = run(program("postroad").args(["nodes", "--json", "--store", &self.url]), b"").await;
            let nodes = Vec::from_iter(nodes.out.lines().map(|line| line.parse::<Value>().unwrap()));
            let hosts = nodes.iter().filter(|node| node["agents"][0].is_string());
            let mut pids = Vec::from_iter(hosts.map(|node| node["pid"].as_u64().unwrap() as u32));
            pids.sort_unstable();
            pids.iter().eq(self.nodes.keys())
                && nodes.iter().filter(|node| node["leader"] == true).count() == 1
        })
        .await;
        self.works(after, None).await
    }
}

async fn everything_happens(pooled: bool) {
    let (Some(server), Some(_)) = (Postgres::start(), faketime()) else { return };
    let pooler = if pooled { PgBouncer::start(&server) } else { None };
    if pooled && pooler.is_none() {
        return;
    }
    let mut cluster = Cluster { url: server.database(), server, pooler, nodes: BTreeMap::new() };
    cluster.server.psql(&cluster.url, TABLES);
    cluster.start(Some("+1h"));
    cluster.works("the start", None).await;
    cluster.start(Some("-1h"));
    cluster.start(None);
    let clocks = "select count(distinct round(skew / 3600.0)) from commits";
    eventually("three clocks that differ have written", async || cluster.number(clocks) == 3).await;
    let leader = cluster.is_whole("joining").await;

    cluster.signal(leader, "-STOP");
    cluster.works("a pause", Some(leader)).await;
    cluster.signal(leader, "-CONT");
    let leader = cluster.is_whole("a pause").await;

    let proxy = &cluster.nodes[&leader].1;
    proxy.refuse(true);
    proxy.silence();
    cluster.works("a partition", Some(leader)).await;
    proxy.refuse(false);
    proxy.cut();
    cluster.is_whole("a partition").await;

    let terminate = "select count(pg_terminate_backend(pid)) from pg_stat_activity
                     where datname = current_database() and pid <> pg_backend_pid()";
    assert!(cluster.number(terminate) > 0);
    cluster.is_whole("terminated connections").await;

    cluster.server.restart();
    cluster.is_whole("a restart").await;

    // It ends every lease while its holder is at work, so that only the fence stands in the way.
    run(program("postroad").args(["tokens", "repair", "--yes", "--store", &cluster.url]), b"")
        .await
        .ended(0, "");
    let repaired = "select count(distinct uri) from commits where token > 1000000000";
    eventually("all write with new tokens", async || cluster.number(repaired) == WRITERS).await;
    let leader = cluster.is_whole("a repair").await;

    cluster.nodes.remove(&leader).unwrap().0.kill().await.unwrap();
    let leader = cluster.works("a kill", Some(leader)).await;

    cluster.signal(leader, "-TERM");
    cluster.works("a clean stop", Some(leader)).await;
    assert!(patiently(cluster.nodes.get_mut(&leader).unwrap().0.wait()).await.unwrap().success());

    let last = cluster.number("select max(place) from commits");
    let unhandled =
        format!("select count(*) from commits where place <= {last} and id not in (select id from notes)");
    eventually("every message is handled", async || cluster.number(&unhandled) == 0).await;
    for (fault, sql) in [
        (
            "writes under a stale token",
            "select from (select token < max(token) over (partition by uri order by place) as stale from commits) c where stale",
        ),
        ("tokens with two owners", "select from commits group by uri, token having count(distinct pid) > 1"),
        ("messages handled twice", "select from notes group by id having count(*) > 1"),
        (
            "messages of writes that were refused",
            "select from notes where id not in (select id from commits)",
        ),
        ("dead letters", "select from postroad.dead_letters"),
    ] {
        assert_eq!(
            cluster.server.psql(&cluster.url, &format!("select count(*) from ({sql}) found")),
            "0",
            "{fault}"
        );
    }
    assert!(
        cluster.number(&format!("select count(distinct token) from commits where uri = '{LEADER}'")) >= 6
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_write_commits_under_a_stale_token_whatever_befalls_the_leader() {
    everything_happens(false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_write_commits_under_a_stale_token_behind_a_pooler() {
    everything_happens(true).await;
}
