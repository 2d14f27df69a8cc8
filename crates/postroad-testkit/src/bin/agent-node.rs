//! A node whose agents and leader write to `attempts` without a pause, and send a message with each write.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use postroad::sqlx::{self, Postgres};
use postroad::{Agent, App, Lease, Message, Result, Step};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, Message)]
#[message(name = "note", key = uri)]
struct Note {
    uri: String,
    write: i64,
}

async fn note(Note { write, .. }: Note, step: &mut Step) -> Result {
    sqlx::query("insert into notes values ($1)")
        .persistent(false)
        .bind(write)
        .execute(step.tx::<Postgres>().await?)
        .await?;
    Ok(())
}

async fn write(lease: Lease) -> Result {
    while lease.rest(Duration::from_millis(60)).await {
        let (mut fenced, clock) = (lease.begin().await?, SystemTime::now().duration_since(UNIX_EPOCH)?);
        let sql = "insert into attempts (uri, token, pid, skew) values ($1, $2, $3, $4 - extract(epoch from now())) returning id";
        let insert = sqlx::query_scalar(sql).persistent(false).bind(lease.uri()).bind(lease.token());
        let insert = insert.bind(i64::from(std::process::id())).bind(clock.as_secs() as i64);
        let write = insert.fetch_one(fenced.tx::<Postgres>()?).await?;
        fenced.send(Note { uri: lease.uri().into(), write });
        // Half of all that befalls the process finds this transaction open.
        tokio::time::sleep(Duration::from_millis(60)).await;
        fenced.commit().await?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let url =
        std::env::args().nth(1).ok_or("give the store's URL, and perhaps a heartbeat in milliseconds")?;
    let heartbeat = Duration::from_millis(std::env::args().nth(2).map_or(Ok(2_000), |text| text.parse())?);
    let family = Agent::family("writer", async || Ok((0..4).map(|n| n.to_string()).collect()), write);
    let app = App::new("chaos").handle(note).agent(family).while_leading(write).concurrency("chaos", 2);
    Ok(app.heartbeat(heartbeat, heartbeat * 5).start(url).await?.run().await?)
}
