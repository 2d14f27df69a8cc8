//! Keeps a workflow's code from the node's runtime, so that using tokio's timers, sockets or tasks always parks it.
//!
//! On the node's runtime they would work until the first replay: a timeout, say, would begin anew at each.

use tokio::runtime::{Builder, Runtime};

thread_local! {
    /// It has no drivers and is never run. Tokio refuses a timer or a socket by a panic, which must unwind.
    static BARE: Option<Runtime> = Builder::new_current_thread().build().ok().filter(|_| cfg!(panic = "unwind"));
}

/// Runs `code`, and also returns whether it spawned a task.
pub(super) fn isolated<T>(code: impl FnOnce() -> T) -> (T, bool) {
    BARE.with(|bare| {
        let tasks = || bare.as_ref().map(|bare| bare.metrics().num_alive_tasks());
        let (before, _entered) = (tasks(), bare.as_ref().map(Runtime::enter));
        (code(), tasks() != before)
    })
}

/// Whether a panic is tokio's, for want of a driver.
pub(super) fn is_refusal(panic: &str) -> bool {
    panic.starts_with("A Tokio 1.x context was found")
}
