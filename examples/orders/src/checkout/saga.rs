//! Checkout is a saga: it reacts to messages that come in no fixed order.

use std::time::Duration;

use postroad::{Correlation, Message, Outgoing, Reply, Result, Saga, Turn};
use serde::{Deserialize, Serialize};

use crate::fulfilment::Fulfil;
use crate::payments::{Charge, PaymentCaptured, Refund};

pub const ORDER: Correlation<String> = Correlation::new("order");
const CHARGE: Correlation<String> = Correlation::new("charge");

#[derive(Serialize, Deserialize, Message)]
#[message(name = "order-placed")]
pub struct OrderPlaced {
    pub order: String,
    pub city: String,
}

#[derive(Serialize, Deserialize, Message)]
#[message(name = "payment-overdue")]
struct PaymentOverdue;

#[derive(Default, Serialize, Deserialize)]
pub struct Checkout {
    order: String,
    city: String,
    paid: bool,
}

pub fn checkout() -> Saga<Checkout> {
    Saga::new("checkout")
        .start(Checkout::placed, |placed, _| ORDER.of(&placed.order))
        .on_own(Checkout::charged)
        .on(Checkout::captured, |webhook, _| CHARGE.of(&webhook.charge))
        .on_own(Checkout::overdue)
        .on_own(Checkout::fulfilled)
}

impl Checkout {
    fn placed(&mut self, OrderPlaced { order, city }: OrderPlaced, turn: &mut Turn) -> Result {
        // An order that is placed twice is charged once.
        if turn.is_new() {
            turn.call(Charge(order.clone())).undo(Refund(order.clone()));
            turn.set_timer("payment", Duration::from_secs(15 * 60), PaymentOverdue);
            (self.order, self.city) = (order, city);
        }
        Ok(())
    }

    // The webhook names only the charge. If it came first it is parked, and this step's commit wakes it.
    fn charged(&mut self, charge: Reply<Charge, String>, turn: &mut Turn) -> Result {
        turn.correlate(CHARGE.of(charge.value));
        Ok(())
    }

    fn captured(&mut self, _: PaymentCaptured, turn: &mut Turn) -> Result {
        // Providers repeat their webhooks.
        if !self.paid {
            self.paid = true;
            turn.cancel_timer("payment");
            // No transition takes this call's failure, so that fails the saga, and the charge is refunded.
            let fulfil = Fulfil { order: self.order.clone(), city: self.city.clone() };
            turn.call(Outgoing::new(&fulfil).to("fulfilment", &self.order));
        }
        Ok(())
    }

    fn overdue(&mut self, _: PaymentOverdue, turn: &mut Turn) -> Result {
        turn.fail("the payment was not captured in time");
        Ok(())
    }

    fn fulfilled(&mut self, _: Reply<Fulfil>, turn: &mut Turn) -> Result {
        turn.complete();
        Ok(())
    }
}
