//! Leader election outside the store: in Redis, a Kubernetes Lease, Consul, MongoDB or memory.
//!
//! A server only keeps one record and swaps it atomically (`register.rs`). Who leads, and with which token,
//! is decided once for all of them (`candidate.rs`).
//!
//! This crate is internal and has no stable API: depend on `postroad`.

mod candidate;
mod election;
pub mod memory;
mod record;
mod register;

pub use candidate::{Candidate, Tally};
pub use election::Election;
