//! Tenants and ancillary stores.

mod brake;
mod commands;
pub mod estate;
mod layouts;
mod owners;
mod register;
mod relay;

use postroad::{App, Bus, Node, Tenant};
use postroad_testkit::TestStore;

use crate::engine::lab::{effects, numbers};

/// A name for a tenant's database that no other test has on the shared server.
pub fn database(store: &TestStore, tenant: &str) -> String {
    format!("{}_{tenant}", store.url.rsplit('/').next().unwrap().replace('.', "_"))
}

/// Lists a tenant, and gives its store the table `effects`.
pub async fn add(bus: &Bus, tenant: Tenant) -> Bus {
    let name = tenant.name().to_owned();
    bus.add_tenant(tenant).await.unwrap();
    let theirs = bus.tenant(&name).await.unwrap();
    numbers(&theirs, "create table if not exists effects (n bigint)").await.unwrap();
    theirs
}

/// Starts a node with the tenants `a` and `b`, each in a database of its own, and returns their buses too.
pub async fn start_with_two(app: App, store: &TestStore) -> (Node, [Bus; 2]) {
    let node = app.start(&store.url).await.unwrap();
    let apart = |name| Tenant::new(name).in_database(database(store, name));
    let buses = [add(node.bus(), apart("a")).await, add(node.bus(), apart("b")).await];
    (node, buses)
}

pub async fn effects_of<const N: usize>(node: &Node, buses: [&Bus; N]) -> Vec<Vec<i64>> {
    node.until_idle().await.unwrap();
    futures_util::future::join_all(buses.map(effects)).await
}
