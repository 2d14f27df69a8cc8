//! What stands between a message that is at home and its handler: orders, limits, and twins.

use std::time::Duration;

use postroad_core::groups::Halt;
use postroad_core::ledger::Line;
use postroad_core::store::{Effects, Outcome, Receipt};
use postroad_core::{Meta, Result, lock};

use super::attempt::{Verdict, Worker, tell_of_failure};
use super::inventory::{Fate, Ticket};
use crate::Delivery;
use crate::limits::{LONGEST_PUT_OFF, Pass, Suit};
use crate::steps::Obstacle;
use crate::tenants::relay;

impl Worker {
    /// What becomes of messages of which any is cancelled or paused. A parcel may have been delivered already, so only the
    /// store that it goes to can halt its message.
    pub fn halted(&self, receipts: &[Receipt], deliveries: &[Delivery], pauses_too: bool) -> Option<Verdict> {
        let halt_of = |delivery: &Delivery| {
            let halt =
                Some(self.context.halt_of(delivery)).filter(|halt| pauses_too || *halt != Halt::Paused);
            halt.filter(|_| !relay::is_parcel(&delivery.stored.address))
        };
        let halt = deliveries.iter().filter_map(halt_of).max().filter(|halt| *halt != Halt::None)?;
        if deliveries.iter().any(|delivery| halt_of(delivery) != Some(halt)) {
            return Some(Verdict::Settled(Fate::Split));
        }
        let mut effects = Effects::default();
        for (receipt, delivery) in receipts.iter().zip(deliveries) {
            let outcome = match delivery.meta.group.as_ref().filter(|_| halt == Halt::Paused) {
                Some(group) => {
                    let (line, delay) =
                        (Line::of_members(&group.name), self.context.entropy.jitter(LONGEST_PUT_OFF));
                    self.put_off(line, delay, || Obstacle::Paused((**group).clone()))
                }
                None => {
                    let reason = if delivery.meta.call.is_some() { "withdrawn" } else { "cancelled" };
                    tell_of_failure(delivery, format!("was {reason}"), delivery.may_have_run(), &mut effects);
                    Outcome::Removed(reason)
                }
            };
            effects.outcomes.push((*receipt, outcome));
        }
        Some(Verdict::Pending(effects))
    }

    /// The outcome of one message. It is called back if the obstacle goes, though that be before the commit.
    pub fn put_off(&self, line: Line, delay: Duration, obstacle: impl FnOnce() -> Obstacle) -> Outcome {
        lock(&self.obstacles).entry(line.family().0).or_insert_with(|| (obstacle(), 0)).1 += 1;
        Outcome::PutOff { delay, line }
    }

    /// The permits of a step that needs any. If they are not at hand, the ticket is left with what it must wait for.
    pub fn permits(&self, ticket: &mut Ticket, first: &Delivery) -> Result<Option<Pass>> {
        let needs = self.context.permits.needs(&ticket.route.limits, first)?;
        let (priority, lane, suspect) = (first.priority(), ticket.receipt.home(), ticket.suspicion > 0);
        let suit = Suit { needs, priority, lane, suspect, weight: 0 };
        Ok(self.desk.try_pass(suit).map_err(|suit| ticket.suit = Some(Box::new(suit))).ok())
    }

    /// Ends the wait of the unique ones among these messages, and gives them their latest bodies.
    pub async fn end_waits(&self, receipts: &[Receipt], deliveries: &mut [Delivery]) -> Result<()> {
        let twins =
            |it: &Delivery| Some(it.meta.unique.as_ref()?.id(it.queue(), it.name(), it.tenant(), it.key()));
        let unique = receipts
            .iter()
            .zip(deliveries)
            .filter(|(_, delivery)| !relay::is_parcel(&delivery.stored.address));
        let unique = unique.filter_map(|(receipt, delivery)| Some(((*receipt, twins(delivery)?), delivery)));
        let (asked, unique): (Vec<_>, Vec<_>) = unique.unzip();
        if asked.is_empty() {
            return Ok(());
        }
        let payloads = self.context.guard(true, self.context.store.end_waits(&asked)).await?;
        for (delivery, payload) in unique.into_iter().zip(payloads) {
            delivery.meta = Meta::decode(payload.meta.as_deref()).unwrap_or_default();
            (delivery.stored.size, delivery.stored.payload) = (payload.size(), Some(payload));
        }
        Ok(())
    }
}
