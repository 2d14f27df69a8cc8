//! Describing agents.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use postroad_core::{Error, StoreId, limits};
use postroad_elections::Election;

use super::Lease;
use crate::tenants::STORE_AGENT;
use crate::{Capacity, Result, Scaling, projections, transports};

/// Postroad's own, now or later.
const RESERVED: [&str; 6] = ["leader", "lease", "slot", "store", "projection", "listener"];

pub(crate) type Work = Arc<dyn Fn(Lease) -> BoxFuture<'static, Result> + Send + Sync>;
type Group = Arc<dyn Fn(&str) -> String + Send + Sync>;

pub(crate) fn erase_work<F>(work: impl Fn(Lease) -> F + Send + Sync + 'static) -> Work
where
    F: Future<Output = Result> + Send + 'static,
{
    Arc::new(move |lease| work(lease).boxed())
}

/// Work that runs on one node of an app at a time, named by a URI; or a family of such.
///
/// ```
/// use std::time::Duration;
///
/// use postroad::{Agent, App, Lease, Result};
///
/// async fn poll_bank(lease: Lease) -> Result {
///     while lease.rest(Duration::from_secs(60)).await {
///         println!("polling with the token {}", lease.token());
///     }
///     Ok(())
/// }
///
/// let app = App::new("shop").agent(Agent::new("poller://bank", poll_bank));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Agent {
    pub(super) members: Members,
    pub(super) work: Work,
    pub(super) affinity: Option<Group>,
    pub(super) refresh: Duration,
}

#[derive(Clone)]
pub(super) enum Members {
    One(String),
    Family(String, Arc<dyn Fn() -> BoxFuture<'static, Result<Vec<String>>> + Send + Sync>),
}

impl Agent {
    /// One agent, `scheme://name`, whose work is an `async fn(Lease) -> Result`.
    ///
    /// After an error or a panic it runs again, with a back-off. After `Ok` it does not, until it moves.
    pub fn new<F>(uri: impl Into<String>, work: impl Fn(Lease) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result> + Send + 'static,
    {
        Self::of(Members::One(uri.into()), erase_work(work))
    }

    /// An agent `scheme://name` for each name that `list` returns. [`Lease::name`] tells `work` which it is.
    pub fn family<L, F>(
        scheme: impl Into<String>,
        list: impl Fn() -> L + Send + Sync + 'static,
        work: impl Fn(Lease) -> F + Send + Sync + 'static,
    ) -> Self
    where
        L: Future<Output = Result<Vec<String>>> + Send + 'static,
        F: Future<Output = Result> + Send + 'static,
    {
        Self::of(Members::Family(scheme.into(), Arc::new(move || list().boxed())), erase_work(work))
    }

    /// Agents for whose names `group` gives the same text run on the same node, whatever their schemes. If that
    /// text is a tenant's name, it is the node that owns the tenant's store.
    pub fn affinity(self, group: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Self { affinity: Some(Arc::new(group)), ..self }
    }

    /// How often each node lists a family's members. 30 s by default; see also [`Bus::refresh_agents`].
    ///
    /// [`Bus::refresh_agents`]: crate::Bus::refresh_agents
    pub fn refresh_every(self, refresh: Duration) -> Self {
        Self { refresh, ..self }
    }

    fn of(members: Members, work: Work) -> Self {
        Self { members, work, affinity: None, refresh: Duration::from_secs(30) }
    }

    /// Its scheme, and its name unless it is a family.
    pub(super) fn parts(&self) -> (&str, Option<&str>) {
        match &self.members {
            Members::One(uri) => uri.split_once("://").map_or(("", Some("")), |(s, name)| (s, Some(name))),
            Members::Family(scheme, _) => (scheme, None),
        }
    }
}

impl fmt::Display for Members {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(uri) => write!(f, "the agent {uri:?}"),
            Self::Family(scheme, _) => write!(f, "the family {scheme:?}"),
        }
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.members, f)
    }
}

/// The upkeep agent of a tenant store only says which node owns it. The node's keeper does the work, since that
/// must end in good order even when the lease does not.
async fn own_store(lease: Lease) -> Result {
    let context = &lease.0.context;
    while !lease.is_stopping() {
        match context.directory.register().guests.get(&StoreId::of(lease.name())).cloned() {
            Some(site) => {
                let _owner = site.own();
                site.retired.run_until_cancelled(lease.stopping()).await;
            }
            // It has been removed, and may come back before this agent has gone.
            None => _ = lease.rest(context.wiring.settings.heartbeat).await,
        }
    }
    Ok(())
}

/// All that an app says about its agents and its leader.
#[derive(Clone, Default)]
pub(crate) struct Agents {
    pub agents: Vec<Agent>,
    pub while_leading: Vec<Work>,
    pub election: Option<String>,
    pub capacity: Option<Capacity>,
    pub scaling: Scaling,
    pub node_name: Option<String>,
}

impl Agents {
    pub fn election(&self, app: &str) -> Result<Option<Election>, Error> {
        self.election.as_deref().map(|url| Election::open(url, app)).transpose()
    }

    pub(super) fn work_of(&self, uri: &str) -> Option<Work> {
        if uri.starts_with(STORE_AGENT) {
            return Some(erase_work(own_store));
        }
        if uri.starts_with(projections::AGENT) {
            return Some(erase_work(projections::run));
        }
        if uri.starts_with(transports::AGENT) {
            return Some(erase_work(transports::listen_alone));
        }
        let (scheme, name) = uri.split_once("://")?;
        let runs = |agent: &&Agent| [(scheme, None), (scheme, Some(name))].contains(&agent.parts());
        self.agents.iter().find(runs).map(|agent| agent.work.clone())
    }

    pub fn mistakes(&self) -> Vec<String> {
        let mut found = self.capacity.as_ref().map(Capacity::check).unwrap_or_default();
        found.extend(self.scaling.check());
        let misnamed = |what, name| Some(limits::check_name(what, name).err()?.message().to_owned());
        found.extend(self.node_name.as_deref().and_then(|name| misnamed("the node's name", name)));
        let mut seen = BTreeSet::new();
        for agent @ Agent { members, .. } in &self.agents {
            let (scheme, name) = agent.parts();
            let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
            if !(1..=64).contains(&scheme.len()) || !scheme.chars().all(plain) {
                found.push(format!(
                    "{members} needs a scheme of up to 64 small letters, digits and hyphens, as in \"poller://bank\""
                ));
                continue;
            }
            if RESERVED.contains(&scheme) {
                found.push(format!("{members} has a scheme that is kept for Postroad: choose another"));
            }
            found.extend(name.and_then(|name| misnamed("an agent's name", name)));
            let in_family = name.is_some() && self.agents.iter().any(|other| other.parts() == (scheme, None));
            if !seen.insert((scheme, name)) || in_family {
                found.push(format!("{members} is there twice, or a family has its scheme"));
            }
            if agent.refresh < Duration::from_millis(1) {
                found.push(format!("{members} cannot be refreshed more often than once a millisecond"));
            }
        }
        found
    }
}
