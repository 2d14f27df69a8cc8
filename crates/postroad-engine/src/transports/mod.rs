//! Brokers: relays that take queues out to them, and listeners that take messages in.
//!
//! A relay is a batch handler, so it has the order, the retries and the recovery of any other. A listener is a task or
//! an agent that stores what it receives, and only then acknowledges it.

pub(crate) mod answers;
mod arrivals;
mod claims;
mod depot;
mod endpoint;
mod links;
mod listener;
mod listening;
mod outlet;
mod relay;
mod shipping;
mod store;

pub use endpoint::Endpoint;
pub(crate) use links::Links;
pub use listener::Listener;
pub(crate) use listening::{AGENT, listen, listen_alone};
pub(crate) use outlet::keep_connected;
pub use relay::Relay;
pub(crate) use shipping::{End, Shipment};
