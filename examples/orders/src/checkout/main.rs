//! Two orders go through a checkout saga and a fulfilment workflow. One is shipped. The other cannot be, so
//! all that was done for it is undone, in reverse.
//!
//! Give it a store's URL to keep the instances, and look at them with `postroad sagas show order=order-2`.

mod fulfilment;
mod payments;
mod saga;

use std::time::Duration;

use postroad::{App, Bus, Result, Workflow, faults};

use crate::payments::Provider;
use crate::saga::{ORDER, OrderPlaced};

#[tokio::main]
async fn main() -> Result {
    let folder = tempfile::tempdir()?;
    let scratch = format!("sqlite://{}", folder.path().join("shop.db").display());
    let url = std::env::args().nth(1).unwrap_or(scratch);

    let webhooks = Bus::connect(&url).await?;
    let node = App::new("shop")
        .saga(saga::checkout())
        .handle_with(Provider { webhooks: webhooks.clone() }, Provider::charge)
        .handle(payments::refund)
        .workflow(Workflow::new("fulfilment", fulfilment::fulfil))
        .handle(fulfilment::reserve)
        .handle(fulfilment::release)
        .handle(fulfilment::book_courier)
        .handle(fulfilment::cancel_courier)
        .handle(fulfilment::ship)
        .start(&url)
        .await?;

    for (order, city) in [("order-1", "Oslo"), ("order-2", "Atlantis")] {
        node.bus().publish(OrderPlaced { order: order.into(), city: city.into() }).await?;
        let checkout = node.bus().instance("checkout", ORDER.of(order.to_owned()));
        match checkout.result::<()>(Duration::from_secs(60)).await {
            Ok(()) => println!("{order} is completed"),
            Err(error) if error.is(faults::COMPENSATED) => println!("{order} is compensated: {error}"),
            Err(error) => return Err(error.into()),
        }
    }
    node.shutdown().await?;
    webhooks.close().await;
    Ok(())
}
