//! Getting data keys: from the cache, from the store, or by making them.
//!
//! The cache is used only within [`Vault::TRUST`] of the *start* of a look at the store's erasures. So that long after
//! an erasure no process gives its key out any more, even one that is no member, was paused, or is cut off.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use postroad_core::store::{
    AnyConnection, DataKey, RingKey, SharedStore, StoreKind, Subject, SubjectList, SubjectRow,
};
use postroad_core::{Error, Gauge, Monitor, Result, faults, lock};
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::cache::{Cache, Cell};
use crate::cipher::{Key, decode, encode};
use crate::keys::Slot;
use crate::ring::Ring;
use crate::token::stored_subjects;
use crate::{Keyring, Keys, ProviderState};

const ERASURES_AT_ONCE: usize = 1_000;
/// The most keys that are loaded before they are needed.
const EXPECTED: usize = 4_096;
/// After so many in a row that it has, the cache is taken to have the rest of what is expected.
const WARM: usize = 64;
/// How often keys are loaded again because a subject was erased or a key retired meanwhile.
const TRIES: usize = 5;

/// The caller's open transaction in the main store. On SQLite no other could store a new key before that has ended.
pub type Within<'a> = Option<&'a mut AnyConnection>;

pub enum KeyStore {
    Main(SharedStore),
    /// It is opened when it is first needed.
    Apart(Box<dyn Fn() -> BoxFuture<'static, Result<SharedStore>> + Send + Sync>),
}

type Slots = BTreeMap<Subject, Slot>;

/// Callers that come together share one call to the store.
#[derive(Default)]
struct Line {
    wanted: Mutex<BTreeSet<Subject>>,
    turn: tokio::sync::Mutex<()>,
}

/// All that a process has of a keyring. It does nothing until a key is needed.
pub struct Vault {
    pub(crate) ring: Ring,
    pub(crate) monitor: Monitor,
    source: KeyStore,
    apart: OnceCell<SharedStore>,
    cache: Mutex<Cache>,
    /// Apart, since on SQLite whoever makes keys may be waiting for the transaction of one who only loads some.
    loading: Line,
    making: Line,
    looking: tokio::sync::Mutex<()>,
    keeper: Mutex<JoinSet<()>>,
}

impl Vault {
    pub const TRUST: Duration = Duration::from_secs(2);

    pub fn new(keyring: Keyring, source: KeyStore, monitor: &Monitor) -> Arc<Self> {
        let (apart, cache, loading, making, looking, keeper) = Default::default();
        let (ring, monitor) = (Ring::new(keyring, monitor), monitor.clone());
        Arc::new(Self { ring, monitor, source, apart, cache, loading, making, looking, keeper })
    }

    /// The store that has the keys.
    pub async fn store(&self) -> Result<&SharedStore> {
        match &self.source {
            KeyStore::Main(store) => Ok(store),
            KeyStore::Apart(open) => self.apart.get_or_try_init(open).await,
        }
    }

    pub fn is_apart(&self) -> bool {
        matches!(self.source, KeyStore::Apart(_))
    }

    /// `None` until a provider has been called.
    pub fn provider_state(&self) -> Option<ProviderState> {
        lock(&self.ring.state).clone()
    }

    /// While it has data keys in memory: the last erasure whose key is not among them.
    pub fn wiped(&self) -> Option<i64> {
        let cache = lock(&self.cache);
        (!cache.is_empty()).then_some(cache.wiped)
    }

    /// Drops every key, as after a restore of the store.
    pub fn forget(&self) {
        lock(&self.cache).doubt();
        self.ring.expire(Duration::ZERO);
    }

    pub async fn close(&self) {
        lock(&self.keeper).abort_all();
        self.forget();
        if let Some(store) = self.apart.get() {
            store.close().await;
        }
    }

    /// Fills in all that the cache has, and returns whether that was everything.
    pub fn fill_cached<'k>(&self, all: impl IntoIterator<Item = &'k mut Keys>) -> bool {
        let cache = lock(&self.cache);
        let (is_trusted, mut is_whole) = (cache.is_trusted(), true);
        for keys in all {
            for (tenant, name, slot) in keys.slots() {
                *slot = cache
                    .get(tenant, name)
                    .filter(|_| is_trusted)
                    .cloned()
                    .map_or(Slot::Unknown, Slot::Known);
                is_whole &= matches!(slot, Slot::Known(_));
            }
            is_whole &= keys.disputed().next().is_none();
        }
        is_whole
    }

    /// Has the next call for a key also load those that these texts, each with its tenant, will soon need.
    pub fn expect<'t>(&self, texts: impl IntoIterator<Item = (Option<&'t str>, &'t [u8])>) {
        let room =
            (self.ring.keyring.cached.0 / 2).min(EXPECTED).saturating_sub(lock(&self.loading.wanted).len());
        let named = texts
            .into_iter()
            .flat_map(|(tenant, text)| stored_subjects(text).map(move |(name, _)| (tenant, name)));
        let (mut lacking, mut cached_in_a_row) = (Vec::new(), 0);
        for (tenant, name) in named {
            if lacking.len() == room || cached_in_a_row == WARM {
                break;
            } else if lock(&self.cache).get(tenant, &name).is_some() {
                cached_in_a_row += 1;
            } else {
                lacking.push(Subject { tenant: tenant.map(Into::into), name });
                cached_in_a_row = 0;
            }
        }
        lock(&self.loading.wanted).extend(lacking);
    }

    /// Fills in each key, or why it cannot be had. With `make`, a subject that has never had one gets one.
    pub async fn fill(self: &Arc<Self>, all: &mut [&mut Keys], make: bool, within: Within<'_>) {
        if !self.fill_cached(all.iter_mut().map(|keys| &mut **keys)) {
            Box::pin(self.fill_lacking(all, make, within)).await;
        }
    }

    async fn fill_lacking(self: &Arc<Self>, all: &mut [&mut Keys], make: bool, within: Within<'_>) {
        let subject =
            |tenant: Option<&str>, name: &str| Subject { tenant: tenant.map(Into::into), name: name.into() };
        let mut lacking = Vec::from_iter(all.iter_mut().flat_map(|keys| keys.slots()).filter_map(
            |(tenant, name, slot)| matches!(slot, Slot::Unknown).then(|| (subject(tenant, name), slot)),
        ));
        let wanted = BTreeSet::from_iter(lacking.iter().map(|(subject, _)| subject.clone()));
        let found = self.fetch(wanted, make, within).await.map_err(unavailable);
        for (subject, slot) in &mut lacking {
            **slot = match &found {
                Ok(found) => found.get(subject).cloned().unwrap_or(Slot::Unknown),
                Err(error) => Slot::failed(error),
            };
        }
        if all.iter().any(|keys| keys.disputed().next().is_some())
            && let Err(error) = self.look_again(Duration::ZERO).await.map_err(unavailable)
        {
            for keys in all {
                let disputed = BTreeSet::from_iter(keys.disputed().cloned());
                keys.slots().filter(|it| disputed.contains(it.1)).for_each(|it| *it.2 = Slot::failed(&error));
            }
        }
    }

    async fn fetch(
        self: &Arc<Self>,
        mut wanted: BTreeSet<Subject>,
        make: bool,
        within: Within<'_>,
    ) -> Result<Slots> {
        self.keep();
        let is_sqlite = matches!(&self.source, KeyStore::Main(store) if store.kind() == StoreKind::Sqlite);
        let within = within.filter(|_| is_sqlite);
        let line = if make && within.is_none() { &self.making } else { &self.loading };
        lock(&line.wanted).extend(wanted.iter().cloned());
        let turn = line.turn.lock().await;
        self.look().await?;
        let (mut found, mut all) = (Slots::new(), BTreeSet::new());
        {
            let (cache, others) = (lock(&self.cache), &mut *lock(&line.wanted));
            let cached = |it: &Subject| cache.get(it.tenant.as_deref(), &it.name).cloned();
            found.extend(wanted.iter().filter_map(|it| Some((it.clone(), Slot::Known(cached(it)?)))));
            if found.len() == wanted.len() {
                wanted.iter().for_each(|subject| _ = others.remove(subject));
                return Ok(found);
            }
            all.extend(
                std::mem::take(others).into_iter().chain(wanted.clone()).filter(|it| cached(it).is_none()),
            );
        }
        found.extend(self.load(&Vec::from_iter(all), make && within.is_none(), None).await?);
        drop(turn);
        wanted.retain(|subject| !found.contains_key(subject));
        if within.is_some() && !wanted.is_empty() {
            found.extend(self.load(&Vec::from_iter(wanted), make, within).await?);
        }
        Ok(found)
    }

    async fn load(&self, subjects: &[Subject], make: bool, mut within: Within<'_>) -> Result<Slots> {
        let store = self.store().await?;
        for _ in 0..TRIES {
            let changes = lock(&self.cache).changes;
            let mut rows = known(store.subjects(subjects, within.as_deref_mut()).await?);
            let mut slots = Slots::new();
            if make && rows.len() < subjects.len() {
                let lacking = Vec::from_iter(subjects.iter().filter(|it| !rows.contains_key(it)).cloned());
                match self.make(&lacking, within.as_deref_mut()).await {
                    Ok(()) => rows.extend(known(store.subjects(&lacking, within.as_deref_mut()).await?)),
                    // The others' keys may well be there.
                    Err(error) if error.is(faults::KEYS_UNAVAILABLE) => {
                        slots.extend(lacking.into_iter().map(|subject| (subject, Slot::failed(&error))));
                    }
                    Err(error) => return Err(error),
                }
            }
            for (subject, stored) in rows {
                let key = match stored {
                    Some(stored) => self.unwrap(&subject, &stored, within.as_deref_mut()).await.map(Some),
                    None => Ok(None),
                };
                let slot = key.map_or_else(
                    |error| Slot::failed(&unavailable(error)),
                    |key| Slot::Known(Cell::new(key)),
                );
                slots.insert(subject, slot);
            }
            self.look().await?;
            let cache = &mut *lock(&self.cache);
            if make && slots.len() < subjects.len() {
                // The key that wrapped the new ones has been retired.
                (cache.edition, cache.trusted_until) = (None, None);
            } else if cache.changes == changes {
                for (subject, slot) in &slots {
                    match slot {
                        // That transaction may yet be rolled back.
                        Slot::Known(cell) if within.is_some() => cache.lend(subject, cell),
                        Slot::Known(cell) => cache.put(subject, cell, self.ring.keyring.cached.0),
                        _ => {}
                    }
                }
                self.monitor.set(Gauge::KeysCached, Some(cache.len()));
                return Ok(slots);
            }
        }
        Err(faults::KEYS_UNAVAILABLE.error("the keyring keeps changing while keys are loaded"))
    }

    async fn make(&self, subjects: &[Subject], mut within: Within<'_>) -> Result<()> {
        let version = lock(&self.cache).edition.map_or(0, |edition| edition.version);
        let (version, wrapper) = match self.ring.cached(version) {
            Some(key) => (version, key?),
            None => self.current(within.as_deref_mut()).await?,
        };
        let new = |subject: &Subject| (subject.clone(), wrap(&wrapper, version, subject, &Key::random()));
        self.store()
            .await?
            .put_data_keys(&Vec::from_iter(subjects.iter().map(new)), None, within)
            .await
            .map(drop)
    }

    /// The current key, which is made if the ring has none.
    pub(crate) async fn current(&self, mut within: Within<'_>) -> Result<(i64, Arc<Key>)> {
        let store = self.store().await?;
        let mut last = store.ring(within.as_deref_mut()).await?.pop();
        if last.is_none() {
            // A provider that is away is asked no more often for this than for a key that is there.
            self.ring.cached(0).transpose()?;
            let first = self.ring.make(0, None).await.inspect_err(|error| self.ring.rest(error))?;
            store.add_to_ring(&first, within.as_deref_mut()).await?;
            last = store.ring(within.as_deref_mut()).await?.pop();
        }
        let last = last.ok_or_else(|| faults::KEYS_UNAVAILABLE.error("the keyring has no key"))?;
        Ok((last.version, self.ring_key(&last, within.is_some()).await?))
    }

    /// One that may be of a transaction that is yet to commit is not kept, since another may take its version.
    async fn ring_key(&self, stored: &RingKey, is_within: bool) -> Result<Arc<Key>> {
        let committed = lock(&self.cache).edition.map_or(0, |edition| edition.version);
        match is_within && stored.version > committed {
            true => Ok(Arc::new(self.ring.unwrap(stored).await?.1)),
            false => self.ring.key(stored).await,
        }
    }

    pub(crate) async fn unwrap(
        &self,
        subject: &Subject,
        stored: &DataKey,
        within: Within<'_>,
    ) -> Result<Key> {
        let (version, is_within) = (stored.version, within.is_some());
        let wrapper = match self.ring.cached(version) {
            Some(key) => key?,
            None => {
                let ring = self.store().await?.ring(within).await?;
                let retired =
                    || faults::KEYS_UNAVAILABLE.error(format!("key {version} has just been retired"));
                self.ring_key(ring.iter().find(|key| key.version == version).ok_or_else(retired)?, is_within)
                    .await?
            }
        };
        let key = || Key::of(&wrapper.open(&binding(subject), decode(&stored.wrapped)?)?);
        key().ok_or_else(|| faults::UNDECRYPTABLE.error(format!("the stored key of {subject} is damaged")))
    }

    /// Makes sure that the cache can be trusted.
    pub async fn look(&self) -> Result<()> {
        if lock(&self.cache).is_trusted() { Ok(()) } else { self.look_again(Self::TRUST).await }
    }

    /// Wipes the keys of the subjects that have been erased, unless that was done within `age`.
    pub async fn look_again(&self, age: Duration) -> Result<()> {
        let _looking = self.looking.lock().await;
        let started = Instant::now();
        if lock(&self.cache).trusted_until.is_some_and(|until| started + Self::TRUST < until + age) {
            return Ok(());
        }
        let looked = async {
            let store = self.store().await?;
            let edition = store.key_edition().await?;
            let (known, is_empty, mut wiped) = {
                let cache = lock(&self.cache);
                (cache.edition, cache.is_empty(), cache.wiped)
            };
            if known.is_some_and(|it| {
                edition.origin != it.origin || edition.erasure < it.erasure || edition.version < it.version
            }) {
                self.forget();
            }
            if is_empty && wiped != edition.erasure {
                // A key that is being loaded has been read before.
                lock(&self.cache).doubt();
                wiped = if lock(&self.cache).is_empty() { edition.erasure } else { wiped };
            }
            while wiped < edition.erasure {
                let rows =
                    store.list_subjects(SubjectList::Erased { after: wiped }, ERASURES_AT_ONCE).await?;
                wiped =
                    rows.last().and_then(|row| row.erasure.as_ref()).map_or(edition.erasure, |it| it.number);
                lock(&self.cache).wipe(&rows.into_iter().map(|row| row.subject).collect());
            }
            let cache = &mut *lock(&self.cache);
            (cache.edition, cache.wiped, cache.trusted_until) =
                (Some(edition), edition.erasure, Some(started + Self::TRUST));
            Ok(())
        };
        looked.await.inspect_err(|_| self.forget())
    }

    /// Starts the tasks that follow erasures, drop old keys and watch the provider, unless they are running.
    pub fn keep(self: &Arc<Self>) {
        let keeper = &mut *lock(&self.keeper);
        while keeper.try_join_next().is_some() {}
        if keeper.is_empty() {
            keeper.spawn(keep(Arc::downgrade(self)));
            keeper.spawn(watch(Arc::downgrade(self)));
        }
    }
}

async fn keep(vault: Weak<Vault>) {
    loop {
        sleep(Vault::TRUST / 2).await;
        let Some(vault) = vault.upgrade() else { return };
        let age = vault.ring.keyring.cached.1;
        let has_none = {
            let cache = &mut *lock(&vault.cache);
            cache.expire(age);
            vault.monitor.set(Gauge::KeysCached, Some(cache.len()));
            cache.is_empty()
        };
        vault.ring.expire(age);
        if !has_none {
            // Whoever next needs a key hears of a failure.
            let _ = vault.look_again(Vault::TRUST / 4).await;
        }
    }
}

/// Asks a provider that is down or slow again. A process that is not ready gets no work that would.
async fn watch(vault: Weak<Vault>) {
    loop {
        sleep(Vault::TRUST).await;
        let Some(vault) = vault.upgrade() else { return };
        if vault.provider_state().is_some_and(|state| state != ProviderState::Well) {
            let _ = vault.tend(false).await;
        }
    }
}

/// The subjects that have a key or have been erased.
fn known(rows: Vec<SubjectRow>) -> BTreeMap<Subject, Option<DataKey>> {
    let rows = rows.into_iter().filter(|row| row.key.is_some() || row.erasure.is_some());
    rows.map(|row| (row.subject, row.key.filter(|_| row.erasure.is_none()))).collect()
}

fn binding(subject: &Subject) -> String {
    format!("postroad data key 1\0{}\0{}", subject.tenant.as_deref().unwrap_or_default(), subject.name)
}

pub(crate) fn wrap(wrapper: &Key, version: i64, subject: &Subject, key: &Key) -> DataKey {
    DataKey { version, wrapped: encode(wrapper.seal(&binding(subject), key.bytes())) }
}

/// The store of the keys need not be that of the work, whose outage this is not.
fn unavailable(error: Error) -> Error {
    match [faults::KEYS_UNAVAILABLE, faults::UNDECRYPTABLE, faults::NESTED_WRITE].contains(&error.fault()) {
        true => error,
        false => faults::KEYS_UNAVAILABLE.error(format!("the store of the keys failed: {}", error.message())),
    }
}

impl fmt::Debug for KeyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("KeyStore")
    }
}

impl fmt::Debug for Vault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Vault")
    }
}
