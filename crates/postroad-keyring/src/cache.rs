//! The data keys in a process's memory. It does no I/O.
//!
//! It knows every key that it has given out for as long as anyone has that, so that an erasure wipes them all.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, PoisonError, RwLock, Weak};
use std::time::Duration;

use postroad_core::store::{KeyEdition, Subject};
use tokio::time::Instant;

use crate::cipher::Key;

/// A subject's key, until it is erased.
pub(crate) struct Cell(RwLock<Option<Key>>);

impl Cell {
    pub fn new(key: Option<Key>) -> Arc<Self> {
        Arc::new(Self(RwLock::new(key)))
    }

    pub fn with<T>(&self, code: impl FnOnce(&Key) -> T) -> Option<T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(code)
    }

    pub fn is_erased(&self) -> bool {
        self.with(|_| ()).is_none()
    }

    fn wipe(&self) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

type Cells = HashMap<String, Arc<Cell>>;

#[derive(Default)]
pub(crate) struct Cache {
    /// By name: those of no tenant, and those of each.
    cells: (Cells, BTreeMap<String, Cells>),
    /// When each was loaded, oldest first.
    order: VecDeque<(Instant, Subject)>,
    /// Those that are no longer handed out, and that a step or an event may still have.
    lent: Vec<(Subject, Weak<Cell>)>,
    /// It has no key of an erasure up to this one. `None` until the store has been asked, and after that has failed.
    pub edition: Option<KeyEdition>,
    /// The last erasure that it has heard of, which outlasts such a failure.
    pub wiped: i64,
    /// Until when no erasure that it has not heard of can be complete.
    pub trusted_until: Option<Instant>,
    /// Counts the changes after which a key that was read before must not be put in.
    pub changes: u64,
}

impl Cache {
    pub fn is_trusted(&self) -> bool {
        self.trusted_until.is_some_and(|until| Instant::now() < until)
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty() && self.lent.is_empty()
    }

    pub fn get(&self, tenant: Option<&str>, name: &str) -> Option<&Arc<Cell>> {
        tenant.map_or(Some(&self.cells.0), |tenant| self.cells.1.get(tenant))?.get(name)
    }

    pub fn put(&mut self, subject: &Subject, cell: &Arc<Cell>, capacity: usize) {
        if self.get(subject.tenant.as_deref(), &subject.name).is_some() {
            return self.lend(subject, cell);
        }
        self.beside(subject).insert(subject.name.clone(), cell.clone());
        self.order.push_back((Instant::now(), subject.clone()));
        while self.len() > capacity {
            self.drop_oldest();
        }
    }

    /// Those of its tenant.
    fn beside(&mut self, subject: &Subject) -> &mut Cells {
        subject.tenant.clone().map_or(&mut self.cells.0, |tenant| self.cells.1.entry(tenant).or_default())
    }

    pub fn lend(&mut self, subject: &Subject, cell: &Arc<Cell>) {
        self.lent.push((subject.clone(), Arc::downgrade(cell)));
    }

    fn drop_oldest(&mut self) {
        let Some((_, subject)) = self.order.pop_front() else { return };
        let cell = self.beside(&subject).remove(&subject.name).filter(|cell| Arc::strong_count(cell) > 1);
        if let Some(tenant) = subject.tenant.as_ref().filter(|_| self.beside(&subject).is_empty()) {
            self.cells.1.remove(tenant);
        }
        cell.iter().for_each(|cell| self.lend(&subject, cell));
    }

    /// Drops those that were loaded this long ago.
    pub fn expire(&mut self, age: Duration) {
        while self.order.front().is_some_and(|(loaded, _)| loaded.elapsed() >= age) {
            self.drop_oldest();
        }
        self.lent.retain(|(_, cell)| cell.strong_count() > 0);
    }

    /// The store may have been restored, and may lack keys that would then encrypt what nobody can read.
    pub fn doubt(&mut self) {
        self.expire(Duration::ZERO);
        (self.edition, self.trusted_until, self.changes) = (None, None, self.changes + 1);
    }

    pub fn wipe(&mut self, erased: &BTreeSet<Subject>) {
        erased.iter().filter_map(|it| self.get(it.tenant.as_deref(), &it.name)).for_each(|cell| cell.wipe());
        let lent = self.lent.iter().filter(|(subject, _)| erased.contains(subject));
        lent.filter_map(|(_, cell)| cell.upgrade()).for_each(|cell| cell.wipe());
        self.changes += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn it_keeps_to_its_bounds_and_wipes_a_key_that_has_left_it() {
        let (mut cache, subject) =
            (Cache::default(), |n: usize| Subject { tenant: None, name: n.to_string() });
        let cells = [0; 5].map(|_| Cell::new(Some(Key::random())));
        cells.iter().enumerate().for_each(|(n, cell)| cache.put(&subject(n), cell, 3));
        assert_eq!(
            (cache.len(), cache.get(None, "1").is_some(), cache.get(None, "2").is_some()),
            (3, false, true)
        );

        cache.wipe(&[subject(0), subject(4), Subject { tenant: Some("other".into()), ..subject(3) }].into());
        assert_eq!(cells.each_ref().map(|cell| cell.is_erased()), [true, false, false, false, true]);
        drop(cells);
        cache.expire(Duration::ZERO);
        assert!(cache.is_empty());
    }
}
