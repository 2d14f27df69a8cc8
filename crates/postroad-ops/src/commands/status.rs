//! `postroad status`.

use postroad_core::store::{Depth, Store};
use postroad_engine::deploys::unserved;
use serde::Serialize;
use serde_json::Value;

use super::console::{Console, Result, Table, print_json, say};
use super::text::duration;

#[derive(Serialize)]
struct Status<'a> {
    #[serde(flatten)]
    totals: Counts,
    queues: Vec<Queue<'a>>,
}

#[derive(Serialize)]
struct Queue<'a> {
    name: &'a str,
    #[serde(flatten)]
    counts: Counts,
    oldest_ready_seconds: Value,
    paused: bool,
    blocked_keys: u64,
}

#[derive(Serialize)]
struct Counts {
    ready: u64,
    claimed: u64,
    scheduled: u64,
    dead: u64,
}

impl Counts {
    fn of(depths: &[Depth]) -> Self {
        let sum = |count: fn(&Depth) -> u64| depths.iter().map(count).sum();
        Self {
            ready: sum(|depth| depth.ready),
            claimed: sum(|depth| depth.claimed),
            scheduled: sum(|depth| depth.scheduled),
            dead: sum(|depth| depth.dead),
        }
    }
}

pub(super) async fn run(console: &Console, store: &dyn Store) -> Result {
    let depths = store.depths().await?;
    if console.json {
        let queues = depths.iter().map(|depth| Queue {
            name: &depth.queue,
            counts: Counts::of(std::slice::from_ref(depth)),
            oldest_ready_seconds: match depth.ready {
                0 => 0.into(),
                _ => (depth.oldest_ready.as_millis() as f64 / 1000.0).into(),
            },
            paused: depth.paused,
            blocked_keys: depth.blocked_keys,
        });
        print_json(&Status { totals: Counts::of(&depths), queues: queues.collect() })?;
    } else {
        print_table(&depths)?;
    }
    for (_, warning) in unserved(store).await? {
        say(format!("warning: {warning}"));
    }
    Ok(())
}

fn print_table(depths: &[Depth]) -> Result {
    let header = ["QUEUE", "READY", "CLAIMED", "SCHEDULED", "DEAD", "OLDEST READY", "BLOCKED KEYS", "STATE"];
    let mut table = Table::new(false, &header);
    for d in depths {
        let oldest = if d.ready == 0 { "-".into() } else { duration(d.oldest_ready) };
        let state = if d.paused { "paused" } else { "active" };
        table.row(
            &(),
            &[&d.queue, &d.ready, &d.claimed, &d.scheduled, &d.dead, &oldest, &d.blocked_keys, &state],
        )?;
    }
    if depths.len() > 1 {
        let Counts { ready, claimed, scheduled, dead } = Counts::of(depths);
        table.row(&(), &[&"(total)", &ready, &claimed, &scheduled, &dead])?;
    }
    table.finish("queues")
}
