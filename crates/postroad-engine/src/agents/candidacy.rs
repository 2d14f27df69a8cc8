//! Standing in an election that is held outside the store.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use postroad_core::{NodeId, after, faults};
use postroad_elections::Election;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::Confirmed;
use super::lease::Term;
use crate::context::Context;

/// Between a coordinator and its candidacy.
#[derive(Clone, Debug, Default)]
pub(super) struct Ballot {
    /// The node wants to lead, or has not yet finished leading.
    pub standing: watch::Sender<bool>,
    pub term: watch::Sender<Option<Term>>,
}

/// A node that is cut off from its store resigns here, since its coordinator may be stuck in a call.
pub(super) async fn stand(
    context: Arc<Context>,
    node: NodeId,
    election: Election,
    ballot: Ballot,
    member: Arc<Confirmed>,
) {
    let (settings, agency) = (context.wiring.settings, &context.agency);
    let mut candidate = election.candidate(&node.to_string(), settings.node_timeout);
    let mut standing = ballot.standing.subscribe();
    let tell = |term| {
        ballot.term.send_replace(term);
        context.signals.coordinator.notify_one();
    };
    loop {
        let (started, term, seen) =
            (Instant::now(), ballot.term.borrow().clone(), agency.elected.load(SeqCst));
        // Others must notice a resignation soon.
        let mut wait = settings.heartbeat / 4;
        // A token that a resource has outrun is of no more use.
        let spent = term.as_ref().is_some_and(|term| term.token < seen || term.confirmed.until().is_none());
        let wanted = *standing.borrow_and_update();
        let result = if wanted && !spent && member.until().is_some() {
            // Short enough for a second try within the grace period.
            let claimed = timeout_at(after(settings.node_timeout / 3), candidate.claim(seen)).await;
            claimed
                .unwrap_or_else(|_| {
                    Err(faults::ELECTION_UNAVAILABLE.error(format!("{election} did not answer")))
                })
                .map(Some)
        } else if term.is_some() {
            let resigned = candidate.resign().await;
            tell(None);
            resigned.map(|()| None)
        } else {
            wait = if wanted { wait } else { Duration::MAX };
            Ok(None)
        };
        match result {
            Ok(Some(tally)) if tally.won => {
                agency.elected.fetch_max(tally.token, SeqCst);
                let known = term.filter(|term| term.token == tally.token);
                let term = known
                    .clone()
                    .unwrap_or(Term { token: tally.token, confirmed: Arc::new(Confirmed::default()) });
                term.confirmed.extend(started, settings.node_timeout);
                if known.is_none() {
                    tell(Some(term));
                }
                wait = settings.heartbeat;
            }
            Ok(Some(tally)) => {
                agency.elected.fetch_max(tally.token, SeqCst);
                if tally.token < seen {
                    let message = format!(
                        "{election} is at the token {}, and {seen} has been seen: run `postroad tokens repair \
                         --app {} --election URL --above {seen}`",
                        tally.token,
                        context.wiring.app_name()
                    );
                    context.monitor.report("election", &faults::TOKEN_REGRESSED.error(message));
                }
                if term.is_some() {
                    tell(None);
                }
            }
            Ok(None) => {}
            Err(error) => context.monitor.report("", &error),
        }
        let _ = timeout_at(after(wait.saturating_sub(started.elapsed())), standing.changed()).await;
    }
}
