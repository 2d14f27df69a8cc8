//! Finds work that the running builds leave undone.

use postroad_core::store::{Profile, Store, Subscription};
use postroad_core::{Error, NodeId, Result, faults};

/// The types of a subscription that no node of its app handles, or `None` if the app has no node.
pub fn unhandled<'a>(subscription: &'a Subscription, members: &[(NodeId, Profile)]) -> Option<Vec<&'a str>> {
    let app = subscription.name.split('/').next();
    let nodes = || members.iter().map(|(_, profile)| profile).filter(|profile| Some(&*profile.app) == app);
    let handled = |name: &str| {
        let mut addresses = nodes().flat_map(|node| &node.handles);
        addresses
            .any(|address| address.subscription.as_ref() == Some(&subscription.name) && address.name == name)
    };
    nodes()
        .next()
        .map(|_| subscription.types.iter().map(String::as_str).filter(|name| !handled(name)).collect())
}

/// Each type that waits for a handler and each subscription that is at odds with its app, with what it is about.
/// A guest is judged by the nodes of its `main` store, and has no subscriptions of its own.
pub async fn unserved(store: &dyn Store, main: Option<&dyn Store>) -> Result<Vec<(String, Error)>> {
    // Before the members, so that a node that joins and takes the work meanwhile is seen.
    let mut awaited = store.awaited().await?;
    let subscriptions = if main.is_some() { Vec::new() } else { store.subscriptions().await? };
    let members = main.unwrap_or(store).members().await?;
    let mut found = Vec::new();
    awaited.retain(|address| !members.iter().any(|(_, node)| node.takes(address)));
    if !awaited.is_empty() {
        // A type that an operator has paused waits for them, whoever handles it.
        let controls = main.unwrap_or(store).rules().await?.controls;
        awaited.retain(|to| controls.get(&to.queue).is_none_or(|set| !set.paused_types.contains(&to.name)));
    }
    for address in awaited {
        found.push((address.to_string(), faults::NO_HANDLER.error(format!("no node handles {address}"))));
    }
    for subscription in subscriptions {
        let name = &subscription.name;
        let error = match (subscription.retired, unhandled(&subscription, &members)) {
            (false, Some(types)) if !types.is_empty() => faults::SUBSCRIPTION_ORPHANED
                .error(format!("no node of its app handles {types:?} for the subscription {name:?}")),
            (true, Some(types)) if types.len() < subscription.types.len() => faults::SUBSCRIPTION_RETIRED
                .error(format!("a node declares the retired subscription {name:?}")),
            _ => continue,
        };
        found.push((subscription.name, error));
    }
    Ok(found)
}
