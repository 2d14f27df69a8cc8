//! `postroad agents`.

use postroad_core::store::{AgentRecord, Board, LEADER, Mark, OWN_LEASE, Store, Wake};
use serde_json::{Value, json};

use super::{Apps, log, named, or_dash};
use crate::commands::console::{Console, Result, Stop, Table, print, print_json};
use crate::commands::text::{counted, escaped, shortened, time};

#[derive(Debug, clap::Args)]
pub(crate) struct Agents {
    #[command(flatten)]
    apps: Apps,
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List agents, with where each runs
    List,
    /// Say where an agent runs, or why it does not, and show its last moves
    Why { uri: String },
    /// Keep an agent on one node
    Pin {
        uri: String,
        /// The node's name, which outlasts a restart, or its id, which does not
        node: String,
    },
    /// Let the leader place an agent again
    Unpin { uri: String },
    /// Stop an agent until it is resumed
    Pause { uri: String },
    /// Let a paused agent run again
    Resume { uri: String },
}

impl Agents {
    pub(crate) async fn run(self, console: &Console, store: &dyn Store) -> Result {
        let (uri, mark, past) = match &self.action {
            Action::List => return self.list(console, store).await,
            Action::Why { uri } => return self.why(console, store, uri).await,
            Action::Pin { uri, node } => (uri, Mark::Pin(Some(node.clone())), "pinned"),
            Action::Unpin { uri } => (uri, Mark::Pin(None), "unpinned"),
            Action::Pause { uri } => (uri, Mark::Paused(true), "paused"),
            Action::Resume { uri } => (uri, Mark::Paused(false), "resumed"),
        };
        let (app, _) = self.find(store, uri).await?;
        if let Mark::Pin(Some(name)) = &mark {
            let mut able = false;
            for node in named(&store.glance(&app).await?.nodes, name)? {
                let offer = store.offered(node.node).await?.and_then(|(_, json)| json.parse::<Value>().ok());
                able |= offer.is_some_and(|offer| offer.get(uri).is_some());
            }
            if !able {
                return Err(Stop::Failed(format!(
                    "the node {name:?} lacks the code of {uri:?}, or runs no agents"
                )));
            }
        }
        if !store.mark(&app, uri, &mark).await? {
            return Err(Stop::Failed(format!(
                "no leader has placed {uri:?} yet: try again once there is one"
            )));
        }
        store.announce(Wake::AGENTS);
        console.done(format!("{past} the agent {uri:?}"), json!({ "app": app, "uri": uri }))
    }

    async fn find(&self, store: &dyn Store, uri: &str) -> Result<(String, Board)> {
        let mut found = Vec::new();
        for app in self.apps.names(store).await? {
            let board = agents_of(store, &app).await?;
            found.extend(board.agents.contains_key(uri).then_some((app, board)));
        }
        if found.len() > 1 {
            return Err(Stop::Usage(format!("several apps have an agent {uri:?}: choose one with --app")));
        }
        let hint = "see `postroad agents list`, and pass --app if its app has no node now";
        found.pop().ok_or_else(|| Stop::Failed(format!("there is no agent {uri:?}: {hint}")))
    }

    async fn list(&self, console: &Console, store: &dyn Store) -> Result {
        let mut table = Table::new(console.json, &["AGENT", "APP", "STATE", "NODE", "TOKEN", "PIN", "WHY"]);
        for app in self.apps.names(store).await? {
            let board = agents_of(store, &app).await?;
            for (uri, record) in &board.agents {
                let (node, token) = board.leases.get(uri).copied().unzip();
                let (state, pin) = (state(&board, uri, record), or_dash(record.pin.as_ref()));
                let why = shortened(record.error.as_ref().unwrap_or(&record.why));
                let data = describe(&app, &board, uri, record);
                table.row(&data, &[uri, &app, &state, &or_dash(node), &or_dash(token), &pin, &why])?;
            }
        }
        table.finish("agents")
    }

    async fn why(&self, console: &Console, store: &dyn Store, uri: &str) -> Result {
        let (app, board) = self.find(store, uri).await?;
        let record = &board.agents[uri];
        let (holder, target, why) = (or_dash(board.holder(uri)), or_dash(record.node), &record.why);
        let mut sentence = match state(&board, uri, record) {
            "running" => format!("{uri} runs on node {holder}: {why}"),
            "failing" => format!(
                "{uri} is on node {holder}, and has failed {} in a row: {}",
                counted(record.failures.into(), "time"),
                record.error.as_deref().unwrap_or_default()
            ),
            "moving" => format!("{uri} is stopping on node {holder}, to start on node {target}: {why}"),
            "stopping" => format!("{uri} is stopping on node {holder}: {why}"),
            "starting" => format!("{uri} is given to node {target}, which has not started it yet: {why}"),
            "paused" => format!("{uri} is paused: `postroad agents resume` starts it"),
            _ => format!("{uri} runs nowhere: {why}"),
        };
        if board.holder(LEADER).is_none() {
            sentence.push_str("; its app has no leader now");
        }
        let moves = log(store, 10, |entry| entry.app == app && entry.agent.as_deref() == Some(uri)).await?;
        if console.json {
            let mut data = describe(&app, &board, uri, record);
            let moves = moves
                .iter()
                .map(|e| json!({ "at": time(e.at), "node": e.node.map(|n| n.0), "why": e.detail }));
            (data["explanation"], data["moves"]) = (sentence.into(), moves.collect());
            return print_json(&data);
        }
        print(escaped(&sentence))?;
        let mut table = Table::new(false, &["MOVED AT", "TO", "WHY"]);
        for entry in moves {
            table.row(&(), &[&time(entry.at), &or_dash(entry.node), &entry.detail])?;
        }
        table.finish("moves in the node log")
    }
}

/// The board, with a record too for each agent that a node has taken with no leader, and no target that has gone.
async fn agents_of(store: &dyn Store, app: &str) -> Result<Board> {
    let mut board = store.board(app, None).await?;
    for (uri, (node, _)) in
        board.leases.iter().filter(|(uri, _)| *uri != LEADER && !uri.starts_with(OWN_LEASE))
    {
        let adopted =
            AgentRecord { node: Some(*node), why: "no leader has placed it".into(), ..Default::default() };
        board.agents.entry(uri.clone()).or_insert(adopted);
    }
    let members = store.glance(app).await?.nodes;
    for (_, record) in board.agents.iter_mut().filter(|(uri, _)| !board.leases.contains_key(*uri)) {
        if let Some(gone) = record.node.take_if(|node| members.iter().all(|member| member.node != *node)) {
            record.why = format!("node {gone} has gone, and no other has taken it");
        }
    }
    Ok(board)
}

fn state(board: &Board, uri: &str, record: &AgentRecord) -> &'static str {
    match (board.holder(uri), record.node.filter(|_| !record.paused)) {
        (None, _) if record.paused => "paused",
        (None, None) => "waiting",
        (None, Some(_)) => "starting",
        (Some(_), None) => "stopping",
        // With no leader, its target is a node that has gone.
        (Some(holder), Some(target)) if holder != target && board.holder(LEADER).is_some() => "moving",
        _ if record.failures > 0 => "failing",
        _ => "running",
    }
}

fn describe(app: &str, board: &Board, uri: &str, record: &AgentRecord) -> Value {
    let (node, token) = board.leases.get(uri).map(|(node, token)| (node.0, token)).unzip();
    json!({
        "uri": uri, "app": app, "state": state(board, uri, record), "node": node, "token": token,
        "target": record.node.map(|node| node.0), "why": record.why, "pin": record.pin, "paused": record.paused,
        "failures": record.failures, "error": record.error,
    })
}
