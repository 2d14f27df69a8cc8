//! The checks of health. All but that of the main store look only at what the process already knows.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad_core::{Error, Fault, Monitor, QUIET, faults, lock};
use postroad_keyring::ProviderState;
use tokio::time::{Instant, timeout};

use super::HealthCheck;
use super::health::Finding::{self, Dead, Degraded, Healthy, Unready};
use crate::context::Context;

/// How long a store's answer is good for, and how long it is waited for.
const FRESH: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(3);
/// A state that is reported again and again is over when it has not been for this long.
const LATELY: Duration = Duration::from_secs(15);

/// It gives `None` where it does not apply.
type Check = fn(&Context) -> Option<Finding>;

const CHECKS: &[(&str, Check)] = &[
    ("node", node),
    ("runtime", |main| on_node(main, runtime(main), "it makes progress")),
    ("timers", |main| {
        let amiss = lately(main, faults::TIMERS_STALLED, QUIET);
        on_node(
            main,
            amiss.or_else(|| lately(main, faults::TIMERS_OVERDUE, LATELY)),
            "the timer service runs",
        )
    }),
    ("tasks", |main| on_node(main, lately(main, faults::TASK_RESTARTED, QUIET), "none has been restarted")),
    ("circuits", |main| on_node(main, circuits(main), "none is open")),
    ("transports", transports),
    ("keyring", keyring),
    ("other-stores", other_stores),
];

/// What the node tells the checks.
#[derive(Default)]
pub(crate) struct Vigil {
    pub phase: Mutex<Phase>,
    /// The runtime's progress when the heartbeat gave it up as stalled.
    pub stalled_at: Mutex<Option<u64>>,
    /// When the main store was last asked, and what came of it.
    asked: Arc<tokio::sync::Mutex<Option<(Instant, Finding)>>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    NoNode,
    SendOnly,
    Member,
    Rejoining,
    /// An operator has drained it, and it waits to be shut down.
    Drained,
    Stopped,
    Failed(&'static Fault, String),
}

pub(super) fn at_once(main: &Context) -> impl Iterator<Item = HealthCheck> {
    CHECKS.iter().filter_map(|(name, check)| Some(check(main)?.named(name)))
}

pub(super) fn starting(monitor: &Monitor) -> HealthCheck {
    match monitor.lately(faults::MIGRATION_WAITING, LATELY) {
        Some(waiting) => {
            Unready(Some(faults::MIGRATION_WAITING), format!("it is starting: {}", waiting.message))
        }
        None => Unready(None, "it is starting".into()),
    }
    .named("start")
}

/// A restart does not bring a store back.
pub(super) fn not_started(error: &Error) -> HealthCheck {
    let finding = if error.is_transient() { Unready } else { Dead };
    finding(Some(error.fault()), format!("it could not start: {}", error.message())).named("start")
}

fn phase(main: &Context) -> Phase {
    lock(&main.vigil.phase).clone()
}

fn on_node(main: &Context, amiss: Option<Finding>, well: &'static str) -> Option<Finding> {
    matches!(phase(main), Phase::Member | Phase::Rejoining).then(|| amiss.unwrap_or(Healthy(well)))
}

fn lately(main: &Context, fault: &'static Fault, within: Duration) -> Option<Finding> {
    main.monitor.lately(fault, within).map(|recent| Degraded(fault, recent.message))
}

fn node(main: &Context) -> Option<Finding> {
    Some(match phase(main) {
        Phase::NoNode => return None,
        Phase::Failed(fault, message) => Dead(Some(fault), message),
        Phase::Stopped => Dead(None, "it has stopped".into()),
        Phase::Drained => Unready(None, "it has drained".into()),
        _ if main.stopping.is_cancelled() => Unready(None, "it is draining".into()),
        Phase::Rejoining => {
            Unready(Some(faults::MEMBERSHIP_LOST), "it is no member, and is joining again".into())
        }
        Phase::Member => Healthy("it is a member"),
        Phase::SendOnly => Healthy("it only sends"),
    })
}

fn runtime(main: &Context) -> Option<Finding> {
    let is_stalled = *lock(&main.vigil.stalled_at) == Some(main.running.progress.load(Relaxed));
    is_stalled
        .then(|| Dead(Some(faults::RUNTIME_STALLED), "it has made no progress for the hang timeout".into()))
}

fn circuits(main: &Context) -> Option<Finding> {
    let open = main.governor.open_circuits.load(Relaxed);
    (open > 0).then(|| {
        Degraded(
            faults::CIRCUIT_OPEN,
            format!("queues paused because their steps fail or their brokers are away: {open}"),
        )
    })
}

/// A broker that is away leaves the node ready: what is sent meanwhile waits in the store.
fn transports(main: &Context) -> Option<Finding> {
    let links = &main.wiring.links;
    let amiss = links.all().find_map(|state| {
        state.setback().map(|(fault, why, _)| Degraded(fault, format!("{} is held up: {why}", state.link)))
    });
    links.all().next().and_then(|_| on_node(main, amiss, "none is held up"))
}

fn keyring(main: &Context) -> Option<Finding> {
    Some(match main.vault.provider_state()? {
        ProviderState::Well => Healthy("its provider answers"),
        ProviderState::Slow(why) => Degraded(faults::PROVIDER_SLOW, why),
        ProviderState::Down(why) => Unready(Some(faults::KEYS_UNAVAILABLE), why),
    })
}

fn other_stores(main: &Context) -> Option<Finding> {
    let register = main.directory.register();
    let braked =
        register.guests.values().filter(|site| site.brake.iter().any(|brake| brake.since().is_some()));
    let (braked, all) = (Vec::from_iter(braked.map(|site| &site.name)), register.guests.len());
    match &braked[..] {
        [] => (all > 0).then_some(Healthy("none is braked")),
        _ => {
            let message =
                format!("{} of {all} braked, such as {:?}", braked.len(), &braked[..braked.len().min(5)]);
            Some(Degraded(faults::STORE_BRAKED, message))
        }
    }
}

pub(super) async fn store(main: &Arc<Context>) -> HealthCheck {
    let finding = if phase(main) != Phase::Member {
        ask(main).await
    } else if main.governor.main_is_down.get() {
        let why = main.monitor.lately(faults::HEARTBEAT_FAILED, QUIET).map(|recent| recent.message);
        Unready(Some(faults::STORE_UNAVAILABLE), why.unwrap_or_else(|| "a heartbeat has failed".into()))
    } else {
        Healthy("it answers")
    };
    let strain = || {
        let slow = || Degraded(faults::STORE_SLOW, "its commits have slowed".into());
        lately(main, faults::STORE_FULL, LATELY).or_else(|| main.store.usage().strained.then(slow))
    };
    if let Healthy(_) = finding { strain().unwrap_or(finding) } else { finding }.named("store")
}

/// Callers that come together share one query.
async fn ask(main: &Arc<Context>) -> Finding {
    let mut asked = main.vigil.asked.clone().lock_owned().await;
    if let Some((_, finding)) = asked.as_ref().filter(|(at, _)| at.elapsed() < FRESH) {
        return finding.clone();
    }
    let (store, away) = (main.store.clone(), |why| Unready(Some(faults::STORE_UNAVAILABLE), why));
    // In a task, so that a caller that gives up neither costs a connection nor lets the next one ask again.
    let asking = tokio::spawn(async move {
        let finding = match timeout(PATIENCE, store.now()).await {
            Ok(Ok(_)) => Healthy("it answers"),
            Ok(Err(error)) => Unready(Some(error.fault()), error.message().into()),
            Err(_) => away(format!("it did not answer within {PATIENCE:?}")),
        };
        *asked = Some((Instant::now(), finding.clone()));
        finding
    });
    asking.await.unwrap_or_else(|error| away(format!("it could not be asked: {error}")))
}
