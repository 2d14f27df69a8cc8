//! What was sent and what committed, with a checker for each guarantee.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use postroad::MessageId;
use postroad_core::store::{Filter, Inspection};
use postroad_core::{NodeId, lock};
use postroad_stores::memory::Memory;
use tokio::time::Instant;

use crate::outcomes::Deed;
use crate::workload::Work;

/// The places where each piece of work must leave exactly one effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Book {
    /// Its own handler's transaction, or that of the follow-up which it sent in place of opening one.
    Direct,
    FollowUp,
    /// A batch subscriber's transaction.
    Batch,
}

#[derive(Debug)]
pub(crate) struct Ledger {
    started: Instant,
    stores: Vec<Memory>,
    pages: Mutex<Pages>,
}

#[derive(Debug, Default)]
struct Pages {
    sent: BTreeMap<u64, (MessageId, Work)>,
    /// Work whose sender was told that it had been cancelled.
    cancelled: BTreeSet<u64>,
    effects: BTreeMap<(Book, u64), usize>,
    keys: BTreeMap<(Book, String), Vec<u64>>,
    /// The attempts whose handlers are running, by their numbers.
    running: BTreeMap<(Book, u64), Vec<(u64, NodeId)>>,
    attempts: u64,
    /// The last attempt at each piece of work that a member has begun.
    latest: BTreeMap<(Book, u64), (u64, NodeId)>,
    violations: Vec<String>,
    tried: BTreeSet<Deed>,
    deeds: Vec<Deed>,
    trace: Vec<String>,
}

pub(crate) struct Running(Arc<Ledger>, (Book, u64), u64);

impl Drop for Running {
    fn drop(&mut self) {
        let Self(ledger, place, attempt) = self;
        lock(&ledger.pages).running.entry(*place).or_default().retain(|(other, _)| other != attempt);
    }
}

impl Ledger {
    pub fn new(stores: Vec<Memory>) -> Self {
        Self { started: Instant::now(), stores, pages: Mutex::default() }
    }

    pub fn note(&self, what: String) {
        lock(&self.pages).trace.push(format!("{:?} {what}", self.started.elapsed()));
    }

    pub fn violate(&self, what: String) {
        self.note(what.clone());
        lock(&self.pages).violations.push(what);
    }

    fn is_member(&self, node: NodeId) -> bool {
        self.stores.iter().any(|store| store.is_member(node))
    }

    pub fn sent(&self, id: MessageId, work: Work) {
        lock(&self.pages).sent.insert(work.number, (id, work));
    }

    pub fn cancelled(&self, number: u64) {
        lock(&self.pages).cancelled.insert(number);
    }

    /// How many effects a key has so far.
    fn position(&self, book: Book, work: &Work) -> usize {
        work.key.clone().and_then(|key| Some(lock(&self.pages).keys.get(&(book, key))?.len())).unwrap_or(0)
    }

    /// Notes that a handler has begun, and until the first result is dropped, that it runs. The second is its effect.
    pub fn begin(
        self: &Arc<Self>,
        book: Book,
        work: &Work,
        node: NodeId,
    ) -> (Running, impl FnOnce() + Send + use<>) {
        let (place, position, is_member) =
            ((book, work.number), self.position(book, work), self.is_member(node));
        let (attempt, beside, has_cause) = {
            let pages = &mut *lock(&self.pages);
            pages.attempts += 1;
            let running = pages.running.entry(place).or_default();
            let beside = running.clone();
            running.push((pages.attempts, node));
            if is_member {
                pages.latest.insert(place, (pages.attempts, node));
            }
            (pages.attempts, beside, pages.effects.contains_key(&(Book::Direct, work.number)))
        };
        if is_member && let Some((_, other)) = beside.iter().find(|(_, other)| self.is_member(*other)) {
            self.violate(format!("G5: the members {other} and {node} both run {place:?}"));
        }
        if book != Book::Direct && work.transactional && !has_cause {
            self.violate(format!("G4: {place:?} is seen before the step that has sent it"));
        }
        let (ledger, work) = (self.clone(), work.clone());
        (Running(self.clone(), place, attempt), move || ledger.commit(book, &work, position, (attempt, node)))
    }

    /// `read` is the key's position when the handler began.
    fn commit(&self, book: Book, work: &Work, read: usize, (attempt, node): (u64, NodeId)) {
        let place = (book, work.number);
        if book != Book::Batch && read != self.position(book, work) {
            self.violate(format!("G3: {place:?} began before the step ahead of it had committed"));
        }
        let latest = lock(&self.pages).latest.get(&place).copied();
        if let Some((_, other)) = latest.filter(|(latest, other)| *latest > attempt && *other != node) {
            self.violate(format!("G6: {node} has committed {place:?} after {other} had taken it over"));
        }
        self.note(format!("{place:?}"));
        let mut pages = lock(&self.pages);
        *pages.effects.entry(place).or_default() += 1;
        if let Some(key) = &work.key {
            pages.keys.entry((book, key.clone())).or_default().push(work.number);
        }
    }

    pub fn is_first_try(&self, deed: Deed) -> bool {
        lock(&self.pages).tried.insert(deed)
    }

    pub fn did(&self, deed: Deed) {
        lock(&self.pages).deeds.push(deed);
        self.note(format!("{deed:?}"));
    }

    pub fn deeds(&self) -> Vec<Deed> {
        lock(&self.pages).deeds.clone()
    }

    /// The trace, and the violations that were seen as they happened.
    pub fn close(&self) -> (Vec<String>, Vec<String>) {
        let pages = &mut *lock(&self.pages);
        (std::mem::take(&mut pages.trace), std::mem::take(&mut pages.violations))
    }

    pub async fn check(&self) -> Vec<String> {
        let (mut removed, mut violations) = (BTreeSet::new(), Vec::new());
        for store in &self.stores {
            let removals = store.removals(&Filter::default(), usize::MAX).await.expect("removals");
            removed.extend(removals.iter().map(|removal| removal.id));
        }
        let pages = lock(&self.pages);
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
