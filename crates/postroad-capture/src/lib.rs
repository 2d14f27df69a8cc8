//! Change capture: PostgreSQL's logical replication, turned into messages.
//!
//! The position is stored with the messages, and only then confirmed to the source. So the source may send a change
//! again, but never withholds one, and the stored position tells which have been sent.
//!
//! This crate is internal and has no stable API: depend on `postroad`.

mod capture;
mod change;
mod connecting;
mod following;
mod outbox;
mod replication;
mod rows;
mod session;
mod snapshot;
mod source;

pub use capture::{Capture, IfGone, Order};
pub use change::{Change, Operation};
