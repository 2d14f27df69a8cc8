//! Which agents this node can run.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use postroad_core::{after, faults, hash, limits};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::agent::{Agent, Members};
use crate::context::Context;
use crate::steps::panic_text;

const LISTING: Duration = Duration::from_secs(30);
const FAMILY_MEMBERS: usize = 100_000;

/// The affinity of each agent, by URI. Its JSON is a stored format.
pub(super) type Offered = BTreeMap<String, Option<String>>;

#[derive(Debug)]
pub(super) struct Offer {
    pub agents: Offered,
    pub json: String,
    pub digest: i64,
}

/// Lists the agents, again and again. A family whose listing fails keeps the members that it had.
pub(super) async fn keep_listing(context: Arc<Context>, offer: watch::Sender<Option<Arc<Offer>>>) {
    let agents = &context.wiring.agents.agents;
    let mut listings = vec![(Instant::now(), Offered::new()); agents.len()];
    loop {
        let (context, now) = (&context, Instant::now());
        let due = agents.iter().zip(&mut listings).filter(|(_, (due, _))| *due <= now);
        join_all(due.map(|(agent, (due, listed))| async move {
            let wait = match list(agent).await {
                Ok(members) => {
                    *listed = members;
                    if agent.parts().1.is_some() { Duration::MAX } else { agent.refresh }
                }
                Err(why) => {
                    let message = format!("{} could not be listed: {why}", agent.members);
                    context.monitor.report(agent.parts().0, &faults::AGENTS_UNLISTED.error(message));
                    agent.refresh.min(context.wiring.settings.node_timeout / 2)
                }
            };
            *due = after(wait);
        }))
        .await;
        let register = context.directory.register();
        let by_store = |(uri, affinity): (&String, &Option<String>)| {
            (uri.clone(), affinity.as_deref().map(|group| register.store_of(group).unwrap_or(group).into()))
        };
        let mut agents = Offered::from_iter(listings.iter().flat_map(|(_, listed)| listed).map(by_store));
        agents.extend(register.agents().filter(|_| !context.wiring.routes.is_empty()));
        agents.extend(crate::projections::agents(context));
        agents.extend(context.wiring.links.agents().map(|uri| (uri, None)));
        if offer.borrow().as_ref().is_none_or(|known| known.agents != agents) {
            let json = serde_json::to_string(&agents).unwrap_or_default();
            offer.send_replace(Some(Arc::new(Offer { digest: hash(&[&json]), json, agents })));
            context.signals.coordinator.notify_one();
        }
        let next = listings.iter().map(|(due, _)| *due).min().unwrap_or_else(|| after(Duration::MAX));
        if timeout_at(next, context.agency.relist.notified()).await.is_ok() {
            listings.iter_mut().for_each(|(due, _)| *due = now);
        }
    }
}

async fn list(agent: &Agent) -> Result<Offered, String> {
    let (scheme, name) = agent.parts();
    let listing = async {
        let names = match &agent.members {
            Members::One(_) => Vec::from_iter(name.map(String::from)),
            Members::Family(_, list) => list().await.map_err(|failure| failure.text())?,
        };
        if names.len() > FAMILY_MEMBERS {
            return Err(format!("it has {} members, over the limit of {FAMILY_MEMBERS}", names.len()));
        }
        let member = |name: String| {
            let affinity = agent.affinity.as_ref().map(|group| group(&name));
            let checked = limits::check_name("a member", &name)
                .and_then(|()| affinity.iter().try_for_each(|text| limits::check_name("an affinity", text)));
            checked
                .map(|()| (format!("{scheme}://{name}"), affinity))
                .map_err(|error| error.message().to_owned())
        };
        names.into_iter().map(member).collect()
    };
    match timeout(LISTING, AssertUnwindSafe(listing).catch_unwind()).await {
        Ok(Ok(listed)) => listed,
        Ok(Err(panic)) => Err(format!("it panicked: {}", panic_text(&*panic))),
        Err(_) => Err(format!("it took over {LISTING:?}")),
    }
}
