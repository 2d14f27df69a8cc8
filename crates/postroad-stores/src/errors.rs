//! Which fault a database's error is.

use postroad_core::{Error, Fault, NodeId, faults};

pub(crate) fn tokens_exhausted() -> Error {
    faults::TOKENS_EXHAUSTED.error("the store has given its last token, so no lease can be taken")
}

/// The fault that a sqlx error amounts to.
pub fn classify(error: &sqlx::Error) -> &'static Fault {
    use sqlx::Error::*;
    let error = match error {
        Database(error) => error,
        Io(_) | Tls(_) | Protocol(_) | PoolTimedOut | WorkerCrashed => return faults::STORE_UNAVAILABLE,
        _ => return faults::STORE_REFUSED,
    };
    let code = error.code().unwrap_or_default();
    // A SQLSTATE has five characters; SQLite's numbers are shorter, with the primary code in the low byte.
    if let (true, Ok(number)) = (code.len() < 5, code.parse::<u32>()) {
        return match number & 0xff {
            5 | 6 | 10 => faults::STORE_UNAVAILABLE,
            13 => faults::STORE_FULL,
            _ => faults::STORE_REFUSED,
        };
    }
    match &*code {
        "PR001" => faults::CLAIM_LOST,
        "PR002" => faults::MEMBERSHIP_LOST,
        "PR003" => faults::TRANSACTION_ENDED,
        "40001" | "40P01" | "55P03" => faults::CONFLICT,
        "25P02" => faults::TRANSACTION_ABORTED,
        "53100" => faults::STORE_FULL,
        // Read-only after a failover; out of connections; ended by the server; a lost prepared statement.
        "25006" | "53300" | "25P03" | "26000" | "42P05" => faults::STORE_UNAVAILABLE,
        // A migration changed a table under a prepared statement.
        "0A000" if error.message().contains("cached plan") => faults::STORE_UNAVAILABLE,
        code if code.starts_with("08") || code.starts_with("57P") => faults::STORE_UNAVAILABLE,
        _ => faults::STORE_REFUSED,
    }
}

pub(crate) fn claim_lost() -> Error {
    faults::CLAIM_LOST.error("a message is no longer held by this node")
}

pub(crate) fn membership_lost(node: NodeId) -> Error {
    faults::MEMBERSHIP_LOST.error(format!("node {node} is no longer a member"))
}

pub(crate) fn no_materialized_views(view: &str) -> Error {
    faults::STORE_UNSUPPORTED
        .error(format!("this store has no materialized views: give {view:?} the code that refreshes it"))
}
