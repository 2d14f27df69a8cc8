//! The guarantees as a whole, under faults that nobody has picked.

mod model;
mod parsers;
mod simulation;
#[cfg(target_os = "linux")]
mod soak;
#[cfg(unix)]
mod verify;
