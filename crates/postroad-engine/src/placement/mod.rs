//! Where agents should run, how loaded a node is, and how many nodes there should be.
//!
//! [`plan`] and the [`Adviser`] do no I/O and read no clock. Only the [`Meter`] and its monitors do.

mod advice;
mod load;
mod meter;
mod monitors;
mod plan;
mod spread;
#[cfg(test)]
mod tests;
mod trades;
mod units;

pub use advice::{Advice, Adviser, Scaling, Signs};
pub use load::{Capacity, Load};
pub use meter::Meter;
pub use monitors::{CpuLoad, MemoryLoad};
pub use plan::{Decision, Lines, Member, Wanted, Why, plan};

use std::time::Duration;

/// Moves `average` towards `sample`, half of the way in each `half_life`, however often it is sampled.
fn smooth(average: f64, sample: f64, elapsed: Duration, half_life: Duration) -> f64 {
    sample + (average - sample) * 0.5_f64.powf(elapsed.div_duration_f64(half_life))
}
