//! The commands on a cluster: its nodes, its agents, its leader's advice and its tokens.

pub(super) mod advice;
pub(super) mod agents;
pub(super) mod nodes;
pub(super) mod tokens;

use std::collections::BTreeSet;

use postroad_core::store::{LogEntry, Presence, Store};

use super::console::{Result, Stop};

#[derive(Debug, clap::Args)]
pub(super) struct Apps {
    /// Only this app [default: every app that has a node]
    #[arg(long, value_name = "NAME", global = true)]
    app: Option<String>,
}

impl Apps {
    async fn names(&self, store: &dyn Store) -> Result<BTreeSet<String>> {
        match &self.app {
            Some(app) => Ok([app.clone()].into()),
            None => Ok(store.members().await?.into_iter().map(|(_, profile)| profile.app).collect()),
        }
    }
}

/// Those of `nodes` that have this id or name.
fn named<'a>(nodes: &'a [Presence], name: &str) -> Result<Vec<&'a Presence>> {
    let found = Vec::from_iter(nodes.iter().filter(|n| n.node.to_string() == name || n.vitals.name == name));
    if found.is_empty() {
        return Err(Stop::Failed(format!("no node has the id or the name {name:?}: see `postroad nodes`")));
    }
    Ok(found)
}

/// The latest entries that `wanted` picks, oldest first.
async fn log(store: &dyn Store, limit: usize, wanted: impl Fn(&LogEntry) -> bool) -> Result<Vec<LogEntry>> {
    let (mut found, mut before) = (Vec::new(), i64::MAX);
    while found.len() < limit {
        let page = store.node_log(before, 1_000).await?;
        let Some(oldest) = page.last() else { break };
        before = oldest.number;
        found.extend(page.into_iter().filter(&wanted));
    }
    found.truncate(limit);
    found.reverse();
    Ok(found)
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
