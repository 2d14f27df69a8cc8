//! What of a store this build could not read. It changes nothing, and runs no handler.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use postroad_core::store::{Entry, Filter, InstanceFilter, PARCEL, Profile, Shelf};
use postroad_core::{Address, Entropy, Error, Monitor, Result, faults};
use postroad_stores::StoreOptions;
use serde::Serialize;

use super::App;
use crate::Delivery;
use crate::context::Context;
use crate::steps::panic_text;

const PAGE: usize = 500;
/// How many kinds of problem are told apart.
const KINDS: usize = 1_000;

/// Stored things of one kind that have one fault.
#[derive(Debug, Serialize)]
pub struct Unreadable {
    pub id: u32,
    pub name: &'static str,
    pub store: String,
    pub about: String,
    pub count: u64,
    /// The id of the first, and what is wrong with it.
    pub example: Option<String>,
    pub problem: String,
}

#[derive(Debug, Default)]
pub struct Compatibility {
    pub messages: u64,
    pub instances: u64,
    /// Those that the build would apply when it starts.
    pub pending_migrations: Vec<i64>,
    pub unreadable: BTreeMap<(String, String, u32), Unreadable>,
}

impl Compatibility {
    fn note(&mut self, store: &str, mut about: String, example: Option<String>, error: &Error) {
        let (id, name) = (error.fault().id(), error.fault().name());
        if self.unreadable.len() >= KINDS && !self.unreadable.contains_key(&(store.into(), about.clone(), id))
        {
            about = "other things".into();
        }
        let (store, problem) = (store.to_owned(), error.message().to_owned());
        let new =
            Unreadable { id, name, store: store.clone(), about: about.clone(), count: 0, example, problem };
        self.unreadable.entry((store, about, id)).or_insert(new).count += 1;
    }
}

impl App {
    /// Reads every waiting message and every live instance of this app, in all its stores.
    #[doc(hidden)]
    pub async fn check(self, store: StoreOptions) -> Result<Compatibility> {
        let (wiring, options, monitor) =
            (self.wire(false)?, store.as_main().migrate(false), Monitor::default());
        // Not `open`: before a deploy the store may well lack this build's migrations.
        let store = postroad_stores::connect(&options, &monitor).await?;
        let main = Arc::new(Context::new(store, &options, monitor, wiring, Entropy::default()));
        let checked = check(&main).await;
        main.close().await;
        checked
    }
}

async fn check(main: &Arc<Context>) -> Result<Compatibility> {
    let pending_migrations = main.store.pending_migrations().await?;
    let mut found = Compatibility { pending_migrations, ..Compatibility::default() };
    if found.pending_migrations.first() == Some(&1) {
        return Err(faults::NOT_FOUND.error("there is no store to check at that URL"));
    }
    main.directory.refresh().await?;
    let members = Vec::from_iter(main.store.members().await?.into_iter().map(|(_, profile)| profile));
    let register = main.directory.register();
    for site in [&main.site].into_iter().chain(register.guests.values()) {
        let checked = async {
            let context = main.at(site).await?;
            check_messages(&context, &members, &mut found).await?;
            check_instances(&context, &mut found).await
        };
        if let Err(error) = checked.await {
            found.note(&site.name, "the store".into(), None, &error);
        }
    }
    Ok(found)
}

async fn check_messages(context: &Context, members: &[Profile], found: &mut Compatibility) -> Result<()> {
    let (Context { store, wiring, site, .. }, app) = (context, context.wiring.app_name());
    let routes = BTreeMap::from_iter(wiring.routes.iter().map(|route| (&route.address, route)));
    let handled =
        |ours: bool| members.iter().filter(move |node| (node.app == app) == ours).flat_map(|n| &n.handles);
    let (theirs, until_now) = (BTreeSet::from_iter(handled(false)), BTreeSet::from_iter(handled(true)));
    let is_named_for_app = |name: &str| name.split('/').next() == Some(app);
    let is_ours = |address: &Address| match &address.subscription {
        Some(subscription) => is_named_for_app(subscription),
        None if theirs.iter().any(|handler| handler.takes(address)) => false,
        None => {
            is_named_for_app(&address.queue)
                || wiring.reads(&address.queue)
                || until_now.iter().any(|handler| handler.takes(address))
        }
    };
    // In the order that a message passes through them, so that one on the move is not missed.
    for shelf in [Shelf::Timers, Shelf::Queued, Shelf::Dead] {
        let through = store.count(shelf, &Filter::default()).await?.last_position;
        let (all, mut after) = (Filter { through: Some(through), ..Filter::default() }, 0);
        loop {
            let page = store.list(shelf, &all, after, PAGE).await?;
            let Some(last) = page.last() else { break };
            after = last.position;
            for entry in page {
                let address = &entry.message.address;
                let route = routes.get(address).copied();
                let route = route.or_else(|| wiring.routes.iter().find(|route| route.address.takes(address)));
                if address.name == PARCEL || route.is_none() && !is_ours(address) {
                    continue;
                }
                let Some(Entry { message, .. }) = store.whole(shelf, entry).await? else { continue };
                let mut delivery = Delivery::new(message);
                // It is a dead letter because no build could read it, and would fail every check until it is purged.
                let last_fault = || delivery.history().errors().pop().map(|error| error.fault);
                if shelf == Shelf::Dead && last_fault() == Some(faults::UNDECODABLE.id()) {
                    continue;
                }
                found.messages += 1;
                delivery.meta = delivery.stored.meta().unwrap_or_default();
                context.unlock(vec![delivery.want_keys()], None).await;
                // It is removed unread.
                if delivery.keys.erased(delivery.body()).is_some() {
                    continue;
                }
                let read = async {
                    let route =
                        route.ok_or_else(|| faults::NO_HANDLER.error("this build has no handler for it"))?;
                    route.call.reads(&delivery).map_err(|failure| failure.fault.error(failure.text()))
                };
                if let Err(error) = unless_it_panics(read).await {
                    let what = if shelf == Shelf::Dead { "dead letters" } else { "messages" };
                    let about = format!("{what} of {}", delivery.stored.address);
                    found.note(&site.name, about, Some(delivery.id().to_string()), &error);
                }
            }
        }
    }
    Ok(())
}

async fn check_instances(context: &Context, found: &mut Compatibility) -> Result<()> {
    let (Context { store, wiring, site, .. }, mut after) = (context, None);
    loop {
        let page = store.instances(&InstanceFilter::default(), after, PAGE / 5).await?;
        let Some(last) = page.last() else { return Ok(()) };
        after = Some(last.id);
        for record in
            page.iter().filter(|record| record.definition.split('/').next() == wiring.app.as_deref())
        {
            found.instances += 1;
            let read = async {
                let lacking = || faults::NO_HANDLER.error("this build does not define it");
                wiring.definitions.get(&record.definition).ok_or_else(lacking)?.reads(record, context).await
            };
            match unless_it_panics(read).await {
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => {
                    let about = format!("instances of the {} {:?}", record.kind, record.definition);
                    found.note(&site.name, about, Some(record.id.to_string()), &error);
                }
                Ok(()) => {}
            }
        }
    }
}

async fn unless_it_panics(read: impl Future<Output = Result<()>>) -> Result<()> {
    AssertUnwindSafe(read).catch_unwind().await.unwrap_or_else(|panic| {
        Err(faults::STEP_PANICKED.error(format!("reading it panics: {}", panic_text(&*panic))))
    })
}
