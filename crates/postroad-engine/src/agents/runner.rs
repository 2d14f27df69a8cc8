//! Runs an agent's work for as long as its lease lasts.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use futures_util::future::join_all;
use postroad_core::store::Mark;
use postroad_core::{faults, limits};
use tokio::time::sleep;
use tracing::Instrument;

use super::Lease;
use super::agent::Work;
use crate::steps::panic_text;

/// In heartbeats: how long a run must last for its earlier failures to be forgotten, and the longest back-off.
const STEADY: u32 = 30;
const LONGEST_BACKOFF: u32 = 150;

/// `failures` is how often in a row it has failed, on any node.
pub(super) async fn run(lease: Lease, works: Vec<Work>, failures: u32) {
    let span = tracing::info_span!(target: "postroad", "agent", uri = lease.uri(), token = lease.token());
    let working = async {
        join_all(works.iter().map(|work| keep_running(&lease, work, failures))).await;
        lease.stopping().await;
    };
    tokio::select! {
        biased;
        () = lease.lost() => {}
        () = working.instrument(span) => {}
    }
    lease.finish();
}

async fn keep_running(lease: &Lease, work: &Work, mut failures: u32) {
    let (context, uri) = (&lease.0.context, lease.uri());
    let heartbeat = context.wiring.settings.heartbeat;
    // For people only, so a failure to store it changes nothing.
    let mark = async |failures, error| {
        let _ = context.store.mark(context.wiring.app_name(), uri, &Mark::Failures(failures, error)).await;
    };
    while !lease.is_stopping() {
        let steady = async {
            sleep(heartbeat * STEADY).await;
            if std::mem::take(&mut failures) > 0 {
                mark(0, None).await;
            }
            std::future::pending().await
        };
        let result = tokio::select! {
            biased;
            result = AssertUnwindSafe(async { work(lease.clone()).await }).catch_unwind() => result,
            never = steady => never,
        };
        let error = match result {
            Ok(Ok(())) if failures > 0 && !lease.is_stopping() => return mark(0, None).await,
            Ok(Ok(())) => return,
            _ if !lease.is_held() => return,
            Ok(Err(failure)) => failure.text(),
            Err(panic) => limits::error_text(&format!("it panicked: {}", panic_text(&*panic))),
        };
        failures = failures.saturating_add(1).min(i32::MAX as u32);
        let message = format!("the agent {uri:?} failed, {failures} in a row: {error}");
        context.monitor.report(uri, &faults::AGENT_FAILED.error(message));
        mark(failures, Some(error)).await;
        let backoff = (heartbeat / 4 * (1 << failures.min(16))).min(heartbeat * LONGEST_BACKOFF);
        lease.rest(context.entropy.jitter(backoff)).await;
    }
}
