//! Postroad's commands.
//!
//! This crate is internal and has no stable API: depend on `postroad`.

mod commands;
mod input;

pub use commands::{Cli, Command};
