//! The shipped monitors. They read Linux's `/proc` and cgroup files, and have no reading elsewhere.

mod host;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use self::host::Host;
use super::load::Load;
use super::smooth;

const HALF_LIFE: Duration = Duration::from_secs(10);

/// The process's resident size as a share of its memory limit. With no limit there is no reading.
///
/// It rises at once, since running out is fatal, and falls gradually, so that a dip does not invite more work.
#[derive(Debug, Default)]
pub struct MemoryLoad {
    host: Host,
    limit: Option<u64>,
    last: Option<(Instant, f64)>,
}

impl MemoryLoad {
    /// Against the lowest limit of the process's cgroup (v1 or v2) and those above it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Against `bytes`, whatever the cgroup allows.
    pub fn with_limit(bytes: u64) -> Self {
        Self { limit: Some(bytes), ..Self::default() }
    }

    fn read_at(&mut self, now: Instant) -> Option<f64> {
        let limit = self.limit.or_else(|| self.host.memory_limit()).filter(|&limit| limit > 0)?;
        let sample = (100.0 * self.host.resident_bytes()? as f64 / limit as f64).min(100.0);
        let load =
            self.last.map_or(sample, |(at, last)| smooth(last, sample, now - at, HALF_LIFE).max(sample));
        self.last = Some((now, load));
        Some(load)
    }
}

impl Load for MemoryLoad {
    fn read(&mut self) -> Option<f64> {
        self.read_at(Instant::now())
    }
}

/// The process's CPU time as a share of what it may use. Its first call has no reading.
///
/// It rises and falls gradually, so that a burst moves no agent.
#[derive(Debug, Default)]
pub struct CpuLoad {
    host: Host,
    cores: Option<f64>,
    last: Option<(Instant, Duration)>,
    load: f64,
}

impl CpuLoad {
    /// Against the cores that the process may run on, or its cgroup's quota (v1 or v2) if that is less.
    pub fn new() -> Self {
        Self::default()
    }

    /// Against `cores`, which may be a fraction, whatever the cgroup allows.
    pub fn with_limit(cores: f64) -> Self {
        Self { cores: Some(cores), ..Self::default() }
    }

    fn read_at(&mut self, now: Instant) -> Option<f64> {
        let cores = self.cores.or_else(|| self.host.cores()).filter(|&cores| cores > 0.0)?;
        let used = self.host.cpu_time()?;
        let (at, before) = self.last.replace((now, used))?;
        let elapsed = Some(now - at).filter(|elapsed| !elapsed.is_zero())?;
        let sample = (100.0 * used.saturating_sub(before).div_duration_f64(elapsed) / cores).min(100.0);
        // The average starts from nothing, so that the burst of starting up does not read as overload.
        self.load = smooth(self.load, sample, elapsed, HALF_LIFE);
        Some(self.load)
    }
}

impl Load for CpuLoad {
    fn read(&mut self) -> Option<f64> {
        self.read_at(Instant::now())
    }
}
