//! Postroad's commands.
//!
//! This crate is internal and has no stable API: depend on `postroad`.
