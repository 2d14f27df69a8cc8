//! The command line and the examples, as real processes.

mod benchmarks;
mod catalog;
mod cluster;
mod conventions;
mod dead_letters;
#[cfg(unix)]
pub mod examples;
mod instances;
mod migrating;
pub mod programs;
mod queues;
mod races;
mod schedules;
mod sending;
