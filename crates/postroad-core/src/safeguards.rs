//! The mechanisms that the guarantees rest on, which a test removes in turn to prove that its checkers can fail.
//!
//! Only a build with debug assertions has the switch, and it reaches no further than the thread that has set it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Safeguard {
    /// A commit is refused unless its node still holds its messages.
    Fence,
    /// An id that has been seen is not stored again.
    Deduplication,
    /// A node reads only the slots that it has leased.
    KeyLease,
    /// A read hears of a message that has committed behind its cursor.
    LateCommits,
    /// A silent node is evicted, which frees what it held.
    Recovery,
}

#[cfg(debug_assertions)]
thread_local! {
    static REMOVED: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}

impl Safeguard {
    #[cfg(not(debug_assertions))]
    pub const fn stands(self) -> bool {
        true
    }

    #[cfg(debug_assertions)]
    pub fn stands(self) -> bool {
        REMOVED.get() != Some(self)
    }

    /// For the rest of this thread's life.
    #[cfg(debug_assertions)]
    pub fn remove(self) {
        REMOVED.set(Some(self));
    }
}
