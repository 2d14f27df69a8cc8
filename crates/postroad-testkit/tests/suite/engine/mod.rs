//! What an app can count on: messages, failures, timers, nodes and deploys.

mod deploys;
mod failures;
mod fairness;
mod handlers;
mod harness;
mod keys;
pub mod lab;
mod late_answers;
mod messages;
mod nodes;
mod timers;
mod transactions;
mod wakes;
pub mod wire;
