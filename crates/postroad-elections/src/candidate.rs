//! The rules of the election.
//!
//! A term has expired for a candidate who has seen the same record for the term's timeout, on its own
//! monotonic clock. It saw that record after it was written, which was after the holder's claim began, and its
//! swap fails if there has been a write since. So no two clocks are ever compared.

use std::fmt;
use std::time::Duration;

use postroad_core::{Entropy, Result, faults};
use tokio::time::Instant;

use crate::Election;
use crate::record::{Record, Term};
use crate::register::Link;

/// One contender in an election, with a connection of its own.
pub struct Candidate {
    link: Link,
    /// What the record says while we lead.
    term: Term,
    /// The last record of another's term, and when we first saw it.
    watched: Option<(Record, Instant)>,
}

/// How a round ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tally {
    /// Nobody else wins until the timeout has passed since the claim began, unless we resign.
    pub won: bool,
    /// The record's highest token, which is ours if we won. It is 0 where there is no record.
    pub token: i64,
}

impl Candidate {
    pub(crate) fn new(election: &Election, holder: &str, timeout: Duration) -> Self {
        let term = Term {
            holder: holder.to_owned(),
            candidate: Entropy::default().bits(),
            timeout_ms: timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX),
            ended: false,
        };
        Self { link: Link::new(election), term, watched: None }
    }

    /// One round: renews our term, or takes a free or expired one with the next token.
    ///
    /// A record whose token is below `seen`, the highest that any node has seen, is neither taken nor renewed.
    /// The call may be cancelled, and a term whose answer was lost is found by the next.
    pub async fn claim(&mut self, seen: i64) -> Result<Tally> {
        let Self { link, term: ours, watched } = self;
        let round = link.update(|record| {
            let token = match &record.term {
                _ if record.token < seen => None,
                Some(term) if term == ours => Some(record.token),
                Some(term) if term.candidate != ours.candidate && !has_expired(watched, &record, term) => {
                    None
                }
                _ => Some(record.token.saturating_add(1)),
            };
            match token {
                None => (None, Some(Tally { won: false, token: record.token })),
                Some(i64::MAX) => (None, None),
                Some(token) => {
                    let next = Record { token, term: Some(ours.clone()), ..record };
                    (Some(next), Some(Tally { won: true, token }))
                }
            }
        });
        round.await?.ok_or_else(|| {
            faults::TOKENS_EXHAUSTED.error(format!("the election at {} has no token left", link.election))
        })
    }

    /// Frees our term at once, keeping the token. Another's term is left alone.
    pub async fn resign(&mut self) -> Result<()> {
        let us = self.term.candidate;
        let free = |record: Record| {
            let is_ours = record.term.as_ref().is_some_and(|term| term.candidate == us);
            (is_ours.then_some(Record { term: None, ..record }), ())
        };
        self.link.update(free).await
    }
}

fn has_expired(watched: &mut Option<(Record, Instant)>, record: &Record, term: &Term) -> bool {
    watched.take_if(|(last, _)| last != record);
    let (_, since) = watched.get_or_insert_with(|| (record.clone(), Instant::now()));
    since.elapsed() >= Duration::from_millis(term.timeout_ms)
}

impl fmt::Debug for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Candidate({} at {})", self.term.holder, self.link.election)
    }
}
