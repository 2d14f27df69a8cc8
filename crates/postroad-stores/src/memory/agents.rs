//! Named leases, agents and the node log.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use async_trait::async_trait;
use postroad_core::store::*;
use postroad_core::{Lane, NodeId, Result};

use super::Memory;
use super::tables::Tables;

#[derive(Debug, Default)]
pub(super) struct AgentTables {
    token: i64,
    changes: i64,
    /// The lease of each, by app and name.
    names: BTreeMap<(String, String), Lane>,
    agents: BTreeMap<(String, String), AgentRecord>,
    log: VecDeque<LogEntry>,
}

fn key(app: &str, name: &str) -> (String, String) {
    (app.into(), name.into())
}

fn of_app<'a, T>(
    table: &'a BTreeMap<(String, String), T>,
    app: &'a str,
) -> impl Iterator<Item = (&'a String, &'a T)> {
    table.range(key(app, "")..).take_while(move |((of, _), _)| of == app).map(|((_, name), row)| (name, row))
}

impl Tables {
    pub fn log(&mut self, node: NodeId, event: &str, detail: &str) {
        let app = self.nodes.get(&node).map(|row| row.profile.app.clone()).unwrap_or_default();
        self.write_log(app, Some(node), event, None, detail.into());
    }

    fn write_log(
        &mut self,
        app: String,
        node: Option<NodeId>,
        event: &str,
        agent: Option<String>,
        detail: String,
    ) {
        let entry =
            LogEntry { number: self.next_seq(), at: self.now, app, node, event: event.into(), agent, detail };
        if self.agents.log.len() == LOG_ENTRIES {
            self.agents.log.pop_front();
        }
        self.agents.log.push_back(entry);
    }

    /// Ends the named leases that `which` picks.
    pub fn end_leases(&mut self, why: &str, which: impl Fn(&Self, &Slot) -> bool) {
        let picked = |lane| self.leases.get(lane).is_some_and(|slot| which(self, slot));
        let ended = self.agents.names.iter().filter(|(_, lane)| picked(*lane)).map(|(key, _)| key.clone());
        for (app, name) in Vec::from_iter(ended) {
            self.end_lease(&app, &name, why);
        }
    }

    fn end_lease(&mut self, app: &str, name: &str, why: &str) {
        let lane = self.agents.names.remove(&key(app, name));
        let owner = lane.and_then(|lane| self.leases.remove(&lane)?.owner);
        if let Some(leader) = owner.filter(|owner| name == LEADER && self.is_member(*owner)) {
            self.log(leader, "stood-down", why);
        }
        self.agents.changes += i64::from(!name.starts_with(OWN_LEASE));
    }

    fn holder(&self, lease: Lane) -> Option<(NodeId, i64)> {
        let slot = self.leases.get(&lease)?;
        slot.owner.filter(|owner| self.is_member(*owner)).map(|owner| (owner, slot.lease.epoch))
    }
}

#[async_trait]
impl Agents for Memory {
    async fn glance(&self, app: &str) -> Result<Glance> {
        self.call(|tables| {
            let members =
                tables.nodes.values().filter(|row| row.profile.app == app && row.beat.standing.is_member());
            let mut nodes = Vec::from_iter(members.map(|row| Presence {
                node: row.beat.node,
                joined: row.joined,
                draining: row.beat.standing == Standing::Draining,
                offer: row.offer.as_ref().map(|(digest, _)| *digest),
                vitals: row.vitals.clone(),
            }));
            nodes.sort_by_key(|presence| presence.joined);
            Ok(Glance { token: tables.agents.token, changes: tables.agents.changes, nodes })
        })
        .await
    }

    async fn board(&self, app: &str, node: Option<NodeId>) -> Result<Board> {
        self.call(|tables| {
            let agents = of_app(&tables.agents.agents, app).map(|(uri, agent)| (uri.clone(), agent.clone()));
            let leases = of_app(&tables.agents.names, app)
                .filter_map(|(name, lane)| Some((name.clone(), tables.holder(*lane)?)));
            let mut board = Board { agents: agents.collect(), leases: leases.collect() };
            if let Some(node) = node {
                let Board { agents, leases } = &mut board;
                agents.retain(|uri, agent| {
                    agent.node == Some(node) || leases.get(uri).is_some_and(|held| held.0 == node)
                });
                leases.retain(|name, held| held.0 == node || name == LEADER || agents.contains_key(name));
            }
            Ok(board)
        })
        .await
    }

    async fn acquire(&self, app: &str, node: NodeId, names: &[String]) -> Result<(i64, Vec<String>)> {
        self.call(|tables| {
            let token = tables.agents.token.checked_add(1).ok_or_else(crate::errors::tokens_exhausted)?;
            let is_free = |name: &&String| {
                tables.holder(Lane::lease(app, name)).is_none_or(|(holder, _)| holder == node)
                    && !tables.agents.agents.get(&key(app, name)).is_some_and(|agent| agent.paused)
            };
            let taken =
                Vec::from_iter(names.iter().filter(is_free).filter(|_| tables.is_member(node)).cloned());
            for name in &taken {
                let lease = Lease::named(app, name, token);
                tables
                    .leases
                    .insert(lease.slot, Slot { lease, owner: Some(node), doubt: 0, needs: Vec::new() });
                tables.agents.names.insert(key(app, name), lease.slot);
                tables.agents.token = token;
                tables.agents.changes += i64::from(!name.starts_with(OWN_LEASE));
                if name == LEADER {
                    tables.log(node, "elected", &format!("with the token {token}"));
                }
            }
            Ok((tables.agents.token, taken))
        })
        .await
    }

    async fn relinquish(&self, app: &str, leases: &[(String, i64)], why: &str) -> Result<()> {
        self.call(|tables| {
            for (name, token) in leases {
                if tables.check_leases([Lease::named(app, name, *token)].into_iter()).is_ok() {
                    tables.end_lease(app, name, why);
                }
            }
            Ok(())
        })
        .await
    }

    async fn offer(&self, node: NodeId, digest: i64, agents: &str) -> Result<()> {
        self.call(|tables| {
            tables.nodes.entry(node).and_modify(|row| row.offer = Some((digest, agents.into())));
            Ok(())
        })
        .await
    }

    async fn offered(&self, node: NodeId) -> Result<Option<(i64, String)>> {
        self.call(|tables| Ok(tables.nodes.get(&node).and_then(|row| row.offer.clone()))).await
    }

    async fn place(
        &self,
        app: &str,
        token: i64,
        placements: &[Placement],
        forgotten: &[String],
    ) -> Result<()> {
        self.call(|tables| {
            tables.check_leases([Lease::named(app, LEADER, token)].into_iter())?;
            for Placement { uri, node, why } in placements {
                let agent = tables.agents.agents.entry(key(app, uri)).or_default();
                let left = std::mem::replace(&mut agent.node, *node).filter(|from| Some(*from) != *node);
                agent.why.clone_from(why);
                let detail = left.map_or_else(|| why.clone(), |from| format!("{why}, from node {from}"));
                tables.write_log(app.into(), *node, "moved", Some(uri.clone()), detail);
            }
            for key in forgotten.iter().map(|uri| key(app, uri)) {
                if tables.agents.agents.get(&key).is_some_and(|agent| agent.pin.is_none() && !agent.paused) {
                    tables.agents.agents.remove(&key);
                }
            }
            tables.agents.changes += 1;
            Ok(())
        })
        .await
    }

    async fn mark(&self, app: &str, uri: &str, mark: &Mark) -> Result<bool> {
        self.call(|tables| {
            let Some(agent) = tables.agents.agents.get_mut(&key(app, uri)) else { return Ok(false) };
            match mark.clone() {
                Mark::Pin(pin) => agent.pin = pin,
                Mark::Paused(paused) => agent.paused = paused,
                Mark::Failures(count, error) => (agent.failures, agent.error) = (count, error),
            }
            tables.agents.changes += i64::from(!matches!(mark, Mark::Failures(..)));
            Ok(true)
        })
        .await
    }

    async fn drain(&self, node: NodeId) -> Result<bool> {
        self.call(|tables| {
            let row = tables.nodes.get_mut(&node).filter(|row| row.beat.standing.is_member());
            Ok(row.map(|row| row.beat.standing = Standing::Draining).is_some())
        })
        .await
    }

    async fn raise_tokens(&self, above: i64) -> Result<(i64, i64)> {
        self.call(|tables| {
            let before = tables.agents.token;
            (tables.agents.token, tables.agents.changes) = (before.max(above), tables.agents.changes + 1);
            tables.end_leases("the tokens were repaired", |_, _| true);
            Ok((before, tables.agents.token))
        })
        .await
    }

    async fn node_log(&self, before: i64, limit: usize) -> Result<Vec<LogEntry>> {
        self.call(|tables| {
            Ok(tables
                .agents
                .log
                .iter()
                .rev()
                .filter(|entry| entry.number < before)
                .take(limit)
                .cloned()
                .collect())
        })
        .await
    }

    async fn clear_node_log(&self) -> Result<usize> {
        self.call(|tables| Ok(std::mem::take(&mut tables.agents.log).len())).await
    }

    async fn backlog(&self, lanes: &[Lane], most: usize) -> Result<(u64, Duration)> {
        self.call(|tables| {
            let lanes = Vec::from_iter(lanes.iter().flat_map(|base| tables.occupied(*base)));
            let count = lanes.iter().flat_map(|lane| tables.lane(*lane, 0)).take(most).count();
            let firsts =
                lanes.iter().filter_map(|lane| tables.lane(*lane, 0).find(|row| row.owner.is_none()));
            Ok((count as u64, firsts.map(|row| tables.now.since(row.message.due)).max().unwrap_or_default()))
        })
        .await
    }
}
