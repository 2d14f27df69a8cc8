//! Leader election outside the store: in Redis, a Kubernetes Lease, Consul, MongoDB or memory.
//!
//! A server only keeps one record and swaps it atomically (`register.rs`). Who leads, and with which token,
//! is decided once for all of them (`candidate.rs`).
//!
//! This crate is internal and has no stable API: depend on `postroad`.

mod candidate;
#[cfg(feature = "consul")]
mod consul;
mod election;
#[cfg(any(feature = "kubernetes", feature = "consul"))]
mod http;
#[cfg(feature = "kubernetes")]
mod kubernetes;
pub mod memory;
#[cfg(feature = "mongodb")]
mod mongodb;
mod record;
#[cfg(feature = "redis")]
mod redis;
mod register;

pub use candidate::{Candidate, Tally};
pub use election::Election;
