//! Transports and wire formats.
//!
//! A transport moves [`Frame`]s and says what became of each. It never retries, reconnects or decides: the engine does
//! that once for all of them. A [`Format`] turns messages into frames and back, with no I/O.
//!
//! This crate is internal and has no stable API: depend on `postroad`.

mod address;
#[cfg(feature = "aws")]
mod aws;
mod contract;
pub mod formats;
mod handoff;
#[cfg(feature = "http")]
mod http;
#[cfg(feature = "kafka")]
mod kafka;
mod memory;
#[cfg(feature = "mqtt")]
mod mqtt;
#[cfg(feature = "nats")]
mod nats;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "redis")]
mod redis;
mod schemes;
#[cfg(feature = "tls")]
pub mod tls;

pub use address::Address;
pub use contract::{
    Binding, Frame, PUT_BACK, Receiver, Sender, Settlement, Shipped, Terms, Transport, Trouble, TroubleKind,
};
pub use formats::Format;
pub use handoff::Handoff;
#[cfg(feature = "http")]
pub use http::{HttpInbox, Secrets as WebhookSecrets};
pub use memory::MemoryQueue;
#[cfg(feature = "redis")]
pub use redis::{RedisLine, RedisServer};
pub use schemes::open;
