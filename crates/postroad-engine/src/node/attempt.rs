//! One attempt at a queued message or batch, from loading it to knowing what becomes of it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad_core::ledger::Line;
use postroad_core::store::{Effects, OVERDUE, Outcome, Receipt};
use postroad_core::{Counter, Error, Meta, NodeId, Timestamp, Unanswered, faults, limits};
use tokio::time::{Instant, sleep, timeout};

use super::inventory::{Fate, Job, Ticket};
use crate::context::Context;
use crate::governor::{Health, LOADED_BYTES, Turn};
use crate::limits::Desk;
use crate::steps::{Class, Executed, Obstacle, conclude, execute};
use crate::tenants::{destined_for, relay};
use crate::wiring::Route;
use crate::{Delivery, Failure};

/// A message that was running alone when this many nodes died is a dead letter.
const CRASHES_ALONE: u32 = 3;
/// After the store has failed a step its worker rests, so that an outage is not met with a storm.
const REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(10);

/// In heartbeats: how long a message waits for its disabled tenant, and a retry that is over the budget.
const PUT_OFF: u32 = 15;

/// What every attempt of one membership needs.
pub(super) struct Worker {
    pub context: Arc<Context>,
    pub node: NodeId,
    pub turn: Mutex<Option<Turn>>,
    pub desk: Desk,
    /// What it has put messages off for, by its first line, each with how many of those are not yet committed.
    pub obstacles: Mutex<BTreeMap<Line, (Obstacle, usize)>>,
}

/// The store's time, as last read and counted on from there.
#[derive(Clone, Copy, Debug)]
pub(super) struct StoreTime(pub Timestamp, pub Instant);

impl StoreTime {
    pub fn now(self) -> Timestamp {
        self.0.plus(self.1.elapsed())
    }

    /// Takes into account that a test harness may have moved the clock since it was read.
    pub fn after_leaps(self, context: &Context) -> Self {
        let leapt_to = context.probe.as_ref().map(|probe| Timestamp::from(probe.leapt_to.load(Relaxed)));
        leapt_to.filter(|time| *time > self.now()).map_or(self, |time| Self(time, Instant::now()))
    }
}

pub(super) fn is_late(delivery: &Delivery, now: Timestamp) -> bool {
    now.since(delivery.stored.due) > OVERDUE
}

pub(super) enum Verdict {
    Settled(Fate),
    /// To be committed in a group.
    Pending(Effects),
    /// It has not begun, and is to wait for the permits that its first ticket names.
    Gated,
    MembershipLost,
}

/// A step's part in its queue's circuit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trial {
    /// If it probes an open circuit: how long its message is to wait should it fail.
    pub probe: Option<Duration>,
    pub health: Health,
    /// The store has failed it.
    pub rests: bool,
}

impl Worker {
    pub async fn attempt(&self, jobs: Vec<Job>, time: StoreTime, trial: &mut Trial) -> (Vec<Job>, Verdict) {
        let (mut tickets, mut deliveries): (Vec<_>, Vec<_>) =
            jobs.into_iter().map(|j| (j.ticket, *j.delivery)).unzip();
        let mut verdict = self.run(&mut tickets, &mut deliveries, time, trial).await;
        // Only now, when it holds nothing that the steps of other stores need.
        if trial.rests {
            Box::pin(self.context.stopping.run_until_cancelled(self.rest())).await;
        }
        if let Verdict::Pending(effects) = &mut verdict {
            conclude(&self.context, &deliveries, effects);
        }
        let job = |(ticket, mut delivery): (Box<Ticket>, Delivery)| {
            if delivery.stored.size > limits::INLINE_BYTES && self.context.probe.is_none() {
                (delivery.stored.payload, delivery.meta) = (None, Meta::default());
            }
            // No data key is kept for longer than its step, but for a harness, which shows what was handled.
            if self.context.probe.is_none() {
                delivery.keys = Default::default();
            }
            Job { ticket, delivery: Box::new(delivery) }
        };
        (tickets.into_iter().zip(deliveries).map(job).collect(), verdict)
    }

    /// While the heartbeat fails too, that is enough to find out when the store is back.
    async fn rest(&self) {
        let Context { entropy, site, governor, .. } = &*self.context;
        let _ = timeout(LONGEST_REST, governor.main_is_down.other_than(&true)).await;
        sleep(entropy.jitter(REST).max(site.brake_wait())).await;
    }

    async fn run(
        &self,
        tickets: &mut [Box<Ticket>],
        deliveries: &mut Vec<Delivery>,
        time: StoreTime,
        trial: &mut Trial,
    ) -> Verdict {
        let (context, route) = (&self.context, tickets[0].route.clone());
        let (mut _worker, mut pass) = (None, tickets[0].pass.take());
        if context.directory.has_guests() {
            // It would only keep the whole node waiting.
            if tickets[0].company() == 1 && !context.site.brake_wait().is_zero() {
                trial.rests = true;
                return Verdict::Settled(Fate::Again);
            }
            let worker = context.governor.worker(&route.address.queue, tickets[0].company() == 1);
            _worker = Box::pin(context.stopping.run_until_cancelled(worker)).await;
            if _worker.is_none() {
                return Verdict::Settled(Fate::Again);
            }
        }
        let receipts: Arc<[_]> = tickets.iter().map(|ticket| ticket.receipt).collect();
        let large = deliveries.iter().filter(|delivery| delivery.stored.payload.is_none());
        let bytes = large.map(|delivery| delivery.stored.size).sum::<usize>().min(LOADED_BYTES);
        let _loaded =
            if bytes > 0 { context.governor.loaded.acquire_many(bytes as u32).await.ok() } else { None };
        if bytes > 0
            && let Err(error) = Box::pin(self.load(&receipts, deliveries)).await
        {
            return self.not_started(&error, trial);
        }

        let mut refusal = None;
        for delivery in deliveries.iter_mut() {
            delivery.passed.clone_from(&context.wiring.passed_headers);
            match delivery.stored.meta() {
                Ok(meta) => delivery.meta = meta,
                Err(error) => {
                    refusal = Some(faults::UNDECODABLE.error(format!("its envelope is damaged: {error}")))
                }
            }
        }
        let may_stray = context.directory.has_guests() || deliveries[0].tenant().is_some();
        let is_cancelled = |delivery: &Delivery| delivery.stored.is_withdrawn();
        if may_stray
            && refusal.is_none()
            && !deliveries.iter().any(is_cancelled)
            && !relay::is_parcel(&route.address)
        {
            match Box::pin(self.send_home(&route, &receipts, deliveries)).await {
                Ok(None) => {}
                Ok(Some(verdict)) => return verdict,
                Err(error) if error.is(faults::TENANT_DISABLED) => {
                    let wait =
                        Class::Wait(context.entropy.jitter(context.wiring.settings.heartbeat * PUT_OFF));
                    return self.failed(
                        &route,
                        &receipts,
                        deliveries,
                        &Failure::found(error, wait),
                        time.now(),
                    );
                }
                // The messages of a store that has been removed stay as they are.
                Err(error) if error.is(faults::UNKNOWN_TENANT) && context.directory.lists(&context.site) => {
                    refusal = Some(error)
                }
                Err(error) => return self.not_started(&error, trial),
            }
        }
        if let Some(verdict) = self.halted(&receipts, deliveries, true) {
            return verdict;
        }
        // A message that may crash the node is never in a batch, and nor is one that had expired when it began.
        let has_expired =
            |delivery: &Delivery| delivery.stored.expires.is_some_and(|expires| expires <= time.now());
        if deliveries.iter().any(has_expired) {
            return remove(&receipts, deliveries, "expired", "expired before it was handled");
        }
        if let Some(verdict) = self.unlock(&route, &receipts, deliveries).await {
            return verdict;
        }
        if pass.is_none() && refusal.is_none() && !route.limits.is_empty() {
            match self.permits(&mut tickets[0], &deliveries[0]) {
                Ok(None) => return Verdict::Gated,
                Ok(granted) => pass = granted,
                Err(error) => refusal = Some(error),
            }
        }
        if deliveries.iter().any(|delivery| delivery.meta.unique.is_some()) {
            let granted = context.permits.needs(&route.limits, &deliveries[0]).ok();
            if let Err(error) = Box::pin(self.end_waits(&receipts, deliveries)).await {
                return self.not_started(&error, trial);
            }
            if let Some(verdict) = self.unlock(&route, &receipts, deliveries).await {
                return verdict;
            }
            // Its latest body may have another value.
            if context.permits.needs(&route.limits, &deliveries[0]).ok() != granted {
                return Verdict::Settled(Fate::Again);
            }
        }
        let first = &deliveries[0];
        if deliveries.iter().any(|delivery| is_final_call(delivery) && delivery.history().has_died()) {
            let why = "its instance was told that it had failed, and has gone on without it";
            refusal = Some(faults::CALL_ABANDONED.error(why));
        }
        if first.stored.alone >= CRASHES_ALONE {
            let message = format!("its node died {CRASHES_ALONE} times while running nothing else");
            refusal = Some(faults::CRASHED_NODE.error(message));
        } else if tickets[0].company() == 1 {
            let outcomes = vec![(receipts[0], Outcome::Alone(first.stored.alone + 1))];
            let marked = [Effects { outcomes, ..Effects::default() }];
            if let Err(error) = Box::pin(context.guard(true, context.store.commit(self.node, &marked))).await
            {
                return self.not_started(&error, trial);
            }
        }

        if first.meta.causation.is_none() && first.meta.instance.is_none() && !is_late(first, time.now()) {
            context.governor.saw_fresh_work();
        }

        let result = match refusal {
            Some(error) => Err(Failure::found(error, Class::Permanent)),
            None if pass.as_ref().is_some_and(|pass| !pass.begin()) => {
                trial.rests = true;
                return Verdict::Settled(Fate::Again);
            }
            None => {
                let turn = context.probe.as_ref().map_or(0, |probe| probe.next_turn());
                tickets.iter_mut().for_each(|ticket| (ticket.begun, ticket.turn) = (true, turn));
                execute(context, &route, deliveries, self.node, &receipts).await
            }
        };
        if result.is_ok() {
            trial.health = Health::Sound;
        }
        match result {
            Ok(Executed { effects, shipment: Some(shipment), .. }) => {
                self.sort_out(shipment, effects, (tickets, deliveries), time.now(), trial)
            }
            Ok(Executed { effects, sent: None, .. }) => Verdict::Pending(effects),
            Ok(Executed { effects, sent: Some(sent), .. }) => {
                context.committed(std::slice::from_ref(&effects), &sent);
                if let Some(probe) = &context.probe {
                    deliveries.iter().for_each(|delivery| probe.handled(tickets[0].turn, delivery));
                }
                Verdict::Settled(Fate::Handled)
            }
            Err(mut failure) => {
                let is_held = ![faults::MEMBERSHIP_LOST, faults::CLAIM_LOST].contains(&failure.fault);
                if let Some(verdict) = is_held.then(|| self.halted(&receipts, deliveries, false)).flatten() {
                    return verdict;
                }
                match failure.class {
                    Class::Outage | Class::Interrupted => trial.rests = true,
                    Class::Retry | Class::RetryAfter(_) if is_the_handlers(&failure) => {
                        trial.health = Health::Failed(deliveries[0].id());
                        // A batch is split instead, or one bad message would keep its circuit open.
                        failure.class =
                            trial.probe.filter(|_| deliveries.len() == 1).map_or(failure.class, Class::Wait);
                    }
                    _ => {}
                }
                self.failed(&route, &receipts, deliveries, &failure, time.now())
            }
        }
    }

    /// Fetches the keys of the messages, unless they are only passed on. One that has been erased ends here.
    async fn unlock(
        &self,
        route: &Route,
        receipts: &[Receipt],
        deliveries: &mut [Delivery],
    ) -> Option<Verdict> {
        if route.relays || relay::is_parcel(&route.address) {
            return None;
        }
        let wanted = deliveries.iter_mut().map(Delivery::want_keys).filter(|keys| !keys.is_empty());
        self.context.unlock(Vec::from_iter(wanted), None).await;
        let is_erased = deliveries.iter().any(|delivery| delivery.keys.erased(delivery.body()).is_some());
        is_erased.then(|| remove(receipts, deliveries, "erased", "was erased before it was handled"))
    }

    /// Has messages relayed that belong in another store. Returns `None` if they are at home.
    async fn send_home(
        &self,
        route: &Route,
        receipts: &[Receipt],
        deliveries: &mut [Delivery],
    ) -> Result<Option<Verdict>, Error> {
        let (context, mut homes) = (&self.context, Vec::new());
        for delivery in deliveries.iter() {
            let instance = destined_for(&delivery.meta, delivery.name(), delivery.tenant());
            homes.push(
                context.directory.home(&context.site, instance, route.ancillary, delivery.tenant()).await?,
            );
        }
        let strays = homes.iter().filter(|home| home.id != context.site.id).count();
        if strays < homes.len() {
            return Ok((strays > 0).then_some(Verdict::Settled(Fate::Split)));
        }
        if deliveries.iter().any(|delivery| delivery.meta.unique.is_some()) {
            self.end_waits(receipts, deliveries).await?;
        }
        let mut effects = Effects::default();
        for ((delivery, home), receipt) in deliveries.iter_mut().zip(homes).zip(receipts) {
            effects.letters.push(relay::forward(context, &home.name, delivery));
            effects.outcomes.push((*receipt, Outcome::Done));
            (delivery.passed_over, delivery.relayed) = (true, true);
        }
        Ok(Some(Verdict::Pending(effects)))
    }

    async fn load(&self, receipts: &[Receipt], deliveries: &mut [Delivery]) -> Result<(), Error> {
        let (wanted, large): (Vec<Receipt>, Vec<&mut Delivery>) = receipts
            .iter()
            .copied()
            .zip(deliveries)
            .filter(|(_, delivery)| delivery.stored.payload.is_none())
            .unzip();
        let payloads = self.context.guard(false, self.context.store.load(&wanted)).await?;
        for (delivery, payload) in large.into_iter().zip(payloads) {
            delivery.stored.payload =
                Some(payload.ok_or_else(|| faults::CLAIM_LOST.error("a message is gone"))?);
        }
        Ok(())
    }

    fn not_started(&self, error: &Error, trial: &mut Trial) -> Verdict {
        if error.is(faults::MEMBERSHIP_LOST) {
            return Verdict::MembershipLost;
        }
        self.context.monitor.report("", error);
        if error.is(faults::CLAIM_LOST) {
            return Verdict::Settled(Fate::Lost);
        }
        trial.rests = true;
        Verdict::Settled(Fate::Again)
    }

    /// What becomes of messages whose step failed.
    pub fn failed(
        &self,
        route: &Route,
        receipts: &[Receipt],
        deliveries: &[Delivery],
        failure: &Failure,
        now: Timestamp,
    ) -> Verdict {
        let Context { monitor, entropy, governor, wiring, .. } = &*self.context;
        if failure.fault == faults::MEMBERSHIP_LOST {
            return Verdict::MembershipLost;
        }
        let befalls_all = match failure.class {
            Class::Snooze(_) | Class::Wait(_) | Class::Outage => true,
            Class::Interrupted => deliveries.iter().all(|delivery| delivery.history().interruptions() < 2),
            Class::Retry | Class::RetryAfter(_) | Class::Permanent => false,
        };
        let splits = deliveries.len() > 1 && !befalls_all;
        if let Class::Snooze(_) = failure.class {
            monitor.count(Counter::Snoozed, deliveries.len());
        // The user did not ask for a definition's batches, so its faults count once, for the message at fault.
        } else if !(splits && route.internal) {
            let what = match deliveries {
                [one] => format!("attempt {} at {:?} {}", one.attempt(), one.name(), one.id()),
                _ => format!("a batch of {} {:?}", deliveries.len(), route.address.name),
            };
            let is_free = matches!(failure.class, Class::Wait(_) | Class::Outage);
            let (how, text) =
                (if is_free { "has to wait, and is not counted" } else { "failed" }, failure.text());
            monitor.report(&route.address.name, &failure.fault.error(format!("{what} {how}: {text}")));
        }
        if failure.fault == faults::CLAIM_LOST {
            return Verdict::Settled(Fate::Lost);
        }
        if failure.fault == faults::SHUTDOWN_DEADLINE {
            return Verdict::Settled(Fate::Again);
        }
        if splits {
            return Verdict::Settled(Fate::Split);
        }
        let mut effects = Effects::default();
        for (receipt, delivery) in receipts.iter().zip(deliveries) {
            let mut outcome = route.policy.judge(failure, delivery.history(), now, entropy);
            let put_off = wiring.settings.heartbeat * PUT_OFF;
            if let Outcome::Retry { delay, .. } = &mut outcome
                && (failure.class == Class::Retry && *delay < put_off)
                && !governor.step_retries.allow(monitor)
            {
                *delay = entropy.jitter(put_off);
            }
            if let Outcome::Dead { hold_key, .. } = &mut outcome {
                // These would hold up their undo, the start of their instance, or its cancellation and its replies.
                *hold_key &= !is_final_call(delivery)
                    && failure.fault != faults::INSTANCE_NOT_FOUND
                    && delivery.meta.to.is_none();
                if failure.fault != faults::CALL_ABANDONED {
                    // The step of an instance has no effects but its commit.
                    let why = format!("was dead-lettered: {}", failure.text());
                    tell_of_failure(delivery, why, !route.internal || route.relays, &mut effects);
                }
            }
            effects.outcomes.push((*receipt, outcome));
        }
        Verdict::Pending(effects)
    }
}

/// Removes a message unhandled, once it is no longer in a batch.
fn remove(receipts: &[Receipt], deliveries: &[Delivery], reason: &'static str, why: &str) -> Verdict {
    let [only] = deliveries else { return Verdict::Settled(Fate::Split) };
    let mut effects =
        Effects { outcomes: vec![(receipts[0], Outcome::Removed(reason))], ..Effects::default() };
    tell_of_failure(only, why.into(), only.may_have_run(), &mut effects);
    Verdict::Pending(effects)
}

/// Whether it may say something about what the handler depends on.
fn is_the_handlers(failure: &Failure) -> bool {
    [faults::STEP_FAILED, faults::STEP_TIMED_OUT, faults::STEP_PANICKED].contains(&failure.fault)
}

/// Whether it is a call that must stay dead once it has died.
fn is_final_call(delivery: &Delivery) -> bool {
    delivery.meta.call.as_ref().is_some_and(|terms| !terms.replayable)
}

pub(super) fn tell_of_failure(message: &Delivery, why: String, ran: bool, effects: &mut Effects) {
    if let Some(asker) = message.asker() {
        asker.answer(Err(Unanswered { why, ran }), effects);
    }
}
