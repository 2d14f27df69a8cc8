//! Metrics, traces and health.

mod exports;
mod gauges;
mod health;
mod metrics;
mod restarts;
mod traces;

use postroad::{Bus, Health, HealthStatus};

/// A metric, named without its prefix, over the series that have these labels.
fn value(bus: &Bus, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
    bus.metrics().value(&format!("postroad_{name}"), labels)
}

/// Whether it is live and ready, and the checks that are not healthy, each with its fault.
fn verdict(health: &Health) -> (bool, bool, Vec<(&'static str, Option<u32>)>) {
    let amiss = health.checks.iter().filter(|check| check.status != HealthStatus::Healthy);
    (health.live, health.ready, amiss.map(|check| (check.name, check.fault)).collect())
}
