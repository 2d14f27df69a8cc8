//! A node for the tests of crash counting: the message `{"fatal": true}` aborts its process. It is Solo, unless a second
//! argument has it evict its predecessor as any member would.

use std::time::Duration;

use postroad::{App, Message, Result, Step};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, Message)]
#[message(name = "fragile")]
struct Fragile {
    fatal: bool,
}

async fn handle(message: Fragile, step: &mut Step) -> Result {
    if message.fatal {
        std::process::abort();
    }
    assert_eq!(step.delivery().attempt(), 1, "a neighbour of the fatal message has lost an attempt");
    Ok(())
}

#[tokio::main]
async fn main() -> Result {
    let url = std::env::args().nth(1).ok_or("give the store's URL")?;
    let app = App::new("fragile").handle(handle);
    let app = match std::env::args().nth(2) {
        Some(_) => app.heartbeat(Duration::from_millis(100), Duration::from_secs(1)),
        None => app.mode(postroad::Mode::Solo),
    };
    let node = app.start(url).await?;
    // It is idle too while a dead node has what is left.
    while node.bus().store().depths().await?.iter().any(|depth| depth.ready + depth.claimed > 0) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    node.until_idle().await?;
    print!("{}", node.bus().metrics().prometheus());
    Ok(node.shutdown().await?)
}
