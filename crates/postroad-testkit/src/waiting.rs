//! Waiting on conditions. The time limits only turn a hang into a failure; no test depends on them.

use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(120);

/// Awaits `future`, and fails the test if it hangs.
pub async fn patiently<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE * 2, future).await.expect("the test hangs")
}

/// Waits until `holds` is true, and fails the test with `what` if it never is.
pub async fn eventually(what: &str, holds: impl AsyncFnMut() -> bool) {
    assert!(holds_in_time(holds).await, "it never came true that {what}");
}

/// The same, for a test that has more to say when it fails.
pub async fn holds_in_time(mut holds: impl AsyncFnMut() -> bool) -> bool {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    while !holds().await {
        if tokio::time::Instant::now() >= deadline {
            return false;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    true
}
