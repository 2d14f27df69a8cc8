//! The handlers that the saga calls, with a stand-in for the payment provider.

use postroad::{Bus, Message, Result, Step};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, Message)]
#[message(name = "charge")]
pub struct Charge(pub String);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "refund")]
pub struct Refund(pub String);

/// The provider's webhook. It knows nothing of orders.
#[derive(Serialize, Deserialize, Message)]
#[message(name = "payment-captured")]
pub struct PaymentCaptured {
    pub charge: String,
}

pub struct Provider {
    /// What the shop's web server would publish webhooks with.
    pub webhooks: Bus,
}

impl Provider {
    /// Replies with the provider's id for the charge.
    pub async fn charge(&self, Charge(order): Charge, step: &mut Step) -> Result<String> {
        let charge = format!("ch-{}", step.idempotency_key());
        self.webhooks.publish(PaymentCaptured { charge: charge.clone() }).await?;
        println!("{order}: charged, and the webhook is out before the call returns");
        Ok(charge)
    }
}

// A real one would find the charge, if there was one, by `step.delivery().undoes()`.
pub async fn refund(Refund(order): Refund, _: &mut Step) -> Result {
    println!("{order}: refunded");
    Ok(())
}
