//! A node whose handlers write through tokio-postgres, for a test to kill. Its argument is the store's URL.

use std::time::Duration;

use postroad::{App, Message, Result, Step};
use serde::{Deserialize, Serialize};
use tokio_postgres::NoTls;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "count")]
struct Count(i64);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "follow")]
struct Follow(i64);

struct Database {
    url: String,
    idle: std::sync::Mutex<Vec<tokio_postgres::Client>>,
}

impl Database {
    async fn count(&self, Count(n): Count, step: &mut Step) -> Result {
        step.send(Follow(n));
        self.commit(
            "insert into counted select $1, count(*) from counted where n % 10 = $1::bigint % 10",
            n,
            step,
        )
        .await
    }

    async fn follow(&self, Follow(n): Follow, step: &mut Step) -> Result {
        self.commit("insert into followed values ($1)", n, step).await
    }

    async fn commit(&self, sql: &str, n: i64, step: &mut Step) -> Result {
        let idle = postroad_core::lock(&self.idle).pop();
        let mut client = match idle {
            Some(client) => client,
            None => {
                let (client, connection) = tokio_postgres::connect(&self.url, NoTls).await?;
                tokio::spawn(connection);
                client
            }
        };
        let transaction = client.transaction().await?;
        transaction.execute(sql, &[&n]).await?;
        let commit = step.commit_statement(&()).await?;
        transaction.execute(commit.sql(), &[&commit.parameter()]).await?;
        transaction.commit().await?;
        postroad_core::lock(&self.idle).push(client);
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result {
    let url = std::env::args().nth(1).ok_or("give the store's URL")?;
    let database = std::sync::Arc::new(Database { url: url.clone(), idle: Default::default() });
    let app = App::new("driver")
        .handle_with(database.clone(), Database::count)
        .handle_with(database, Database::follow);
    let app =
        app.concurrency("driver", 4).heartbeat(Duration::from_millis(300), Duration::from_millis(1_500));
    Ok(app.start(url).await?.run().await?)
}
