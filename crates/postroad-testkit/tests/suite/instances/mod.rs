//! Sagas, workflows and schedules, on every store.

mod changed_code;
mod children;
mod flow_lab;
mod replay;
mod run_cache;
mod schedules;
mod stories;
mod workflows;
