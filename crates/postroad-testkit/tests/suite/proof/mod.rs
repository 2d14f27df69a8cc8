//! The guarantees as a whole, under faults that nobody has picked.

mod model;
mod simulation;
#[cfg(unix)]
mod verify;
