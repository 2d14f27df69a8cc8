//! Sagas, workflows and schedules, on every store.

mod idleness;
mod compensation;
mod correlations;
mod outside;
mod parking;
mod retention;
mod schedules;
mod scripted;
mod stories;
mod timers;
mod versions;
mod withdrawals;
