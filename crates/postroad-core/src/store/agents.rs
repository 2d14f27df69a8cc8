//! Named leases, where agents are to run, and the node log.
//!
//! A named lease is a row like a slot's, and is fenced alike. Its row exists only while it is held, so its epoch
//! comes from one counter for the whole store. That epoch is the fencing token.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Lease, Standing};
use crate::{Lane, NodeId, RecentFault, Result, Timestamp};

/// The name of the lease that an app's leader holds.
pub const LEADER: &str = "leader://";
/// What the names of users' own leases begin with.
pub const OWN_LEASE: &str = "lease://";
/// How many entries the node log keeps.
pub const LOG_ENTRIES: usize = 50_000;

#[async_trait]
pub trait Agents: Send + Sync {
    /// What is cheap enough to ask often, in one snapshot.
    async fn glance(&self, app: &str) -> Result<Glance>;

    /// An app's agents and named leases. With `node`, only the leader's lease and what that node has or is given.
    async fn board(&self, app: &str, node: Option<NodeId>) -> Result<Board>;

    /// Leases to a member those of these names that no other member holds, and returns them with their new token.
    /// A paused agent's is not given.
    async fn acquire(&self, app: &str, node: NodeId, names: &[String]) -> Result<(i64, Vec<String>)>;

    /// Ends those of these leases that still have these tokens. `why` is logged for the leader's.
    async fn relinquish(&self, app: &str, leases: &[(String, i64)], why: &str) -> Result<()>;

    /// Stores the agents that a node can run.
    async fn offer(&self, node: NodeId, digest: i64, agents: &str) -> Result<()>;

    async fn offered(&self, node: NodeId) -> Result<Option<(i64, String)>>;

    /// Stores and logs placements, and forgets agents that are neither pinned nor paused. It fails with
    /// `MEMBERSHIP_LOST` unless the leader's lease has this token.
    async fn place(
        &self,
        app: &str,
        token: i64,
        placements: &[Placement],
        forgotten: &[String],
    ) -> Result<()>;

    /// Returns whether the agent is known.
    async fn mark(&self, app: &str, uri: &str, mark: &Mark) -> Result<bool>;

    /// Asks a node to drain. Returns whether it is a member.
    async fn drain(&self, node: NodeId) -> Result<bool>;

    /// Makes later tokens exceed `above`, and ends every named lease. Returns the highest token before and after.
    async fn raise_tokens(&self, above: i64) -> Result<(i64, i64)>;

    /// Up to `limit` entries with numbers below `before`, the latest first.
    async fn node_log(&self, before: i64, limit: usize) -> Result<Vec<LogEntry>>;

    async fn clear_node_log(&self) -> Result<usize>;

    /// How many messages these lanes hold, counted up to `most`, and how long the oldest unclaimed one has waited.
    async fn backlog(&self, lanes: &[Lane], most: usize) -> Result<(u64, Duration)>;
}

impl Lease {
    pub fn named(app: &str, name: &str, token: i64) -> Self {
        Self { slot: Lane::lease(app, name), epoch: token }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Glance {
    /// The highest token that has been given.
    pub token: i64,
    /// Differs after any change to agents, or to a lease that is not a user's own.
    pub changes: i64,
    /// The app's members, oldest first.
    pub nodes: Vec<Presence>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Presence {
    pub node: NodeId,
    pub joined: Timestamp,
    pub draining: bool,
    /// The digest of its offer. A node that has made none runs no agents.
    pub offer: Option<i64>,
    pub vitals: Vitals,
}

/// What a node tells with each heartbeat. It is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Vitals {
    /// What an operator can pin an agent to.
    pub name: String,
    pub load: Option<u8>,
    /// The highest token that it has seen from the store, and from an outside election.
    pub token: i64,
    pub elected: i64,
    /// How many messages its process has handled.
    pub handled: u64,
    /// How long its last heartbeat took.
    pub beat_micros: u64,
    /// The leader's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advice: Option<serde_json::Value>,
    /// The most severe of those that its process has had lately, as of this beat.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<RecentFault>,
    /// Those of its [links](super::Profile::links) that are held up.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub setbacks: Vec<Setback>,
    /// Counts its process's beats.
    pub serial: u64,
    /// While it has data keys in memory: the last erasure whose key is not among them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wiped: Option<i64>,
}

/// Why a relay or a listener is not moving.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setback {
    /// Its place among the node's links.
    pub link: usize,
    pub fault: u32,
    pub why: String,
    /// For how long, to the nearest ten below.
    pub seconds: u64,
}

impl Vitals {
    /// Every node reads every other's vitals once a second, so these are all that it tells of its faults.
    pub fn abridge(faults: Vec<RecentFault>) -> Vec<RecentFault> {
        faults.into_iter().take(8).map(|fault| fault.shortened(160)).collect()
    }

    /// Whether only what changes with every beat differs. A fault that goes on, or recedes, is news every ten seconds.
    pub fn tells_the_same(&self, other: &Self) -> bool {
        let is_told = |fault: &RecentFault| {
            let near = |a: u64, b: u64| a.abs_diff(b) < 10;
            self.faults.iter().any(|told| {
                told.id == fault.id
                    && near(told.seconds_ago, fault.seconds_ago)
                    && near(told.seconds_lasted, fault.seconds_lasted)
            })
        };
        let (handled, beat_micros, faults) = (self.handled, self.beat_micros, self.faults.clone());
        faults.len() == other.faults.len()
            && other.faults.iter().all(is_told)
            && *self == Self { handled, beat_micros, faults, ..other.clone() }
    }
}

/// How a membership ends.
#[derive(Clone, Copy, Debug)]
pub enum Parting {
    Left,
    EvictedBy(NodeId),
    ReplacedBy(NodeId),
}

impl Parting {
    pub fn standing(self) -> Standing {
        if matches!(self, Self::ReplacedBy(_)) { Standing::Replaced } else { Standing::Gone }
    }

    pub fn event(self) -> &'static str {
        match self {
            Self::Left => "left",
            Self::EvictedBy(_) => "evicted",
            Self::ReplacedBy(_) => "replaced",
        }
    }

    pub fn detail(self) -> String {
        match self {
            Self::Left => String::new(),
            Self::EvictedBy(NodeId(0)) => "by the doctor".into(),
            Self::EvictedBy(node) | Self::ReplacedBy(node) => format!("by node {node}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Board {
    /// By URI.
    pub agents: BTreeMap<String, AgentRecord>,
    /// By name, each with its token. One whose node is no member is not shown.
    pub leases: BTreeMap<String, (NodeId, i64)>,
}

impl Board {
    pub fn holder(&self, name: &str) -> Option<NodeId> {
        self.leases.get(name).map(|(node, _)| *node)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AgentRecord {
    /// Where the leader wants it, and why.
    pub node: Option<NodeId>,
    pub why: String,
    /// The id or the name of a node.
    pub pin: Option<String>,
    pub paused: bool,
    /// How often in a row it has failed, and how it last did.
    pub failures: u32,
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub uri: String,
    pub node: Option<NodeId>,
    pub why: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mark {
    Pin(Option<String>),
    Paused(bool),
    Failures(u32, Option<String>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogEntry {
    pub number: i64,
    pub at: Timestamp,
    pub app: String,
    /// For `moved`, where to.
    pub node: Option<NodeId>,
    /// `joined`, `left`, `evicted`, `replaced`, `elected`, `stood-down` or `moved`.
    pub event: String,
    pub agent: Option<String>,
    pub detail: String,
}
