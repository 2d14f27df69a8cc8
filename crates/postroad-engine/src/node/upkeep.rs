//! The work that a node does in the background. Each loop paces itself by how long the store took.

use std::sync::Arc;
use std::time::Duration;

use postroad_core::store::Wake;
use postroad_core::{Counter, NodeId, Result, after, faults};
use tokio::time::{Instant, sleep, sleep_until};

use super::Backoff;
use crate::context::Context;
use crate::deploys;

const BATCH: usize = 1_000;
/// Timers that fire later than this are a fault.
const OVERDUE: Duration = Duration::from_secs(60);
/// A transaction that is older than this is reported for holding back vacuum.
const PINNING: Duration = Duration::from_secs(600);

/// The scheduler: sleeps until the next timer is due, or an earlier one is announced.
pub(super) async fn fire_timers(context: Arc<Context>) {
    let mut backoff = Backoff::default();
    while !context.stopping.is_cancelled() {
        let started = Instant::now();
        let wait = match context.store.fire(BATCH).await {
            Ok(fired) => {
                backoff = Backoff::default();
                context.monitor.count(Counter::TimersFired, fired.count);
                context.wake(if fired.count > 0 { Wake::MESSAGES } else { Wake::NONE });
                if fired.late > OVERDUE && context.probe.is_none() {
                    let message = format!("timers are firing {} s late", fired.late.as_secs());
                    context.monitor.report("", &faults::TIMERS_OVERDUE.error(message));
                }
                match fired.next {
                    // Another node is firing them, or a transaction is cancelling one.
                    Some(Duration::ZERO) if fired.count == 0 => Duration::from_millis(100),
                    next => next.unwrap_or(Duration::MAX),
                }
                .min(context.poll_interval())
            }
            Err(error) => {
                context.monitor.report("", &error);
                backoff.next(&context)
            }
        };
        // A backlog gets at most half of the time, and a stream of new timers one query in a few milliseconds.
        let (due, paced) = (after(wait), after(started.elapsed().clamp(Duration::from_millis(2), OVERDUE)));
        let woken = async {
            tokio::select! {
                biased;
                () = context.signals.scheduler.notified() => {}
                () = sleep_until(due) => {}
            }
            sleep_until(paced).await;
        };
        context.stopping.run_until_cancelled(woken).await;
    }
}

/// Removes records whose time is up, and reports what an operator should know.
pub(super) async fn tidy(context: Arc<Context>) {
    let heartbeat = context.wiring.settings.heartbeat;
    let mut wait = heartbeat;
    while context.stopping.run_until_cancelled(sleep(context.entropy.jitter(wait))).await.is_some() {
        wait = heartbeat * 15;
        if let Err(error) =
            round(&context, after(wait)).await.map(|more| wait = if more { heartbeat } else { wait })
        {
            context.monitor.report("", &error);
        }
    }
}

/// Returns whether there is more to remove.
async fn round(context: &Context, deadline: Instant) -> Result<bool> {
    // In a test harness, a type that is held back has no handler on purpose.
    if context.probe.is_none() {
        for (subject, error) in deploys::unserved(&*context.store).await? {
            context.monitor.report(&subject, &error);
        }
        if let Some(session) = context.store.pinned_by(PINNING).await? {
            context.monitor.report("", &faults::HORIZON_PINNED.error(session));
        }
    }
    while Instant::now() < deadline && !context.stopping.is_cancelled() {
        let started = Instant::now();
        if context.store.sweep(BATCH).await? < BATCH {
            return Ok(false);
        }
        context.stopping.run_until_cancelled(sleep(started.elapsed() * 4)).await;
    }
    Ok(true)
}

/// Passes other processes' notifications on, and listens again whenever that stops.
pub(super) async fn listen(context: Arc<Context>, node: NodeId) {
    let wake = |wake| context.signals.wake(wake);
    let listening = async {
        let mut backoff = Backoff::default();
        loop {
            match context.store.listen(node, &wake).await {
                Err(error) if error.is(faults::NO_NOTIFICATIONS) => {
                    return context.monitor.report("", &error);
                }
                Err(error) => {
                    let message =
                        format!("could not listen, so this node polls meanwhile: {}", error.message());
                    context.monitor.report("", &faults::NO_NOTIFICATIONS.error(message));
                }
                Ok(()) => {}
            }
            sleep(backoff.next(&context)).await;
        }
    };
    context.stopping.run_until_cancelled(listening).await;
}
