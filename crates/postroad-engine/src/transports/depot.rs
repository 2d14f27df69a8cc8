//! Storing a listener's letters, each in its own store.
//!
//! While the main store fails or a queue is full, it waits. A letter for another store that fails goes back to the
//! broker, and returns in no order with those behind it. So a copy of each keyed one is *detained*, and is stored
//! ahead of its tenant's next letters. Its frame is then a duplicate.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use postroad_core::{Destination, Letter, MessageId, Result, StoreId, faults, lock};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::listening::{BATCH, Inlet};
use crate::bus::store_in;
use crate::context::Context;
use crate::tenants::Site;

const STORES_AT_ONCE: usize = 8;
/// How long one store may keep the others waiting. It doubles for a store that turns out to be only slow.
const PATIENCE: Duration = Duration::from_secs(2);
const DETAINED_BYTES: usize = 64 << 20;

/// The letters of one tenant and queue.
type Line = (Option<String>, Option<String>);
/// Of a store that has been late: its call, if that is still under way, and its patience.
type Late = (JoinSet<Result<()>>, Duration);

pub(super) struct Depot<'a> {
    context: &'a Arc<Context>,
    inlet: &'a Inlet,
    stop: &'a CancellationToken,
    late: Mutex<BTreeMap<StoreId, Late>>,
    detained: Mutex<BTreeMap<Line, Detained>>,
}

struct Detained {
    letters: VecDeque<Letter>,
    ids: BTreeSet<MessageId>,
    bytes: usize,
    since: Instant,
}

fn line(letter: &Letter) -> Line {
    let queue = if let Destination::Queue(queue) = &letter.to { Some(queue.clone()) } else { None };
    (letter.envelope.tenant.clone(), queue)
}

impl<'a> Depot<'a> {
    pub fn new(context: &'a Arc<Context>, inlet: &'a Inlet, stop: &'a CancellationToken) -> Self {
        Self { context, inlet, stop, late: Mutex::default(), detained: Mutex::default() }
    }

    /// Waits before the next try. Like the other calls, it returns `None` once the listener is to stop.
    pub async fn pause(&self, why: String) -> Option<()> {
        let wait = self.inlet.state.failed(self.context, faults::INTAKE_PAUSED, why, None);
        self.stop.run_until_cancelled(sleep(wait)).await
    }

    /// Returns the places of those that are to go back to the broker.
    pub async fn store(&self, letters: Vec<(usize, Letter)>, puts_back: bool) -> Option<Vec<usize>> {
        let (mut parts, mut back, mut homes) = (BTreeMap::new(), Vec::new(), BTreeMap::<_, Option<_>>::new());
        for (place, letter) in letters {
            let home = match puts_back && !self.inlet.listener.through_main_store {
                // Once for each line, or its later letters could be stored and its earlier ones put back.
                true => match homes.entry(line(&letter)) {
                    Entry::Occupied(home) => home.get().clone(),
                    Entry::Vacant(home) => home.insert(self.home(&letter).await?).clone(),
                },
                false => Some(self.context.site.clone()),
            };
            match home {
                Some(site) => parts.entry(site.id).or_insert((site, Vec::new())).1.push((place, letter)),
                None => back.push((place, letter)),
            }
        }
        self.expire();
        let parts = Vec::from_iter(parts.into_values().map(|(site, letters)| self.store_part(site, letters)));
        for unstored in stream::iter(parts).buffered(STORES_AT_ONCE).collect::<Vec<_>>().await {
            back.extend(unstored?);
        }
        back.sort_by_key(|(place, _)| *place);
        let (places, letters): (Vec<_>, Vec<_>) = back.into_iter().unzip();
        self.detain(letters);
        Some(places)
    }

    /// Its store, unless its tenant is disabled or has just been removed.
    async fn home(&self, letter: &Letter) -> Option<Option<Arc<Site>>> {
        loop {
            match self.context.home_of(letter).await {
                Err(error) if error.is_transient() => self.pause(error.message().into()).await?,
                home => return Some(home.ok()),
            }
        }
    }

    /// Returns those that the store has not taken.
    async fn store_part(&self, site: Arc<Site>, part: Vec<(usize, Letter)>) -> Option<Vec<(usize, Letter)>> {
        if !site.brake_wait().is_zero() || self.is_late(&site) {
            return Some(part);
        }
        let lines = match lock(&self.detained).is_empty() {
            true => BTreeSet::new(),
            false => part.iter().map(|(_, letter)| line(letter)).collect(),
        };
        for line in lines {
            let Some(mut detained) = lock(&self.detained).remove(&line) else { continue };
            self.drain(&site, &mut detained.letters).await?;
            if !detained.letters.is_empty() {
                lock(&self.detained).insert(line, detained);
                return Some(part);
            }
        }
        let (mut places, mut letters): (Vec<_>, VecDeque<_>) = part.into_iter().unzip();
        self.drain(&site, &mut letters).await?;
        Some(places.split_off(places.len() - letters.len()).into_iter().zip(letters).collect())
    }

    /// Stores letters from the front, until none is left or their store fails and is not the main one.
    async fn drain(&self, site: &Arc<Site>, letters: &mut VecDeque<Letter>) -> Option<()> {
        let mut most = BATCH;
        while !letters.is_empty() {
            let count = most.min(letters.len());
            let some = &letters.make_contiguous()[..count];
            let stored = match site.is_main() {
                true => {
                    Some(self.stop.run_until_cancelled(store_in(self.context, site, some)).await?.map(drop))
                }
                false => self.store_patiently(site, some.to_vec()).await,
            };
            match stored {
                Some(Ok(())) => {
                    letters.drain(..count);
                    most = BATCH.min(count * 2);
                }
                // A limit may be smaller than a batch.
                Some(Err(error)) if error.is(faults::QUEUE_FULL) && count > 1 => most = count / 2,
                Some(Err(error)) if error.is(faults::QUEUE_FULL) || site.is_main() => {
                    self.pause(error.message().into()).await?
                }
                Some(Err(error)) => {
                    self.context.monitor.report(&site.name, &error);
                    return Some(());
                }
                None => break,
            }
        }
        Some(())
    }

    /// `None` if it is late. The call then goes on, so that it can put the store's brake on.
    async fn store_patiently(&self, site: &Arc<Site>, letters: Vec<Letter>) -> Option<Result<()>> {
        let (context, there, mut call) = (self.context.clone(), site.clone(), JoinSet::new());
        call.spawn(async move { store_in(&context, &there, &letters).await.map(drop) });
        let patience = lock(&self.late).get(&site.id).map_or(PATIENCE, |(_, patience)| *patience);
        let result = timeout(patience, call.join_next()).await;
        if result.is_err() {
            lock(&self.late).insert(site.id, (call, patience));
        }
        result.ok().flatten()?.ok()
    }

    fn is_late(&self, site: &Site) -> bool {
        let late = &mut *lock(&self.late);
        let Some((call, patience)) = late.get_mut(&site.id) else { return false };
        match call.try_join_next() {
            Some(Ok(Ok(()))) => *patience = self.context.patience.min(*patience * 2),
            Some(_) => _ = late.remove(&site.id),
            None => return !call.is_empty(),
        }
        false
    }

    fn lose_order(&self, why: &str) {
        let error = faults::ORDER_LOST.error(format!("{} {why}", self.inlet.state.link));
        self.context.monitor.report(&self.inlet.queue, &error);
    }

    /// Drops those that another listener may have stored so long ago that their ids are forgotten.
    fn expire(&self) {
        let all = &mut *lock(&self.detained);
        if all.extract_if(.., |_, it| it.since.elapsed() >= self.context.id_window / 2).count() > 0 {
            self.lose_order("has put back messages for longer than it can keep their order");
        }
    }

    fn detain(&self, letters: Vec<Letter>) {
        let all = &mut *lock(&self.detained);
        let mut bytes: usize = all.values().map(|detained| detained.bytes).sum();
        for letter in letters.into_iter().filter(|it| it.envelope.key.is_some()) {
            // Its copy would be stored too.
            if letter.remember.is_none() {
                self.lose_order("has put back a message with a key and no id, and cannot keep its order");
                continue;
            }
            let new = || Detained {
                letters: VecDeque::new(),
                ids: BTreeSet::new(),
                bytes: 0,
                since: Instant::now(),
            };
            let detained = all.entry(line(&letter)).or_insert_with(new);
            if detained.ids.contains(&letter.envelope.id) {
                continue;
            } else if bytes + letter.size() > DETAINED_BYTES {
                return self.lose_order("has put back more than it can keep in order");
            }
            (bytes, detained.bytes) = (bytes + letter.size(), detained.bytes + letter.size());
            detained.ids.insert(letter.envelope.id);
            detained.letters.push_back(letter);
        }
    }
}
