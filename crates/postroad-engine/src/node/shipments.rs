//! Ending a relay's step, in which the broker has taken some messages and not others.

use postroad_core::Timestamp;
use postroad_core::store::{Effects, Outcome};

use super::attempt::{Trial, Verdict, Worker};
use super::inventory::{Fate, Ticket};
use crate::Delivery;
use crate::governor::Health;
use crate::steps::Class;
use crate::transports::{End, Shipment};

impl Worker {
    /// Gives each message that has ended its outcome, and moves those that have not to the back, with none.
    pub fn sort_out(
        &self,
        Shipment { ends, away }: Shipment,
        mut effects: Effects,
        (tickets, deliveries): (&mut [Box<Ticket>], &mut [Delivery]),
        now: Timestamp,
        trial: &mut Trial,
    ) -> Verdict {
        let failed = ends.iter().position(|end| matches!(end, End::Failed(it) if it.class == Class::Retry));
        trial.health = match (away, failed) {
            (Some(wait), _) => Health::Away(wait),
            _ if ends.iter().any(|end| matches!(end, End::Confirmed)) => Health::Sound,
            (_, Some(place)) => Health::Failed(deliveries[place].id()),
            _ => Health::Unknown,
        };
        let mut left = Vec::new();
        effects.outcomes.clear();
        for ((end, ticket), delivery) in ends.into_iter().zip(&*tickets).zip(&*deliveries) {
            match end {
                End::Unsent => left.push(delivery.stored.seq),
                End::Confirmed => effects.outcomes.push((ticket.receipt, Outcome::Done)),
                End::Failed(mut failure) => {
                    if let (Some(wait), Health::Failed(_), Class::Retry) =
                        (trial.probe, trial.health, failure.class)
                    {
                        failure.class = Class::Wait(wait);
                    }
                    let one = std::slice::from_ref(delivery);
                    match self.failed(&ticket.route, &[ticket.receipt], one, &failure, now) {
                        Verdict::Pending(Effects { outcomes, letters, replies, .. }) => {
                            effects.outcomes.extend(outcomes);
                            effects.letters.extend(letters);
                            effects.replies.extend(replies);
                        }
                        other => return other,
                    }
                }
            }
        }
        if !left.is_empty() {
            left.sort_unstable();
            tickets.sort_by_key(|ticket| left.binary_search(&ticket.receipt.seq).is_ok());
            deliveries.sort_by_key(|delivery| left.binary_search(&delivery.stored.seq).is_ok());
        }
        if effects.outcomes.is_empty() { Verdict::Settled(Fate::Again) } else { Verdict::Pending(effects) }
    }
}
