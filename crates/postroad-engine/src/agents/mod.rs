//! Agents: work that runs on one node, under a named lease.
//!
//! Each node offers the agents that it has code for. The leader plans where each should run, and writes that
//! down. Each node's coordinator then takes the leases of its own agents, and ends the others once they have
//! stopped. Only the leases keep an agent on one node; a plan is just advice on who should ask for which.

mod agency;
mod agent;
mod candidacy;
mod coordinator;
mod fenced;
mod holdings;
mod leader;
mod lease;
mod offers;
mod planner;
mod runner;

pub(crate) use agency::{Agency, request_lease};
pub use agent::Agent;
pub(crate) use agent::{Agents, erase_work};
pub(crate) use coordinator::Coordinator;
pub use fenced::Fenced;
pub(crate) use fenced::commit;
pub(crate) use lease::Confirmed;
pub use lease::{Lease, LeaseGuard};
