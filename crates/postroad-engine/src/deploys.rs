//! Finds work that the running builds leave undone.

use postroad_core::store::{Profile, Store, Subscription};
use postroad_core::{Error, NodeId, Result, faults};

/// Whether its app has a node, and whether one of those handles it.
pub fn presence(subscription: &Subscription, members: &[(NodeId, Profile)]) -> (bool, bool) {
    let app = subscription.name.split('/').next();
    let mut nodes =
        members.iter().map(|(_, profile)| profile).filter(|profile| Some(&*profile.app) == app).peekable();
    let running = nodes.peek().is_some();
    (
        running,
        nodes.flat_map(|node| &node.handles).any(|a| a.subscription.as_ref() == Some(&subscription.name)),
    )
}

/// Each type that waits for a handler and each subscription that is at odds with its app, with what it is about.
pub async fn unserved(store: &dyn Store) -> Result<Vec<(String, Error)>> {
    // Before the members, so that a node that joins and takes the work meanwhile is seen.
    let (awaited, subscriptions) = (store.awaited().await?, store.subscriptions().await?);
    let members = store.members().await?;
    let mut found = Vec::new();
    for address in
        awaited.iter().filter(|address| !members.iter().any(|(_, node)| node.handles.contains(address)))
    {
        found.push((address.to_string(), faults::NO_HANDLER.error(format!("no node handles {address}"))));
    }
    for subscription in subscriptions {
        let name = &subscription.name;
        let error = match (subscription.retired, presence(&subscription, &members)) {
            (false, (true, false)) => faults::SUBSCRIPTION_ORPHANED
                .error(format!("no node of its app handles the subscription {name:?}")),
            (true, (_, true)) => faults::SUBSCRIPTION_RETIRED
                .error(format!("a node declares the retired subscription {name:?}")),
            _ => continue,
        };
        found.push((subscription.name, error));
    }
    Ok(found)
}
