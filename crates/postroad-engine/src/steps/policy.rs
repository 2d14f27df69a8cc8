//! How a type of message is run and retried.

use std::time::Duration;

use postroad_core::store::{History, Outcome};
use postroad_core::{Entropy, Timestamp};

use super::{Class, Failure};

/// How often one attempt may lose its connection before the handler is taken to be the cause.
const FREE_INTERRUPTIONS: u32 = 10;

/// The timeout, retries and batch size for a type of message.
///
/// ```
/// # use std::time::Duration;
/// let policy = postroad::Policy::new().attempts(5).backoff(Duration::from_secs(2), Duration::from_secs(60));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Policy {
    pub(crate) attempts: u32,
    backoff: (Duration, Duration),
    pub(crate) timeout: Duration,
    on_dead_letter: OnDeadLetter,
    pub(crate) batch_size: usize,
}

/// What becomes of a key when one of its messages is dead-lettered.
///
/// An instance's call, a message that is addressed to an instance, and one that found none never hold their keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnDeadLetter {
    /// Its later messages wait until the dead letter is replayed or purged.
    #[default]
    HoldKey,
    /// Its later messages go on. If the dead letter is replayed, it comes after them.
    ReleaseKey,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            attempts: 15,
            backoff: (Duration::from_secs(1), Duration::from_secs(3600)),
            timeout: Duration::from_secs(15 * 60),
            on_dead_letter: OnDeadLetter::HoldKey,
            batch_size: 500,
        }
    }
}

impl Policy {
    pub fn new() -> Self {
        Self::default()
    }

    /// How many attempts a message gets, the first included. 15 by default.
    pub fn attempts(self, attempts: u32) -> Self {
        Self { attempts, ..self }
    }

    /// The wait before the first retry, which doubles up to `longest`. From 1 s to 1 h by default.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { backoff: (first, longest), ..self }
    }

    /// How long a handler may run. 15 minutes by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn on_dead_letter(self, on_dead_letter: OnDeadLetter) -> Self {
        Self { on_dead_letter, ..self }
    }

    /// The most messages that a batch handler gets at once. 500 by default.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    pub(crate) fn mistake(&self) -> Option<&'static str> {
        let zero = self.attempts == 0 || self.timeout.is_zero() || self.batch_size == 0;
        let backwards =
            (self.backoff.0 > self.backoff.1).then_some("its first back-off is longer than its longest");
        zero.then_some("its attempts, timeout and batch size must be above zero").or(backwards)
    }

    fn delay(&self, attempts: u32) -> Duration {
        let doubled = (1..attempts.min(128)).fold(self.backoff.0, |delay, _| delay.saturating_mul(2));
        doubled.min(self.backoff.1)
    }

    /// What becomes of a message with this history when it fails so.
    pub(crate) fn judge(
        &self,
        failure: &Failure,
        history: &History,
        now: Timestamp,
        entropy: &Entropy,
    ) -> Outcome {
        let delay = match failure.class {
            Class::Snooze(delay) | Class::Wait(delay) => {
                return Outcome::Retry { delay, history: history.clone() };
            }
            Class::Outage => return Outcome::Retry { delay: Duration::ZERO, history: history.clone() },
            // While the store is away this outcome cannot be written, so each outage counts once.
            Class::Interrupted if history.interruptions() < FREE_INTERRUPTIONS => {
                let history = history.interrupted(now, failure.fault.id(), &failure.text());
                return Outcome::Retry { delay: Duration::ZERO, history };
            }
            Class::RetryAfter(delay) => Some(delay),
            Class::Retry | Class::Interrupted => {
                Some(entropy.jitter(self.delay(history.attempts.saturating_add(1))))
            }
            Class::Permanent => None,
        };
        let history = history.failed(now, failure.fault.id(), &failure.text());
        match delay {
            Some(delay) if history.attempts < self.attempts => Outcome::Retry { delay, history },
            _ => Outcome::Dead {
                hold_key: self.on_dead_letter == OnDeadLetter::HoldKey,
                history: history.died(),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn back_off_doubles_up_to_its_longest_and_never_overflows() {
        let seconds = |attempts| Policy::new().delay(attempts).as_secs();
        assert_eq!([1, 2, 3, 12, 13, 1_000, u32::MAX].map(seconds), [1, 2, 4, 2048, 3600, 3600, 3600]);
        let endless = Policy::new().backoff(Duration::from_nanos(1), Duration::MAX);
        assert_eq!(endless.delay(1_000), Duration::MAX);
        assert!(Entropy::seeded(1).jitter(Duration::MAX) > Duration::MAX / 2);
    }

    #[test]
    fn a_long_history_keeps_its_first_and_latest_errors() {
        let failed = |history: History, n| history.failed(Timestamp::default(), 11001, &format!("error {n}"));
        let errors = (1..=1_000).fold(History::default(), failed).errors();
        assert_eq!(
            (errors.len(), errors[0].attempt, errors[1].attempt, errors[99].attempt),
            (100, 1, 902, 1_000)
        );
    }
}
