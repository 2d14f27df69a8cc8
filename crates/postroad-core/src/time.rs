//! Points in time, with arithmetic that saturates.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// Microseconds since 1970 on a store's clock, within the years that every store can hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "i64")]
pub struct Timestamp(i64);

impl Timestamp {
    /// The start of the year 9999.
    pub const MAX: Self = Self(253_370_764_800_000_000);

    pub fn micros(self) -> i64 {
        self.0
    }

    pub fn plus(self, duration: Duration) -> Self {
        Self::from(self.0.saturating_add(duration.as_micros().try_into().unwrap_or(i64::MAX)))
    }

    pub fn minus(self, duration: Duration) -> Self {
        Self::from(self.0.saturating_sub(duration.as_micros().try_into().unwrap_or(i64::MAX)))
    }

    /// How long after `earlier` this is, or zero.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros((self.0 - earlier.0).max(0) as u64)
    }
}

impl From<i64> for Timestamp {
    fn from(micros: i64) -> Self {
        Self(micros.clamp(0, Self::MAX.0))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(0).plus(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        Self::UNIX_EPOCH + time.since(Timestamp(0))
    }
}

/// The monotonic instant `duration` from now, or decades from now where that would overflow.
pub fn after(duration: Duration) -> Instant {
    Instant::now() + duration.min(Duration::from_secs(30 * 365 * 86_400))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_duration_saturates() {
        assert_eq!(Timestamp::from(5).plus(Duration::MAX), Timestamp::MAX);
        assert_eq!(Timestamp::from(5).minus(Duration::MAX), Timestamp::from(0));
        assert!(after(Duration::MAX) > Instant::now());
    }
}
