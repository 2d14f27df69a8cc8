//! What was sent and what committed, with a checker for each guarantee.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use postroad::MessageId;
use postroad_core::lock;
use postroad_core::store::Removal;
use tokio::time::Instant;

use super::outcomes::Deed;
use super::workload::Work;

/// The places where each piece of work must leave exactly one effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Book {
    /// Its own handler's transaction, or that of the follow-up which it sent in place of opening one.
    Direct,
    FollowUp,
    /// A batch subscriber's transaction.
    Batch,
}

#[derive(Debug)]
pub(super) struct Ledger {
    started: Instant,
    pages: Mutex<Pages>,
}

#[derive(Debug, Default)]
struct Pages {
    sent: BTreeMap<u64, (MessageId, Work)>,
    /// Work whose sender was told that it had been cancelled.
    cancelled: BTreeSet<u64>,
    effects: BTreeMap<(Book, u64), usize>,
    keys: BTreeMap<(Book, String), Vec<u64>>,
    overlaps: Vec<String>,
    tried: BTreeSet<Deed>,
    deeds: Vec<Deed>,
    trace: Vec<String>,
}

impl Ledger {
    pub fn new() -> Self {
        Self { started: Instant::now(), pages: Mutex::default() }
    }

    pub fn sent(&self, id: MessageId, work: Work) {
        lock(&self.pages).sent.insert(work.number, (id, work));
    }

    pub fn cancelled(&self, number: u64) {
        lock(&self.pages).cancelled.insert(number);
    }

    /// How many effects a key has so far.
    pub fn position(&self, book: Book, work: &Work) -> usize {
        work.key.clone().and_then(|key| Some(lock(&self.pages).keys.get(&(book, key))?.len())).unwrap_or(0)
    }

    /// Records a commit. `read` is the key's position when the handler began, where it looked.
    pub fn commit(&self, book: Book, work: &Work, read: Option<usize>) {
        let (position, number) = (self.position(book, work), work.number);
        let mut pages = lock(&self.pages);
        if read.is_some_and(|read| read != position) {
            pages
                .overlaps
                .push(format!("G3: {book:?} {number} began before the step ahead of it had committed"));
        }
        *pages.effects.entry((book, number)).or_default() += 1;
        if let Some(key) = &work.key {
            pages.keys.entry((book, key.clone())).or_default().push(number);
        }
        pages.trace.push(format!("{:?} {book:?} {number}", self.started.elapsed()));
    }

    pub fn is_first_try(&self, deed: Deed) -> bool {
        lock(&self.pages).tried.insert(deed)
    }

    pub fn did(&self, deed: Deed) {
        let mut pages = lock(&self.pages);
        pages.deeds.push(deed);
        pages.trace.push(format!("{:?} {deed:?}", self.started.elapsed()));
    }

    pub fn deeds(&self) -> Vec<Deed> {
        lock(&self.pages).deeds.clone()
    }

    pub fn trace(&self) -> Vec<String> {
        lock(&self.pages).trace.clone()
    }

    pub fn check(&self, removals: &[Removal]) -> Vec<String> {
        let pages = lock(&self.pages);
        let removed: BTreeSet<_> = removals.iter().map(|removal| removal.id).collect();
        let mut violations = pages.overlaps.clone();
        for (number, (id, work)) in &pages.sent {
            let gone = removed.contains(id);
            if gone && !work.may_be_removed || pages.cancelled.contains(number) && !gone {
                violations.push(format!("G1: the record of removals is wrong about {number}"));
            }
            for book in [Book::Direct, Book::FollowUp, Book::Batch] {
                let expected = usize::from(!gone && (book != Book::Direct || work.transactional));
                let found = pages.effects.get(&(book, *number)).copied().unwrap_or(0);
                if found != expected {
                    let guarantee = if found < expected { "G1" } else { "G2" };
                    violations
                        .push(format!("{guarantee}: {number} has {found} {book:?} effects, not {expected}"));
                }
            }
        }
        // Each key has one sender, whose numbers grow.
        for (key, numbers) in pages.keys.iter().filter(|(_, numbers)| !numbers.is_sorted()) {
            violations.push(format!("G3: {key:?} committed in the order {numbers:?}"));
        }
        violations
    }
}
