//! Sagas, workflows and schedules, on every store.

mod idleness;
mod schedules;
mod stories;
