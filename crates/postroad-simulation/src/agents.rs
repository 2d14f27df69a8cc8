//! The simulated app's agents and leader, which write under their leases without a pause.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad::{Agent, App, Lease, Result};
use postroad_core::lock;
use postroad_core::store::{Agents, LEADER, Mark};
use postroad_stores::memory::MemoryConnection;
use tokio::time::sleep;

use crate::World;
use crate::link::Link;

const APP: &str = "simulated";
const FAMILY: [&str; 4] = ["a", "b", "c", "d"];
/// An old build lacks it.
const NOVEL: &str = "novel://one";

/// The URI, the token and the process of each commit, in order.
#[derive(Debug, Default)]
pub(crate) struct Writes {
    commits: Mutex<Vec<(String, i64, usize)>>,
    processes: Mutex<usize>,
}

impl Writes {
    pub fn trace(&self) -> Vec<String> {
        lock(&self.commits).iter().map(|commit| format!("{commit:?}")).collect()
    }
}

pub(crate) fn define(app: App, writes: &Arc<Writes>, link: &Arc<Link>, old_build: bool) -> App {
    *lock(&writes.processes) += 1;
    let (process, writes, link) = (*lock(&writes.processes), writes.clone(), link.clone());
    let work = move |lease| write(lease, process, writes.clone(), link.clone());
    let family = Agent::family("family", async || Ok(FAMILY.map(String::from).into()), work.clone());
    let app = app.agent(family).while_leading(work.clone()).node_name("simulated");
    if old_build { app } else { app.agent(Agent::new(NOVEL, work)) }
}

async fn write(lease: Lease, process: usize, writes: Arc<Writes>, link: Arc<Link>) -> Result {
    while lease.rest(Duration::from_millis(400)).await {
        let (mut fenced, writes, commit) =
            (lease.begin().await?, writes.clone(), (lease.uri().into(), lease.token(), process));
        fenced.connection::<MemoryConnection>()?.on_commit(move || lock(&writes.commits).push(commit));
        link.work(200).await;
        fenced.commit().await?;
    }
    Ok(())
}

/// An operator pauses an agent for a moment, or ends every lease under its holder's feet.
pub(crate) async fn meddle(world: &World) {
    if world.below(2) == 0 {
        return drop(world.store.raise_tokens(0).await);
    }
    for paused in [true, false] {
        let _ = world.store.mark(APP, "family://a", &Mark::Paused(paused)).await;
        sleep(Duration::from_millis(world.below(1_500))).await;
    }
}

pub(crate) async fn check(world: &World) -> Vec<String> {
    // Longer than the back-off of an agent whose calls have been lost often.
    let mut violations =
        super::in_the_end(Duration::from_secs(300), async || owners(&world.writes).await).await;
    let (commits, mut last) = (lock(&world.writes.commits), BTreeMap::new());
    for (uri, token, process) in commits.iter() {
        match last.insert(uri, (token, process)) {
            Some(before) if before.0 > token || before.0 == token && before.1 != process => {
                violations.push(format!("G6: {uri} committed as {:?} after {before:?}", (token, process)));
            }
            _ => {}
        }
    }
    violations
}

/// Watches for a while that each has one owner.
async fn owners(writes: &Writes) -> Vec<String> {
    let settled = lock(&writes.commits).len();
    sleep(Duration::from_secs(10)).await;
    let commits = lock(&writes.commits);
    let holdings = BTreeSet::from_iter(&commits[settled..]);
    let uris = FAMILY.iter().map(|name| format!("family://{name}")).chain([LEADER.into(), NOVEL.into()]);
    let wrong = uris.filter_map(|uri| {
        let owners = holdings.iter().filter(|(of, ..)| *of == uri).count();
        (owners != 1).then(|| format!("G5: {uri} has {owners} owners after the last fault"))
    });
    wrong.collect()
}
