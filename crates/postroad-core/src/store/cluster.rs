//! Membership, leases and wake-ups.
//!
//! Claims and leases last as long as their node's membership. Nothing releases those of a dead node: they
//! are simply free for the taking, so recovery needs no leader and cannot be left half done.

use std::ops::BitOr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Address, Lane, NodeId, Result};

#[async_trait]
pub trait Cluster: Send + Sync {
    /// Makes the node a member, declares its queues, subscriptions and definitions, and, if it is Solo, ends the
    /// membership of its app's other nodes.
    async fn join(&self, node: NodeId, profile: &Profile) -> Result<()>;

    /// A line to the store that shares nothing with other work. It connects on the runtime that first uses it.
    fn pulse(&self, node: NodeId) -> Box<dyn Pulse>;

    /// The members, by id.
    async fn members(&self) -> Result<Vec<(NodeId, Profile)>>;

    /// Who holds these slots. An owner that is no member is not shown.
    async fn slots(&self, slots: &[Lane]) -> Result<Vec<Slot>>;

    /// Leases those of these slots that are free, and wakes their keys that need one of `handlers`.
    ///
    /// Where a slot's last owner did not release it, a crash is counted against its first messages,
    /// unless its queue is paused.
    async fn take(&self, node: NodeId, slots: &[Lane], handlers: &[Lane]) -> Result<()>;

    /// Releases those of these slots that the node holds.
    async fn give_up(&self, node: NodeId, slots: &[Lane]) -> Result<()>;

    /// Calls `wake` whenever another process may have made work, for as long as it can.
    async fn listen(&self, node: NodeId, wake: &(dyn Fn(Wake) + Send + Sync)) -> Result<()>;

    /// Tells other processes of committed work: soon, at most once for many calls, and not reliably.
    fn announce(&self, wake: Wake);

    /// Sets what to call when a transaction that was sent `within` may have ended.
    fn on_commit(&self, wake: Arc<dyn Fn(Wake) + Send + Sync>);
}

#[async_trait]
pub trait Pulse: Send {
    /// Counts one heartbeat, and returns every node that is remembered. A node that drains stays so.
    async fn beat(&mut self, draining: bool, vitals: &super::Vitals) -> Result<Vec<Beat>>;

    /// Ends the membership of `other` for good, and its open transactions, unless its count has moved on.
    async fn evict(&mut self, other: NodeId, count: Option<i64>) -> Result<bool>;

    /// Ends this node's membership. Whatever it still holds counts as held in a crash.
    async fn leave(&mut self) -> Result<()>;
}

/// What a node tells the others about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub app: String,
    pub pid: u32,
    pub solo: bool,
    /// How long its heartbeat may stand still.
    pub timeout_ms: i64,
    /// For each handler, the message's name and then its former names.
    pub handles: Vec<Address>,
    /// Its sagas, workflows and schedules, each as `app/name`.
    pub definitions: Vec<(String, super::InstanceKind)>,
    /// Its queues that are in ancillary stores, which other processes cannot see.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ancillary: Vec<String>,
    /// The types that it runs under a named limit, each with that name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub limited: Vec<(String, String)>,
    /// Its relays and listeners.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<Link>,
    /// For a visit to a guest: the node in the main store whose membership it rests on. A visit declares no
    /// subscriptions or limits, since a guest has those of the main store.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<i64>,
    /// The depth limits that it sets.
    #[serde(skip)]
    pub limits: Vec<(String, u64)>,
    /// An earlier visit has declared all this.
    #[serde(skip)]
    pub declared: bool,
}

/// A relay or a listener.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Link {
    /// A relay's queue, or a listener's own name.
    pub name: String,
    pub listens: bool,
    /// With no secret in it.
    pub endpoint: String,
}

impl std::fmt::Display for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, endpoint, .. } = self;
        match self.listens {
            true => write!(f, "the listener {name:?} on {endpoint}"),
            false => write!(f, "the relay of {name:?} to {endpoint}"),
        }
    }
}

impl Profile {
    pub fn takes(&self, address: &Address) -> bool {
        self.handles.iter().any(|handler| handler.takes(address))
    }

    /// The queues that an operator is shown even while they are empty.
    pub fn queues(&self) -> impl Iterator<Item = &str> {
        self.handles
            .iter()
            .filter(|address| address.name != super::PARCEL)
            .map(|address| address.queue.as_str())
    }
}

/// How long a node is remembered once it is no member.
pub const NODE_RETENTION: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Beat {
    pub node: NodeId,
    pub count: i64,
    pub timeout: Duration,
    pub standing: Standing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Active,
    /// Still a member, but taking no more work.
    Draining,
    /// Left, or evicted.
    Gone,
    /// Fenced by a new Solo node.
    Replaced,
}

impl Standing {
    pub fn is_member(self) -> bool {
        matches!(self, Self::Active | Self::Draining)
    }
}

/// One holding of a slot, or of a named lease. The epoch grows with every change of owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lease {
    pub slot: Lane,
    pub epoch: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    pub lease: Lease,
    pub owner: Option<NodeId>,
    /// Messages up to this `seq` may have begun on an owner that died.
    pub doubt: i64,
    /// The handlers that its parked keys wait for.
    pub needs: Vec<Lane>,
}

/// Which kinds of work may be new.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wake {
    pub bits: u16,
    /// If just one message is new, its lane. A node that does not read that lane sleeps on.
    pub lane: Option<Lane>,
}

impl Wake {
    pub const NONE: Self = Self::from_bits(0);
    pub const MESSAGES: Self = Self::from_bits(1);
    pub const TIMERS: Self = Self::from_bits(2);
    pub const HOLDS: Self = Self::from_bits(4);
    pub const NODES: Self = Self::from_bits(8);
    /// Messages were removed, so what a node has read ahead may be gone.
    pub const PURGED: Self = Self::from_bits(16);
    pub const AGENTS: Self = Self::from_bits(32);
    /// The main store has [tidings](super::Tenants::tidings).
    pub const TIDINGS: Self = Self::from_bits(64);
    /// A guest has a backlog, and its owner asks other nodes to join in.
    pub const HELP: Self = Self::from_bits(128);
    /// A guest has messages for which its owner has no handler. A guest has no agents, so the bit is free there.
    pub const WANTED: Self = Self::AGENTS;
    /// Events were appended, or a reader was steered.
    pub const EVENTS: Self = Self::from_bits(256);

    pub const fn from_bits(bits: u16) -> Self {
        Self { bits, lane: None }
    }

    /// Each of its kinds by itself.
    pub fn kinds(self) -> impl Iterator<Item = Self> {
        (0..u16::BITS).map(|bit| Self::from_bits(1 << bit)).filter(move |kind| self.has(*kind))
    }

    pub fn has(self, kinds: Self) -> bool {
        self.bits & kinds.bits != 0
    }

    /// The work that these letters make.
    pub fn of<'a>(letters: impl IntoIterator<Item = &'a crate::Letter>) -> Self {
        letters.into_iter().fold(Self::NONE, |wake, crate::Letter { envelope, to, due, .. }| {
            let lane = match to {
                crate::Destination::Queue(queue) if wake == Self::NONE => {
                    Some(Lane::of(envelope, queue, None, &envelope.name).0)
                }
                _ => None,
            };
            let is_timer = due.is_some() || envelope.meta.seals.is_some();
            wake | Self { lane, ..Self::MESSAGES } | if is_timer { Self::TIMERS } else { Self::NONE }
        })
    }
}

impl BitOr for Wake {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        let several = self.has(Self::MESSAGES) && other.has(Self::MESSAGES);
        Self { bits: self.bits | other.bits, lane: self.lane.or(other.lane).filter(|_| !several) }
    }
}
