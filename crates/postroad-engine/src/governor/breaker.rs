//! A queue's circuit breaker. It does no I/O.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use postroad_core::MessageId;
use tokio::time::Instant;

/// Steps that ended longer ago say nothing about the present.
const MEMORY: Duration = Duration::from_secs(60);

/// When a node pauses a queue whose steps fail, and how often it then tries one.
///
/// ```
/// # use std::time::Duration;
/// let breaker = postroad::Breaker::new().failures(5).probe_every(Duration::from_secs(10));
/// let app = postroad::App::new("shop").breaker("shop", breaker);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Breaker {
    failures: Option<usize>,
    probe_every: Duration,
}

impl Default for Breaker {
    fn default() -> Self {
        Self { failures: Some(20), probe_every: Duration::from_secs(1) }
    }
}

impl Breaker {
    pub fn new() -> Self {
        Self::default()
    }

    /// One that never opens.
    pub fn off() -> Self {
        Self { failures: None, ..Self::default() }
    }

    /// It opens when this many different messages have failed, in over half of the queue's latest steps.
    /// 20 by default.
    pub fn failures(self, messages: usize) -> Self {
        Self { failures: Some(messages), ..self }
    }

    /// The pause between the steps that it tries while it is open. 1 s by default.
    pub fn probe_every(self, probe_every: Duration) -> Self {
        Self { probe_every, ..self }
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.failures.is_none_or(|failures| (1..=10_000).contains(&failures))
            && (Duration::from_millis(1)..=Duration::from_secs(86_400)).contains(&self.probe_every)
    }
}

/// What a step's end says about the things that its handler depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    Sound,
    Failed(MessageId),
    /// It has said that it takes nothing for this long.
    Away(Duration),
    Unknown,
}

#[derive(Debug)]
pub(crate) struct Circuit {
    breaker: Breaker,
    /// The latest steps, each with its message if it failed.
    ends: VecDeque<(Instant, Option<MessageId>)>,
    open: Option<Open>,
}

#[derive(Debug)]
struct Open {
    since: Instant,
    /// Absent while a probe runs.
    next_probe: Option<Instant>,
}

impl Circuit {
    pub fn new(breaker: Breaker) -> Self {
        Self { breaker, ends: VecDeque::new(), open: None }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn admits(&self, now: Instant) -> bool {
        self.open.as_ref().is_none_or(|open| open.next_probe.is_some_and(|next| next <= now))
    }

    pub fn next_probe(&self) -> Option<Instant> {
        self.open.as_ref()?.next_probe
    }

    /// Notes that a step starts. If it is a probe, returns how long its message is to wait should it fail: long
    /// enough that a few bad messages cannot take every probe.
    pub fn start(&mut self, now: Instant) -> Option<Duration> {
        let open = self.open.as_mut()?;
        open.next_probe = None;
        Some((now - open.since).min(Duration::from_secs(3600)))
    }

    /// Takes in the end of a step.
    pub fn end(&mut self, health: Health, probe: bool, now: Instant) {
        let failures = self.breaker.failures.unwrap_or_default();
        let next_probe = Some(now + self.breaker.probe_every);
        match (&mut self.open, health) {
            // An outage does not add to the wait of a message that fails a later probe.
            (Some(open), Health::Away(wait)) if probe => {
                *open = Open { since: now, next_probe: Some(now + wait) }
            }
            (None, Health::Away(wait)) => self.open = Some(Open { since: now, next_probe: Some(now + wait) }),
            (None, _) if self.breaker.failures.is_none() => {}
            (Some(_), Health::Sound) if probe => self.open = None,
            (Some(open), Health::Failed(_)) if probe => open.next_probe = next_probe,
            (Some(open), Health::Unknown) if probe => open.next_probe = Some(now),
            (Some(_), _) | (None, Health::Unknown) => {}
            (None, Health::Sound) => self.note(None, failures, now),
            (None, Health::Failed(id)) => {
                self.note(Some(id), failures, now);
                self.ends.retain(|(at, _)| now - *at < MEMORY);
                let failed = || self.ends.iter().filter_map(|(_, id)| *id);
                if failed().count() * 2 > self.ends.len() && BTreeSet::from_iter(failed()).len() >= failures {
                    self.ends.clear();
                    self.open = Some(Open { since: now, next_probe });
                }
            }
        }
    }

    fn note(&mut self, failed: Option<MessageId>, failures: usize, now: Instant) {
        if self.ends.len() >= failures * 5 {
            self.ends.pop_front();
        }
        self.ends.push_back((now, failed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn opens_after(healths: impl IntoIterator<Item = Health>) -> Option<usize> {
        let (mut circuit, now) = (Circuit::new(Breaker::new()), Instant::now());
        let mut ends = healths.into_iter().take(1_000);
        let at = ends.position(|health| {
            circuit.end(health, false, now);
            circuit.is_open()
        });
        at.map(|at| at + 1)
    }

    fn failed(number: usize) -> Health {
        Health::Failed(MessageId::derive(&[&number.to_string()]))
    }

    #[test]
    fn it_opens_only_when_many_messages_fail_in_most_steps() {
        assert_eq!(opens_after((0..).map(failed)), Some(20));
        assert_eq!(opens_after((0..).map(|n| failed(n % 19))), None);
        assert_eq!(opens_after((0..).map(|n| if n % 2 == 0 { Health::Sound } else { failed(n) })), None);
        assert_eq!(opens_after((0..).map(|n| if n < 500 { Health::Sound } else { failed(n) })), Some(551));
    }
}
