//! The limits on what can be sent, and the checks that apply them.

use crate::{Result, faults};

pub const BODY_BYTES: usize = 16 << 20;
pub const HEADER_BYTES: usize = 64 << 10;
/// Keys, ids and tenants.
pub const TEXT_BYTES: usize = 1 << 10;
/// Names of apps, queues, types and subscriptions.
pub const NAME_BYTES: usize = 255;
/// The deepest nesting that serde_json reads.
pub const JSON_DEPTH: usize = 127;
pub const STEP_SENDS: usize = 100_000;
/// The events of one append, over all its streams.
pub const APPEND_EVENTS: usize = 100_000;
/// A saga's state, the result of an instance, a snapshot, and a document of a view.
pub const STATE_BYTES: usize = 1 << 20;
/// All else that a live instance carries from step to step: correlations, timers, calls and undos.
pub const PROGRESS_BYTES: usize = 32 << 20;
/// A workflow's journal, before it must start over.
pub const JOURNAL_ENTRIES: usize = 100_000;
pub const JOURNAL_BYTES: usize = 64 << 20;
/// What is kept of one attempt's error.
pub const ERROR_BYTES: usize = 4 << 10;
/// How many attempts' errors a message keeps: the first, and the latest.
pub const ERRORS_KEPT: usize = 100;
/// Larger payloads are left out of a read and loaded when their step starts, so rows bound a read's bytes.
pub const INLINE_BYTES: usize = 4 << 10;
/// The payloads of one batch, one group of commits or one statement, unless a single message is larger.
pub const BATCH_BYTES: usize = 4 << 20;

pub fn check_size(what: &str, size: usize, limit: usize) -> Result<()> {
    if size <= limit {
        return Ok(());
    }
    Err(faults::OVER_LIMIT.error(format!("{what} has {size} bytes, over the limit of {limit}")))
}

/// Checks a key, an id or a tenant.
pub fn check_text(what: &str, text: &str) -> Result<()> {
    check_size(what, text.len(), TEXT_BYTES)?;
    if text.is_empty() {
        return Err(
            faults::INVALID_MESSAGE.error(format!("{what} is empty: give it a value or leave it out"))
        );
    }
    if text.contains('\0') {
        return Err(faults::INVALID_MESSAGE.error(format!("{what} holds a NUL character: remove it")));
    }
    Ok(())
}

/// Checks the name of an app, a queue, a type or a subscription.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    check_size(what, name.len(), NAME_BYTES)?;
    if name.is_empty() || name.contains(|c: char| c.is_ascii_control()) {
        let message = format!("{what} {name:?} is not a name: use some text with no control characters");
        return Err(faults::INVALID_MESSAGE.error(message));
    }
    Ok(())
}

/// Makes any text fit to store as an error: bounded, and with no NUL.
pub fn error_text(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(ERROR_BYTES)];
    let mut stored = kept.replace('\0', "\\0");
    if kept.len() < text.len() {
        stored.push_str(&format!("… ({} more bytes)", text.len() - kept.len()));
    }
    stored
}
