//! Which step the current task is running, so that a call that would wait for that step is refused.

use std::sync::atomic::{AtomicU64, Ordering};

tokio::task_local! {
    static STEP: u64;
}

/// Runs `future` as a step.
pub fn enter<F: Future>(future: F) -> impl Future<Output = F::Output> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    STEP.scope(NEXT.fetch_add(1, Ordering::Relaxed), future)
}

/// A number that is the same throughout one step, and differs between steps.
pub fn current() -> Option<u64> {
    STEP.try_with(|step| *step).ok()
}
