use std::time::Duration;

use postroad::sqlx::{self, Sqlite, SqlitePool};
use postroad::{App, Failure, Message, Policy, Result, Step};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, Message)]
#[message(name = "order-placed", key = order_id)]
struct OrderPlaced {
    order_id: String,
    card: String,
}

#[derive(Serialize, Deserialize, Message)]
#[message(name = "charge", key = order_id)]
struct Charge {
    order_id: String,
    card: String,
}

// The update, the send and the removal of the message commit together, or not at all.
async fn reserve(OrderPlaced { order_id, card }: OrderPlaced, step: &mut Step) -> Result {
    let tx = step.tx::<Sqlite>().await?;
    sqlx::query("update orders set state = 'reserved' where id = $1").bind(&order_id).execute(tx).await?;
    step.send(Charge { order_id, card });
    Ok(())
}

// A real one would call the payment provider, and give it `step.idempotency_key()`.
async fn charge(Charge { order_id, card }: Charge, step: &mut Step) -> Result {
    let attempt = step.delivery().attempt();
    println!("charging {order_id} to a {card} card, attempt {attempt}");
    match card.as_str() {
        "flaky" if attempt == 1 => return Err(Failure::retry("the provider timed out")),
        "garbled" => return Err(Failure::permanent("the card number is not valid")),
        _ => {}
    }
    let tx = step.tx::<Sqlite>().await?;
    sqlx::query("update orders set state = 'paid' where id = $1").bind(&order_id).execute(tx).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result {
    let folder = tempfile::tempdir()?;
    let url = format!("sqlite://{}", folder.path().join("shop.db").display());
    let retries = Policy::new().backoff(Duration::from_millis(100), Duration::from_secs(60));
    let node = App::new("shop").handle(reserve).handle(charge).policy::<Charge>(retries).start(&url).await?;

    let pool = SqlitePool::connect(&url).await?;
    sqlx::query("create table orders (id text primary key, state text not null)").execute(&pool).await?;
    for (order_id, card) in [("order-1", "good"), ("order-2", "flaky"), ("order-3", "garbled")] {
        // Your own transaction: the message exists only if the order does.
        let mut tx = pool.begin().await?;
        sqlx::query("insert into orders values ($1, 'placed')").bind(order_id).execute(&mut *tx).await?;
        node.bus().within(&mut tx).send(OrderPlaced { order_id: order_id.into(), card: card.into() }).await?;
        tx.commit().await?;
    }
    node.until_idle().await?;

    let orders: Vec<(String, String)> =
        sqlx::query_as("select * from orders order by id").fetch_all(&pool).await?;
    for (id, state) in orders {
        println!("{id} is {state}");
    }
    let metrics = node.bus().metrics();
    let committed = metrics.get("postroad_messages_handled_total").unwrap_or(0);
    let dead = metrics.faults(postroad::faults::DEAD_LETTERED);
    let retried = metrics.faults(postroad::faults::STEP_FAILED) - dead;
    println!("{committed} steps committed, {retried} retried, {dead} dead-lettered");
    Ok(node.shutdown().await?)
}
