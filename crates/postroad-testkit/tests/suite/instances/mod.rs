//! Sagas, workflows and schedules, on every store.

mod schedules;
mod stories;
