//! Which store each tenant has, and the guests that a process has opened.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use postroad_core::store::{Location, MAIN, SharedStore, TenantRecord, TenantState, Wake};
use postroad_core::{Error, Fault, InstanceId, Monitor, Result, StoreId, faults, lock};
use postroad_stores::StoreOptions;
use tokio::time::{Instant, timeout};

use super::nudges::Nudges;
use super::{Role, Site};
use crate::wiring::Wiring;

/// What the URIs of upkeep agents begin with.
pub(crate) const STORE_AGENT: &str = "store://";
/// How old the register may be when it is asked about a tenant that it knows.
const TRUSTED: Duration = Duration::from_secs(2);
const HAND_DOWNS: usize = 5;
const UNLISTED_REMEMBERED: usize = 10_000;

/// Gives the guest of a name, in place of its options. For simulations.
pub(crate) type Opener = Arc<dyn Fn(&str) -> SharedStore + Send + Sync>;

pub(crate) struct Directory {
    pub main: Arc<Site>,
    pub(super) store: SharedStore,
    pub(super) options: StoreOptions,
    pub(super) monitor: Monitor,
    pub(super) nudges: Nudges,
    opener: Option<Opener>,
    /// In a test harness every tenant and queue is in the main store.
    pub(super) flat: bool,
    register: Mutex<Arc<Register>>,
    has_guests: AtomicBool,
    heard: AtomicI64,
    /// When the last refresh that succeeded began, or the last that failed ended.
    refreshed: Mutex<Option<Instant>>,
    /// The last one that was not dropped.
    refreshing: tokio::sync::Mutex<Option<Refresh>>,
    /// Hashes of the tenants that were not listed when they were last looked up. Their names, each in an allocation
    /// that lives long, would pin the heap's pages.
    unlisted: Mutex<HashSet<u64>>,
    /// Stores that are open for a tenant that is being added.
    pub(super) staged: Mutex<Vec<Arc<Site>>>,
}

/// When it began, and how it failed if it did.
type Refresh = (Instant, Option<(&'static Fault, String)>);

#[derive(Debug, Default)]
pub(crate) struct Register {
    pub(super) edition: i64,
    pub(super) tenants: BTreeMap<String, TenantRecord>,
    pub guests: BTreeMap<StoreId, Arc<Site>>,
    /// The tenant stores that have an active tenant.
    pub active: BTreeSet<StoreId>,
}

impl Register {
    /// The URI and the affinity of each upkeep agent.
    pub fn agents(&self) -> impl Iterator<Item = (String, Option<String>)> {
        let sites = self.active.iter().filter_map(|id| self.guests.get(id));
        sites.map(|site| (format!("{STORE_AGENT}{}", site.name), Some(site.name.clone())))
    }

    /// The name of a tenant's store, unless that is the main one.
    pub fn store_of(&self, tenant: &str) -> Option<&str> {
        self.tenants.get(tenant).map(|tenant| tenant.store.as_str()).filter(|store| *store != MAIN)
    }

    pub fn is_in_use(&self) -> bool {
        self.edition != 0 || !self.guests.is_empty()
    }
}

impl Directory {
    pub fn new(store: &SharedStore, options: &StoreOptions, monitor: &Monitor, wiring: &Wiring) -> Arc<Self> {
        let main = Site::new(MAIN, Role::Main, options, monitor);
        let _ = main.store.set(store.clone());
        let ancillary = |(name, own): &(String, StoreOptions)| {
            let site = Site::new(name, Role::Ancillary(own.clone().into()), options, monitor);
            (site.id, site)
        };
        let guests = BTreeMap::from_iter(wiring.ancillaries.iter().map(ancillary));
        Arc::new(Self {
            main,
            store: store.clone(),
            options: options.clone(),
            monitor: monitor.clone(),
            nudges: Nudges::default(),
            opener: wiring.opener.clone(),
            flat: wiring.flat,
            has_guests: AtomicBool::new(!guests.is_empty()),
            register: Mutex::new(Arc::new(Register { guests, ..Register::default() })),
            heard: AtomicI64::new(i64::MAX),
            refreshed: Mutex::default(),
            refreshing: tokio::sync::Mutex::default(),
            unlisted: Mutex::default(),
            staged: Mutex::default(),
        })
    }

    pub fn register(&self) -> Arc<Register> {
        lock(&self.register).clone()
    }

    /// Whether it is still one of this process's stores.
    pub fn lists(&self, site: &Arc<Site>) -> bool {
        site.is_main() || self.register().guests.get(&site.id).is_some_and(|listed| Arc::ptr_eq(listed, site))
    }

    pub fn has_guests(&self) -> bool {
        self.has_guests.load(SeqCst)
    }

    /// Brings the register up to this moment, and passes nudges on. Callers that come together share one query.
    pub async fn refresh(&self) -> Result<()> {
        let asked = Instant::now();
        let mut last = self.refreshing.lock().await;
        // On a paused clock, one that began at the same instant may have begun before.
        if let Some((_, failure)) = last.as_ref().filter(|(began, _)| *began > asked) {
            return failure.as_ref().map_or(Ok(()), |(fault, message)| Err(fault.error(message)));
        }
        let (began, result) = (Instant::now(), self.hear().await);
        *lock(&self.refreshed) = Some(if result.is_ok() { began } else { Instant::now() });
        *last = Some((began, result.as_ref().err().map(|error| (error.fault(), error.message().into()))));
        result
    }

    async fn hear(&self) -> Result<()> {
        let tidings = self.store.tidings(self.heard.load(SeqCst)).await?;
        if tidings.edition != self.register().edition {
            self.take_register(tidings.edition, self.store.tenants().await?);
        }
        self.heard.store(tidings.number, SeqCst);
        let register = self.register();
        for (store, wake) in tidings.nudges {
            register.guests.get(&store).iter().for_each(|site| site.signals.wake(wake));
        }
        Ok(())
    }

    fn take_register(&self, edition: i64, tenants: Vec<TenantRecord>) {
        let (old, mut new) = (self.register(), Register { edition, ..Register::default() });
        new.guests.extend(
            old.guests
                .iter()
                .filter(|(_, site)| site.location().is_none())
                .map(|(id, site)| (*id, site.clone())),
        );
        for tenant in tenants.into_iter().filter(|tenant| tenant.state != TenantState::Removed) {
            if tenant.store != MAIN && !self.flat {
                let id = StoreId::of(&tenant.store);
                new.guests.entry(id).or_insert_with(|| self.site(&tenant.store, &tenant.location));
                new.active.extend((tenant.state == TenantState::Active).then_some(id));
            }
            new.tenants.insert(tenant.name.clone(), tenant);
        }
        let new = Arc::new(new);
        self.has_guests.store(!new.guests.is_empty(), SeqCst);
        *lock(&self.register) = new.clone();
        lock(&self.unlisted).clear();
        for (id, site) in &old.guests {
            if new.guests.get(id).is_none_or(|kept| !Arc::ptr_eq(kept, site)) {
                site.retired.cancel();
            } else if old.active.contains(id) != new.active.contains(id) {
                site.stir();
            }
        }
        self.main.signals.wake(Wake::TIDINGS);
    }

    /// The site of a tenant store: the one that is known, if it is still there.
    pub(super) fn site(&self, name: &str, location: &Location) -> Arc<Site> {
        let known = self.register().guests.get(&StoreId::of(name)).cloned().into_iter();
        let mut known = known.chain(lock(&self.staged).clone());
        let same = known.find(|site| site.name == name && site.location() == Some(location));
        same.unwrap_or_else(|| Site::new(name, Role::Tenant(location.clone()), &self.options, &self.monitor))
    }

    /// The store of a tenant whose work may be done.
    pub async fn of_tenant(&self, tenant: &str) -> Result<Arc<Site>> {
        let (site, state) = self.look_up(tenant).await?;
        if state == TenantState::Active {
            return Ok(site);
        }
        Err(faults::TENANT_DISABLED.error(format!("the tenant {tenant:?} is disabled")))
    }

    pub async fn look_up(&self, tenant: &str) -> Result<(Arc<Site>, TenantState)> {
        let lenient = |register: &Register| register.edition == 0 && !self.options.wants_listed_tenants();
        let (register, hash) = (self.register(), BuildHasherDefault::<DefaultHasher>::new().hash_one(tenant));
        if !(register.tenants.contains_key(tenant)
            || lenient(&register) && lock(&self.unlisted).contains(&hash))
        {
            self.refresh().await?;
        } else if lock(&self.refreshed).is_none_or(|at| at.elapsed() > TRUSTED)
            && timeout(TRUSTED, self.refresh()).await.is_err()
        {
            // What is known will do while the main store is away.
            *lock(&self.refreshed) = Some(Instant::now());
        }
        let register = self.register();
        match register.tenants.get(tenant) {
            Some(TenantRecord { store, state, .. }) => {
                Ok((register.guests.get(&StoreId::of(store)).unwrap_or(&self.main).clone(), *state))
            }
            None if lenient(&register) => {
                let mut unlisted = lock(&self.unlisted);
                if unlisted.len() >= UNLISTED_REMEMBERED {
                    unlisted.clear();
                }
                unlisted.insert(hash);
                Ok((self.main.clone(), TenantState::Active))
            }
            None => Err(faults::UNKNOWN_TENANT
                .error(format!("there is no tenant {tenant:?}: list it with `postroad tenants add`"))),
        }
    }

    /// The store with this id, if there is one.
    pub async fn find(&self, id: StoreId) -> Result<Option<Arc<Site>>> {
        if id == StoreId::MAIN {
            return Ok(Some(self.main.clone()));
        }
        if !self.register().guests.contains_key(&id) {
            self.refresh().await?;
        }
        Ok(self.register().guests.get(&id).cloned())
    }

    /// Where a message belongs that is now `here`: with the instance that it names by id, in the ancillary store
    /// of its queue, or in its tenant's store. Any other stays, unless it is in an ancillary store.
    pub async fn home(
        &self,
        here: &Arc<Site>,
        instance: Option<InstanceId>,
        ancillary: Option<StoreId>,
        tenant: Option<&str>,
    ) -> Result<Arc<Site>> {
        let tenants = match tenant {
            Some(tenant) => Some(self.of_tenant(tenant).await?),
            None => None,
        };
        for id in instance.map(InstanceId::store).into_iter().chain(ancillary) {
            if let Some(site) = self.find(id).await? {
                return Ok(site);
            }
        }
        Ok(tenants.unwrap_or_else(|| if here.is_ancillary() { &self.main } else { here }.clone()))
    }

    /// Opens a guest, unless it is open or braked.
    pub async fn open(self: &Arc<Self>, site: &Arc<Site>) -> Result<SharedStore> {
        let opening = async || match &site.brake {
            Some(brake) => {
                // It was there when it was listed, so a refusal now is an outage, as it is of one that is open.
                let outage = |error: Error| match error.is(faults::STORE_REFUSED) {
                    true => faults::STORE_UNAVAILABLE.error(error.message().to_owned()).because(error),
                    false => error,
                };
                brake.call(false, |_| true, async { self.connect(site, false).await.map_err(outage) }).await
            }
            None => Ok(self.store.clone()),
        };
        site.store.get_or_try_init(opening).await.cloned()
    }

    /// With `new`, a tenant store is created if it is not there.
    pub(super) async fn connect(self: &Arc<Self>, site: &Arc<Site>, new: bool) -> Result<SharedStore> {
        let store = match (&self.opener, &site.role, &site.brake) {
            (_, Role::Main, _) | (.., None) => return Ok(self.store.clone()),
            (Some(opener), ..) => opener(&site.name),
            (None, Role::Ancillary(own), Some(brake)) => {
                self.store.identify(Some(MAIN)).await?;
                let options = self.options.host((**own).clone(), brake);
                postroad_stores::open_guest(&options, &site.name, true, &self.monitor).await?
            }
            (None, Role::Tenant(location), Some(brake)) => {
                let mut options = self.options.host(self.options.locate(&site.name, location).await?, brake);
                if new {
                    self.store.identify(Some(MAIN)).await?;
                    self.store.make_room(location).await?;
                    options = options.migrate(true);
                }
                postroad_stores::open_guest(&options, &site.name, new, &self.monitor).await?
            }
        };
        self.hand_down(&store).await?;
        let (directory, signals, id) = (Arc::downgrade(self), site.signals.clone(), site.id);
        store.on_commit(Arc::new(move |wake| {
            signals.wake(wake);
            directory.upgrade().iter().for_each(|directory| directory.nudge(id, wake));
        }));
        self.nudges.start(self);
        Ok(store)
    }

    /// Gives a guest the main store's rules, and returns whether it had others. Whoever writes them checks them
    /// again, so that stale ones never stay.
    pub async fn hand_down(&self, guest: &SharedStore) -> Result<bool> {
        for round in 0..HAND_DOWNS {
            let rules = self.store.rules().await?;
            if guest.rules().await? == rules {
                return Ok(round > 0);
            }
            guest.adopt(&rules).await?;
        }
        Ok(true)
    }

    /// Tells other processes of the last sends, and closes every store.
    pub async fn close(&self) {
        let register = self.register();
        join_all(register.guests.values().filter_map(|site| Some(site.store.get()?.close()))).await;
        self.nudges.finish(self).await;
        self.store.close().await;
    }
}
