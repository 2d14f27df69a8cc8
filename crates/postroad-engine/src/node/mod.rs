//! A node: one run of a process, from joining to leaving.
//!
//! The supervisor here owns one membership at a time. A membership has a heartbeat and a dispatcher, and the
//! dispatcher owns every other task. A node that loses its membership stops all of that and joins anew.

mod attempt;
mod balance;
mod committer;
mod detector;
mod dispatcher;
mod fetcher;
mod heartbeat;
mod intake;
mod inventory;
mod upkeep;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use heartbeat::Running;
use postroad_core::store::{Outlook, StoreKind, Wake};
use postroad_core::{Error, Fault, NodeId, Result, faults, lock};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use self::dispatcher::Dispatcher;
use self::heartbeat::Heartbeat;
use crate::Bus;
use crate::context::Context;

/// A running node. Dropping it begins a shutdown that nobody waits for.
#[must_use = "dropping a node shuts it down"]
pub struct Node {
    bus: Bus,
    supervisor: JoinHandle<()>,
    /// Closes when the supervisor ends; by then it holds the error that ended it, if one did.
    failure: watch::Receiver<Option<(&'static Fault, String)>>,
}

/// Why a membership ended.
#[derive(Clone, Debug, PartialEq, Eq)]
enum End {
    Stopped,
    /// Evicted, by another node or by itself.
    Lost,
    Replaced,
    Failed(String),
}

/// The growing wait between tries at something that the store failed.
#[derive(Debug, Default)]
struct Backoff(u32);

impl Backoff {
    fn next(&mut self, context: &Context) -> Duration {
        self.0 = (self.0 + 1).min(6);
        context.entropy.jitter(Duration::from_millis(25 << self.0))
    }
}

impl Node {
    pub(crate) async fn start(context: Arc<Context>) -> Result<Self> {
        let id = context.entropy.node_id();
        // A harness has done so, and starts many nodes.
        if context.probe.is_none() {
            crate::instances::schedules::declare(&context).await?;
        }
        join(&context, id).await?;
        let (report, failure) = watch::channel(None);
        let bus = Bus(context.clone());
        let supervisor = tokio::spawn(async move {
            report.send_replace(Some((faults::NODE_FAILED, "the node's task was stopped".to_owned())));
            let result = supervise(&context, id).await.inspect_err(|error| context.monitor.report("", error));
            if context.probe.is_none() {
                context.store.close().await;
            }
            report.send_replace(result.err().map(|error| (error.fault(), error.message().to_owned())));
        });
        Ok(Self { bus, supervisor, failure })
    }

    /// The bus of this node's app. Clone it to send from elsewhere.
    pub fn bus(&self) -> &Bus {
        &self.bus
    }

    /// Waits until nothing that this node can handle is ready, running on any node, or waiting for a retry.
    /// Delayed messages, paused queues and keys held by dead letters do not count.
    pub async fn until_idle(&self) -> Result<()> {
        self.until(|outlook| !outlook.busy && !outlook.retrying).await.map(drop)
    }

    /// Runs until the process gets Ctrl-C or SIGTERM and then shuts down, or until the node fails.
    pub async fn run(self) -> Result<()> {
        tokio::select! {
            () = signal() => self.shutdown().await,
            result = self.stopped() => result,
        }
    }

    /// Takes no more work, gives running steps until the drain timeout, and hands the rest back at once.
    pub async fn shutdown(self) -> Result<()> {
        self.bus.0.stopping.cancel();
        self.stopped().await
    }

    /// Completes when the node has stopped. It stops by itself only with an error, as when a new Solo node
    /// replaces it; an outage of the store does not stop it.
    pub async fn stopped(&self) -> Result<()> {
        let mut failure = self.failure.clone();
        while failure.changed().await.is_ok() {}
        let failure = failure.borrow().clone();
        failure.map_or(Ok(()), |(fault, message)| Err(fault.error(message)))
    }

    /// Stops every task at once and tells nobody, as `kill -9` would.
    #[doc(hidden)]
    pub async fn crash(mut self) {
        self.supervisor.abort();
        let _ = (&mut self.supervisor).await;
    }

    pub(crate) async fn until(&self, done: impl Fn(&Outlook) -> bool) -> Result<Outlook> {
        let context = &self.bus.0;
        let (mut pause, longest) = (Duration::from_millis(1), Duration::from_millis(100));
        loop {
            if let Some(probe) = &context.probe {
                let _ = timeout(longest, probe.quiet.notified()).await;
            }
            let lanes = context.wiring.lanes(&lock(&context.paused));
            match context.store.outlook(&lanes).await {
                Ok(outlook) if done(&outlook) => return Ok(outlook),
                Err(error) if !error.is_transient() => return Err(error),
                _ => {}
            }
            tokio::select! {
                biased;
                result = self.stopped() => return result.map(|()| Outlook::default()),
                () = std::future::ready(()), if context.probe.is_some() => {}
                () = sleep(pause) => pause = longest.min(pause * 2),
            }
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.bus.0.stopping.cancel();
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("app", &self.bus.0.wiring.app).finish_non_exhaustive()
    }
}

async fn signal() {
    #[cfg(unix)]
    let terminate = async {
        tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate()).ok()?.recv().await
    };
    #[cfg(not(unix))]
    let terminate = std::future::pending::<Option<()>>();
    tokio::select! {
        Ok(()) = tokio::signal::ctrl_c() => {}
        Some(()) = terminate => {}
        else => std::future::pending().await,
    }
}

fn is_solo(context: &Context) -> bool {
    context.wiring.settings.solo || context.store.kind() == StoreKind::Sqlite
}

async fn join(context: &Context, id: NodeId) -> Result<()> {
    context.store.join(id, &context.wiring.profile(is_solo(context))).await?;
    context.store.announce(Wake::NODES);
    tracing::info!(target: "postroad", node = %id, app = context.wiring.app, "joined");
    Ok(())
}

fn replaced() -> Error {
    faults::NODE_REPLACED.error("a new Solo node of this app has started, so this one has stopped")
}

async fn supervise(context: &Arc<Context>, mut id: NodeId) -> Result<()> {
    loop {
        let mut heartbeat = Heartbeat::start(context, id)?;
        let end = Dispatcher::new(context, id).run(&mut heartbeat).await;
        let replaced_meanwhile = heartbeat.leave().await == Some(End::Replaced);
        context.store.announce(Wake::NODES);
        match end {
            End::Stopped => return Ok(()),
            End::Failed(why) => return Err(faults::NODE_FAILED.error(why)),
            End::Lost if !replaced_meanwhile => {}
            End::Lost | End::Replaced => return Err(replaced()),
        }
        let message = format!("node {id} is no longer a member, and joins again as a new node");
        context.monitor.report("", &faults::MEMBERSHIP_LOST.error(message));
        let old = std::mem::replace(&mut id, context.entropy.node_id());
        let mut backoff = Backoff::default();
        loop {
            match context.stopping.run_until_cancelled(rejoin(context, old, id)).await {
                None => return Ok(()),
                Some(Ok(())) => break,
                Some(Err(error)) if error.is(faults::NODE_REPLACED) => return Err(error),
                Some(Err(error)) => context.monitor.report("", &error),
            }
            context.stopping.run_until_cancelled(sleep(backoff.next(context))).await;
        }
    }
}

/// Joins again, unless that would fence a Solo node that started later.
async fn rejoin(context: &Context, old: NodeId, new: NodeId) -> Result<()> {
    if context.wiring.settings.solo {
        let app = context.wiring.app.as_ref();
        let mut others =
            context.store.members().await?.into_iter().filter(|(id, _)| ![old, new].contains(id));
        if others.any(|(_, other)| other.solo && Some(&other.app) == app) {
            return Err(replaced());
        }
    }
    join(context, new).await
}
