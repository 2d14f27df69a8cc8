//! What a schedule does when its timer is due, its message has ended, or it is given an order.

use std::time::Duration;

use postroad_core::store::Record;
use postroad_core::{CallTerms, Counter, Error, Timestamp, faults};
use serde::{Deserialize, Serialize};

use super::rule::Times;
use super::{Missed, Order, Overlap, Plan};
use crate::instances::Turn;
use crate::instances::progress::Progress;
use crate::instances::runner::{Happening, failed};
use crate::instances::turn::kept_json;
use crate::steps::decode;
use crate::{Message, Result};

const TIMER: &str = "postroad.next";
/// How late an occurrence may be sent under [`Missed::Skip`].
const GRACE: Duration = Duration::from_secs(60);
/// The most occurrences that one turn sends.
const AT_ONCE: usize = 10;

/// It is a stored format.
#[derive(Serialize, Deserialize)]
struct State {
    plan: Plan,
    paused: bool,
    /// An occurrence that was asked for by hand has yet to be sent.
    triggered: bool,
    /// The first occurrence that has been neither sent nor skipped.
    next: Option<Timestamp>,
    /// The latest that has.
    last: Option<Timestamp>,
}

impl State {
    fn of(record: &Record) -> Result<Self, Error> {
        serde_json::from_str(&record.state).map_err(|error| {
            faults::STATE_UNREADABLE.error(format!("the schedule {} cannot be read: {error}", record.id))
        })
    }
}

pub(in crate::instances) fn apply(turn: &mut Turn<'_>, happening: Happening<'_>) -> Result {
    let (order, plan) = match happening {
        Happening::Message(input) if input.name == Plan::NAME => (None, Some(decode::<Plan>(turn.delivery)?)),
        Happening::Message(_) => (Some(decode::<Order>(turn.delivery)?), None),
        _ => (None, None),
    };
    if let Some(Order::Remove) = order {
        turn.complete();
        return Ok(());
    }
    let mut state = match plan.clone().filter(|_| turn.is_new()) {
        Some(plan) => State { plan, paused: false, triggered: false, next: None, last: None },
        None => State::of(&turn.instance.record).map_err(failed)?,
    };
    let (now, planned) = (turn.now, plan.is_some());
    if let Some(plan) = plan {
        plan.message.message().seal(turn.context, plan.publish).map_err(failed)?;
        state.plan = plan;
    }
    let times = state.plan.rule.times(turn.instance.record.started).map_err(|why| {
        failed(faults::STATE_UNREADABLE.error(format!("the schedule {} cannot go on: {why}", turn.id())))
    })?;
    let resumed = matches!(order, Some(Order::Resume)) && std::mem::take(&mut state.paused);
    state.paused |= matches!(order, Some(Order::Pause));
    state.triggered |= matches!(order, Some(Order::Trigger));
    if planned || resumed || state.paused {
        // What was due under the old rule and is still owed is owed under the new one.
        let from = state.next.map_or(now, |next| now.min(next.minus(Duration::from_micros(1))));
        state.next = times.after(from.max(state.last.unwrap_or_default())).filter(|_| !state.paused);
    }

    if state.triggered && !is_busy(turn, &state.plan) {
        state.triggered = false;
        send(turn, &state.plan, now);
    }
    let waited = matches!(happening, Happening::Answered(..)) && state.plan.overlap == Overlap::Wait;
    catch_up(turn, &mut state, &times, waited);
    let waits =
        |next: &Timestamp| *next <= now && state.plan.overlap == Overlap::Wait && is_busy(turn, &state.plan);
    let due = state.next.filter(|next| !waits(next));
    if turn.instance.progress.timers.get(TIMER).map(|timer| timer.due) != due {
        match due {
            Some(due) => turn.schedule_notice(TIMER, due),
            None => _ = turn.cancel_timer(TIMER),
        }
    }
    turn.instance.record.state = kept_json("the schedule", &state).map_err(failed)?.get().into();
    Ok(())
}

fn is_busy(turn: &Turn<'_>, plan: &Plan) -> bool {
    plan.overlap != Overlap::Allow && !turn.instance.progress.calls.is_empty()
}

/// Sends or skips the occurrences that are due. `waited` says that they are late because they were told to wait.
fn catch_up(turn: &mut Turn<'_>, state: &mut State, times: &Times, waited: bool) {
    let (now, plan) = (turn.now, &state.plan);
    for _ in 0..AT_ONCE {
        let Some(first) = state.next.filter(|next| *next <= now) else { return };
        let busy = is_busy(turn, plan);
        if busy && plan.overlap == Overlap::Wait {
            return;
        }
        let time = if plan.missed == Missed::All && !busy { first } else { times.latest(first, now) };
        let too_late = plan.missed == Missed::Skip && !waited && now.since(time) >= GRACE;
        if busy || too_late || time != first {
            let why = if busy { "its last message has not ended" } else { "it could not be sent in time" };
            let (first, name) = (shown(first), name(&turn.instance.progress));
            let bound = if busy || too_late { "up to" } else { "until before" };
            let what =
                format!("named {name:?} skipped what was due from {first} {bound} {}: {why}", shown(time));
            turn.report(faults::OCCURRENCE_SKIPPED, &what);
        }
        if !(busy || too_late) {
            send(turn, plan, time);
        }
        (state.last, state.next) = (Some(time), times.after(time));
    }
}

fn send(turn: &mut Turn<'_>, plan: &Plan, time: Timestamp) {
    let mut message = plan.message.message();
    message.meta.occurrence = Some(time);
    turn.output.count(Counter::OccurrencesSent);
    if plan.publish {
        turn.publish(message);
    } else if plan.overlap == Overlap::Allow {
        turn.send(message);
    } else {
        message.meta.call = Some(CallTerms { replayable: true, ..CallTerms::default() });
        turn.make_call(message, 0);
    }
}

fn shown(time: Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_microsecond(time.micros()).unwrap_or(jiff::Timestamp::MAX)
}

fn name(progress: &Progress) -> &str {
    let name = progress.correlations.first().and_then(|lookup| lookup.value()?.1.as_str());
    name.unwrap_or_default()
}

/// A schedule as an operator sees it.
#[derive(Clone, Debug)]
pub struct ScheduleReport {
    /// `app/name`.
    pub name: String,
    pub rule: String,
    /// The type of its message.
    pub message: String,
    pub missed: Missed,
    pub overlap: Overlap,
    pub paused: bool,
    /// It is known that the message of an occurrence has not ended.
    pub running: bool,
    pub next: Option<Timestamp>,
    pub last: Option<Timestamp>,
}

impl ScheduleReport {
    pub fn of(record: &Record) -> Result<Self, Error> {
        let (State { plan, paused, next, last, .. }, progress) = (State::of(record)?, Progress::of(record)?);
        let app = record.definition.split('/').next().unwrap_or_default();
        Ok(Self {
            name: format!("{app}/{}", name(&progress)),
            rule: plan.rule.to_string(),
            message: plan.message.content.name,
            missed: plan.missed,
            overlap: plan.overlap,
            paused,
            running: !progress.calls.is_empty(),
            next,
            last,
        })
    }
}
