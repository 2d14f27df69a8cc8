//! The checkers of G7 and G8, which count the calls that nodes make to their stores.

use std::sync::Arc;
use std::time::Duration;

use postroad_core::store::{Filter, Inspection, InstanceFilter, Instances};
use tokio::time::sleep;

use crate::World;
use crate::link::Link;
use crate::plan::Part;

/// The most calls a second of a node with nothing to do, and of one whose store is away.
const IDLE: u64 = 30;
const AWAY: u64 = 30;
/// How long the steps that were running when the store went away may take to find that out.
const FINDING_OUT: Duration = Duration::from_secs(4);
/// Longer than anything is kept by default.
const LEAP: Duration = Duration::from_secs(8 * 86_400);

/// The calls a second of the busiest node, from now on.
async fn rate(links: &[Arc<Link>], period: Duration) -> u64 {
    let before = Vec::from_iter(links.iter().map(|link| link.calls()));
    sleep(period).await;
    let most = links.iter().zip(before).map(|(link, before)| link.calls() - before).max().unwrap_or(0);
    most * 1_000 / period.as_millis() as u64
}

pub(crate) async fn outage(world: Arc<World>, links: Vec<Arc<Link>>, lasts: Duration) {
    links.iter().for_each(|link| link.refuse(lasts));
    if lasts > FINDING_OUT * 2 {
        sleep(FINDING_OUT).await;
        let rate = rate(&links, lasts - FINDING_OUT).await;
        if rate > AWAY {
            world.ledger.violate(format!("G8: a node made {rate} calls a second to a store that was away"));
        }
    }
}

/// Once all work has ended.
pub(crate) async fn check(world: &World, links: &[Arc<Link>]) -> Vec<String> {
    let mut violations = Vec::new();
    // Agents write without a pause.
    if !world.plan.has(Part::Agents) {
        let mut calls = rate(links, Duration::from_secs(4)).await;
        // The sweep after an erasure is work that is no message, and may not have ended yet.
        if calls > IDLE && world.plan.has(Part::Secrets) {
            sleep(Duration::from_secs(30)).await;
            calls = rate(links, Duration::from_secs(4)).await;
        }
        violations.extend((calls > IDLE).then(|| format!("G7: an idle node makes {calls} calls a second")));
    }
    if world.plan.ages {
        world.shift_clocks(LEAP.as_micros() as i64).await;
        let kept = async || {
            let (mut kept, finished) =
                (Vec::new(), InstanceFilter { finished: true, ..InstanceFilter::default() });
            for store in world.stores() {
                let instances = store.instances(&finished, None, 1).await.expect("instances");
                let removals = store.removals(&Filter::default(), 1).await.expect("removals");
                let ids = store.seen_ids();
                if !instances.is_empty() || !removals.is_empty() || ids > 0 {
                    kept.push(format!(
                        "G7: after eight days there are still {ids} ids, {instances:?} and {removals:?}"
                    ));
                }
            }
            kept
        };
        violations.extend(super::in_the_end(Duration::from_secs(1_800), kept).await);
    }
    violations
}
