//! `postroad nodes`.

use std::collections::BTreeMap;

use postroad_core::store::{LEADER, OWN_LEASE, Presence, Store, Wake};
use serde_json::json;

use super::{Apps, log, named, or_dash};
use crate::commands::console::{Console, Result, Stop, Table};
use crate::commands::text::{counted, time};

#[derive(Debug, clap::Args)]
pub(crate) struct Nodes {
    #[command(flatten)]
    apps: Apps,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List the members; this is what `nodes` alone does
    List,
    /// Show who joined, left, was evicted, was elected or stood down, and which agents moved
    Log {
        /// Show at most this many of the latest
        #[arg(long, short = 'n', value_name = "COUNT", default_value_t = 100)]
        limit: usize,
        /// Empty the log of every app; nothing depends on it
        #[arg(long, conflicts_with = "app")]
        clear: bool,
        /// Do not ask first
        #[arg(long, short, requires = "clear")]
        yes: bool,
    },
    /// Make a node hand over its work and leave; its process stays, idle, until it is stopped
    Drain {
        /// Its id or its name
        node: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

impl Nodes {
    pub(crate) async fn run(self, console: &Console, store: &dyn Store) -> Result {
        match self.action.unwrap_or(Action::List) {
            Action::List => list(console, store, &self.apps).await,
            Action::Log { clear: true, yes, .. } => {
                console.confirm("empty the node log", yes).await?;
                let removed = store.clear_node_log().await?;
                let what = counted(removed as u64, "line");
                console.done(format!("removed {what} of the node log"), json!({ "removed": removed }))
            }
            Action::Log { limit, .. } => show_log(console, store, &self.apps, limit).await,
            Action::Drain { node, yes } => drain(console, store, &self.apps, &node, yes).await,
        }
    }
}

async fn list(console: &Console, store: &dyn Store, apps: &Apps) -> Result {
    let header = ["NODE", "APP", "NAME", "PID", "STATE", "LOAD", "AGENTS", "JOINED"];
    let (mut table, profiles) =
        (Table::new(console.json, &header), BTreeMap::from_iter(store.members().await?));
    for app in apps.names(store).await? {
        let board = store.board(&app, None).await?;
        for Presence { node, joined, draining, offer, vitals } in store.glance(&app).await?.nodes {
            let held = board.leases.iter().filter(|(uri, (holder, _))| *holder == node && *uri != LEADER);
            let (leases, agents): (Vec<_>, Vec<_>) =
                held.map(|(uri, _)| uri).partition(|uri| uri.starts_with(OWN_LEASE));
            let (pid, leader) =
                (profiles.get(&node).map(|profile| profile.pid), board.holder(LEADER) == Some(node));
            let data = json!({
                "id": node.0, "app": app, "name": vitals.name, "pid": pid, "leader": leader, "load": vitals.load,
                "agents": agents, "leases": leases, "draining": draining, "takes_agents": offer.is_some() && !draining,
                "joined_at": time(joined),
            });
            let state = match (draining, leader, offer) {
                (true, ..) => "draining",
                (_, true, _) => "leader",
                (.., None) => "agents off",
                _ => "member",
            };
            let (pid, load) = (or_dash(pid), or_dash(vitals.load));
            table.row(
                &data,
                &[&node, &app, &vitals.name, &pid, &state, &load, &agents.len(), &time(joined)],
            )?;
        }
    }
    table.finish("nodes")
}

async fn show_log(console: &Console, store: &dyn Store, apps: &Apps, limit: usize) -> Result {
    let mut table = Table::new(console.json, &["AT", "APP", "NODE", "EVENT", "AGENT", "DETAIL"]);
    for e in log(store, limit, |entry| apps.app.as_ref().is_none_or(|app| *app == entry.app)).await? {
        let at = time(e.at);
        let data = json!({
            "at": at, "app": e.app, "node": e.node.map(|node| node.0), "event": e.event, "agent": e.agent,
            "detail": e.detail,
        });
        table
            .row(&data, &[&at, &e.app, &or_dash(e.node), &e.event, &or_dash(e.agent.as_ref()), &e.detail])?;
    }
    table.finish("entries")
}

async fn drain(console: &Console, store: &dyn Store, apps: &Apps, name: &str, yes: bool) -> Result {
    let mut nodes = Vec::new();
    for app in apps.names(store).await? {
        nodes.extend(store.glance(&app).await?.nodes);
    }
    let [Presence { node, .. }] = named(&nodes, name)?[..] else {
        return Err(Stop::Failed(format!(
            "several nodes have the name {name:?}: give an id from `postroad nodes`"
        )));
    };
    console.confirm(format!("drain node {node}"), yes).await?;
    if !store.drain(*node).await? {
        return Err(Stop::Failed(format!("node {node} has left already")));
    }
    store.announce(Wake::NODES);
    console.done(format!("asked node {node} to drain"), json!({ "id": node.0 }))
}
