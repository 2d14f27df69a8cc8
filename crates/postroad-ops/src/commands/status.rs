//! `postroad status`.

use postroad_core::store::{Depth, Store};
use postroad_engine::Bus;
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
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<u64>,
}

#[derive(Serialize)]
pub(super) struct Counts {
    pub ready: u64,
    pub claimed: u64,
    pub scheduled: u64,
    pub dead: u64,
}

impl Counts {
    pub fn of(depths: &[Depth]) -> Self {
        let sum = |count: fn(&Depth) -> u64| depths.iter().map(count).sum();
        Self {
            ready: sum(|depth| depth.ready),
            claimed: sum(|depth| depth.claimed),
            scheduled: sum(|depth| depth.scheduled),
            dead: sum(|depth| depth.dead),
        }
    }
}

pub(super) async fn run(console: &Console, store: &dyn Store, main: &Bus) -> Result {
    let (depths, rules) = (store.depths().await?, store.rules().await?.queues);
    let limit = |queue: &str| rules.iter().find(|(name, ..)| name == queue).and_then(|(.., most)| *most);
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
            limit: limit(&depth.queue),
        });
        print_json(&Status { totals: Counts::of(&depths), queues: queues.collect() })?;
    } else {
        print_table(&depths, limit)?;
    }
    for (_, warning) in unserved(store, console.guest.as_ref().map(|_| &**main.store())).await? {
        say(format!("warning: {warning}"));
    }
    Ok(())
}

fn print_table(depths: &[Depth], limit: impl Fn(&str) -> Option<u64>) -> Result {
    let header = ["QUEUE", "READY", "CLAIMED", "SCHEDULED", "DEAD", "OLDEST READY", "BLOCKED KEYS", "STATE"];
    let mut table = Table::new(false, &header);
    for d in depths {
        let oldest = if d.ready == 0 { "-".into() } else { duration(d.oldest_ready) };
        let state = if d.paused { "paused" } else { "active" };
        let state = limit(&d.queue).map_or(state.into(), |most| format!("{state}, limit {most}"));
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
