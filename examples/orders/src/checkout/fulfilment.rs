//! Fulfilment is a workflow: its steps come in a fixed order, and a failure undoes them in reverse.

use postroad::{Failure, Flow, Message, Result, Step};
use serde::{Deserialize, Serialize};

pub async fn fulfil(Fulfil { order, city }: Fulfil, flow: Flow) -> Result {
    flow.call(Reserve(order.clone())).undo(Release(order.clone())).await?;
    flow.call(BookCourier(order.clone())).undo(CancelCourier(order.clone())).await?;
    flow.call(Ship { order, city }).await?;
    Ok(())
}

#[derive(Serialize, Deserialize, Message)]
#[message(name = "fulfil")]
pub struct Fulfil {
    pub order: String,
    pub city: String,
}

#[derive(Serialize, Deserialize, Message)]
#[message(name = "reserve")]
pub struct Reserve(String);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "release")]
pub struct Release(String);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "book-courier")]
pub struct BookCourier(String);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "cancel-courier")]
pub struct CancelCourier(String);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "ship")]
pub struct Ship {
    order: String,
    city: String,
}

pub async fn reserve(Reserve(order): Reserve, _: &mut Step) -> Result {
    println!("{order}: stock reserved");
    Ok(())
}

pub async fn release(Release(order): Release, _: &mut Step) -> Result {
    println!("{order}: stock released");
    Ok(())
}

pub async fn book_courier(BookCourier(order): BookCourier, _: &mut Step) -> Result {
    println!("{order}: courier booked");
    Ok(())
}

pub async fn cancel_courier(CancelCourier(order): CancelCourier, _: &mut Step) -> Result {
    println!("{order}: courier cancelled");
    Ok(())
}

pub async fn ship(Ship { order, city }: Ship, _: &mut Step) -> Result {
    if city == "Atlantis" {
        return Err(Failure::permanent(format!("nobody delivers to {city}")));
    }
    println!("{order}: shipped to {city}");
    Ok(())
}
