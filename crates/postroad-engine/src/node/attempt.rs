//! One attempt at a queued message or batch, from loading it to knowing what becomes of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use postroad_core::store::{Effects, Outcome, Receipt};
use postroad_core::{Counter, Error, Meta, NodeId, Timestamp, Unanswered, faults, limits};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::inventory::{Fate, Job, Ticket};
use crate::context::Context;
use crate::steps::{Class, Executed, execute};
use crate::wiring::Route;
use crate::{Delivery, Failure};

/// The bytes of large payloads that a node has in memory at once.
pub(super) const LOADED_BYTES: usize = 32 << 20;
/// A message that was running alone when this many nodes died is a dead letter.
const CRASHES_ALONE: u32 = 3;
/// After the store has failed a step its worker rests, so that an outage is not met with a storm.
const REST: Duration = Duration::from_millis(500);

/// What every attempt of one membership needs.
pub(super) struct Worker {
    pub context: Arc<Context>,
    pub node: NodeId,
    pub loaded: Semaphore,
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

pub(super) enum Verdict {
    Settled(Fate),
    /// To be committed in a group.
    Pending(Effects),
    MembershipLost,
}

impl Worker {
    pub async fn attempt(&self, jobs: Vec<Job>, time: StoreTime) -> (Vec<Job>, Verdict) {
        let (mut tickets, mut deliveries): (Vec<_>, Vec<_>) =
            jobs.into_iter().map(|j| (j.ticket, j.delivery)).unzip();
        let verdict = self.run(&mut tickets, &mut deliveries, time).await;
        let job = |(ticket, mut delivery): (Box<Ticket>, Delivery)| {
            if delivery.stored.size > limits::INLINE_BYTES && self.context.probe.is_none() {
                (delivery.stored.payload, delivery.meta) = (None, Meta::default());
            }
            Job { ticket, delivery }
        };
        (tickets.into_iter().zip(deliveries).map(job).collect(), verdict)
    }

    async fn run(
        &self,
        tickets: &mut [Box<Ticket>],
        deliveries: &mut Vec<Delivery>,
        time: StoreTime,
    ) -> Verdict {
        let (context, route) = (&self.context, tickets[0].route.clone());
        let receipts: Vec<_> = tickets.iter().map(|ticket| ticket.receipt).collect();
        let large = deliveries.iter().filter(|delivery| delivery.stored.payload.is_none());
        let bytes = large.map(|delivery| delivery.stored.size).sum::<usize>().min(LOADED_BYTES);
        let _loaded = if bytes > 0 { self.loaded.acquire_many(bytes as u32).await.ok() } else { None };
        if bytes > 0
            && let Err(error) = Box::pin(self.load(&receipts, deliveries)).await
        {
            return self.not_started(&error).await;
        }

        let mut refusal = None;
        for delivery in deliveries.iter_mut() {
            delivery.passed.clone_from(&context.wiring.passed_headers);
            match Meta::decode(delivery.stored.payload.as_ref().and_then(|payload| payload.meta.as_deref())) {
                Ok(meta) => delivery.meta = meta,
                Err(error) => {
                    refusal = Some(faults::UNDECODABLE.error(format!("its envelope is damaged: {error}")))
                }
            }
        }
        // A message that may crash the node is never in a batch, and nor is one that had expired when it began.
        let first = &deliveries[0];
        if first.stored.expires.is_some_and(|expires| expires <= time.now()) {
            if deliveries.len() > 1 {
                return Verdict::Settled(Fate::Split);
            }
            let mut effects =
                Effects { outcomes: vec![(receipts[0], Outcome::Removed("expired"))], ..Effects::default() };
            let why = if first.stored.expires == Some(first.stored.sent_at) && first.meta.call.is_some() {
                effects.outcomes[0].1 = Outcome::Removed("withdrawn");
                "was withdrawn"
            } else {
                "expired before it was handled"
            };
            tell_of_failure(first, why.into(), first.may_have_run(), &mut effects);
            return Verdict::Pending(effects);
        }
        if deliveries.iter().any(|delivery| is_final_call(delivery) && delivery.history().has_died()) {
            let why = "its instance was told that it had failed, and has gone on without it";
            refusal = Some(faults::CALL_ABANDONED.error(why));
        }
        if first.stored.alone >= CRASHES_ALONE {
            let message = format!("its node died {CRASHES_ALONE} times while running nothing else");
            refusal = Some(faults::CRASHED_NODE.error(message));
        } else if tickets[0].company() == 1 {
            let outcomes = vec![(receipts[0], Outcome::Alone(first.stored.alone + 1))];
            if let Err(error) =
                context.store.commit(self.node, &[Effects { outcomes, ..Effects::default() }]).await
            {
                return self.not_started(&error).await;
            }
        }

        let result = match refusal {
            Some(error) => Err(Failure::found(error, Class::Permanent)),
            None => {
                let turn = context.probe.as_ref().map_or(0, |probe| probe.next_turn());
                tickets.iter_mut().for_each(|ticket| (ticket.begun, ticket.turn) = (true, turn));
                execute(context, &route, deliveries, self.node, &receipts).await
            }
        };
        match result {
            Ok(Executed { effects, sent: None, .. }) => Verdict::Pending(effects),
            Ok(Executed { effects, sent: Some(sent), .. }) => {
                context.committed(std::slice::from_ref(&effects), &sent);
                Verdict::Settled(Fate::Handled)
            }
            Err(failure) => {
                if matches!(failure.class, Class::Outage | Class::Interrupted) {
                    context.stopping.run_until_cancelled(sleep(context.entropy.jitter(REST))).await;
                }
                self.failed(&route, &receipts, deliveries, &failure, time.now())
            }
        }
    }

    async fn load(&self, receipts: &[Receipt], deliveries: &mut [Delivery]) -> Result<(), Error> {
        let (wanted, large): (Vec<Receipt>, Vec<&mut Delivery>) = receipts
            .iter()
            .copied()
            .zip(deliveries)
            .filter(|(_, delivery)| delivery.stored.payload.is_none())
            .unzip();
        for (delivery, payload) in large.into_iter().zip(self.context.store.load(&wanted).await?) {
            delivery.stored.payload =
                Some(payload.ok_or_else(|| faults::CLAIM_LOST.error("a message is gone"))?);
        }
        Ok(())
    }

    async fn not_started(&self, error: &Error) -> Verdict {
        if error.is(faults::MEMBERSHIP_LOST) {
            return Verdict::MembershipLost;
        }
        self.context.monitor.report("", error);
        if error.is(faults::CLAIM_LOST) {
            return Verdict::Settled(Fate::Lost);
        }
        self.context.stopping.run_until_cancelled(sleep(self.context.entropy.jitter(REST))).await;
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
        let Context { monitor, entropy, .. } = &*self.context;
        if failure.fault == faults::MEMBERSHIP_LOST {
            return Verdict::MembershipLost;
        }
        let befalls_all = match failure.class {
            Class::Snooze(_) | Class::Outage => true,
            Class::Interrupted => deliveries.iter().all(|delivery| delivery.history().interruptions() < 2),
            Class::Retry | Class::RetryAfter(_) | Class::Permanent => false,
        };
        let splits = deliveries.len() > 1 && !befalls_all;
        if let Class::Snooze(_) = failure.class {
            monitor.count(Counter::Snoozed, deliveries.len());
        // The user did not ask for a definition's batches, so its faults count once, for the message at fault.
        } else if !(splits && route.instances) {
            let what = match deliveries {
                [one] => format!("attempt {} at {:?} {}", one.attempt(), one.name(), one.id()),
                _ => format!("a batch of {} {:?}", deliveries.len(), route.address.name),
            };
            let text = failure.text();
            monitor.report(&route.address.name, &failure.fault.error(format!("{what} failed: {text}")));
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
            if let Outcome::Dead { hold_key, .. } = &mut outcome {
                // These would hold up their undo, the start of their instance, or its cancellation and its replies.
                *hold_key &= !is_final_call(delivery)
                    && failure.fault != faults::INSTANCE_NOT_FOUND
                    && delivery.meta.to.is_none();
                if failure.fault != faults::CALL_ABANDONED {
                    // The step of an instance has no effects but its commit.
                    let why = format!("was dead-lettered: {}", failure.text());
                    tell_of_failure(delivery, why, !route.instances, &mut effects);
                }
            }
            effects.outcomes.push((*receipt, outcome));
        }
        Verdict::Pending(effects)
    }
}

/// Whether it is a call that must stay dead once it has died.
fn is_final_call(delivery: &Delivery) -> bool {
    delivery.meta.call.as_ref().is_some_and(|terms| !terms.replayable)
}

fn tell_of_failure(message: &Delivery, why: String, ran: bool, effects: &mut Effects) {
    if let Some(asker) = message.asker() {
        asker.answer(Err(Unanswered { why, ran }), effects);
    }
}
