//! Making a new key, moving data keys to it, and retiring the old one.
//!
//! Each write is one compare-and-swap, and leaves every data key readable. So any of this can be stopped at any
//! point, and run on several nodes at once.

use std::sync::Arc;
use std::time::Duration;

use postroad_core::store::{RingKey, SubjectList};
use postroad_core::{Counter, Error, Result, faults};
use tokio::time::{Instant, sleep};

use crate::Vault;
use crate::vault::wrap;

const PAGE: usize = 500;

/// How far a re-encryption has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reencrypted {
    /// The data keys that an old key wrapped when it began.
    pub total: u64,
    pub moved: u64,
    /// They stay as they were.
    pub failed: u64,
}

impl Vault {
    /// Makes the first key unless there is one, and checks that the provider unwraps the current one, which it returns.
    pub async fn init(self: &Arc<Self>) -> Result<i64> {
        self.keep();
        Ok(self.current(None).await?.0)
    }

    /// Makes a new key with the first provider, and returns its version.
    pub async fn rotate(&self) -> Result<i64> {
        let last = self.store().await?.ring(None).await?.pop();
        self.follow(last.as_ref(), true).await
    }

    async fn follow(&self, last: Option<&RingKey>, with_first: bool) -> Result<i64> {
        let rotated = async {
            // A process with the wrong root key would make a key that no node can read.
            let provider = if let Some(last) = last { self.ring.unwrap(last).await?.0 } else { 0 };
            let key = self.ring.make(if with_first { 0 } else { provider }, last).await?;
            let is_ours = self.store().await?.add_to_ring(&key, None).await?;
            self.monitor.count(Counter::KeysRotated, is_ours.into());
            if with_first
                && !is_ours
                && let Some(winner) = self.store().await?.ring(None).await?.pop()
                && self.ring.unwrap(&winner).await?.0 != 0
            {
                let why = format!(
                    "another has just made key {} under the old root key: run this again",
                    winner.version
                );
                return Err(faults::ROTATION_FAILED.error(why));
            }
            Ok(key.version)
        };
        rotated.await.map_err(|error: Error| {
            let stays = match last {
                _ if error.is(faults::ROTATION_FAILED) => "its key was not stored".into(),
                _ if error.is_outage() => "its key may not have been stored".into(),
                Some(last) => format!("key {} stays in use", last.version),
                None => "there is still no key".into(),
            };
            faults::ROTATION_FAILED.error(format!("the rotation failed, and {stays}: {}", error.message()))
        })
    }

    /// Asks the provider for the current key, so that its state is known. With `rotates`, it then rotates if that is
    /// due, and returns whether there is a schedule.
    pub async fn tend(&self, rotates: bool) -> Result<bool> {
        let store = self.store().await?;
        let Some(last) = store.ring(None).await?.pop() else {
            return self.ring.make(0, None).await.map(|_| false);
        };
        let every = self.ring.keyring.rotate_every.filter(|_| rotates);
        if every.is_some() && Some(store.now().await?.since(last.made)) >= every {
            return self.follow(Some(&last), false).await.map(|_| true);
        }
        self.ring.unwrap(&last).await.map(|_| every.is_some())
    }

    /// Moves every data key to the current key, at up to `rate` a second, and resting for as long as it works.
    /// One that fails stays, and makes this fail once the others are done.
    pub async fn reencrypt(
        self: &Arc<Self>,
        rate: u32,
        mut progress: impl FnMut(Reencrypted) + Send,
    ) -> Result<Reencrypted> {
        let (store, mut done, mut first) = (self.store().await?, Reencrypted::default(), None);
        let mut old = Vec::from_iter(store.ring(None).await?.into_iter().map(|key| key.version));
        old.pop();
        let page = PAGE.min(rate.max(1) as usize);
        for version in old {
            let mut after = None;
            loop {
                let started = Instant::now();
                let rows = store.list_subjects(SubjectList::WrappedBy { version, after }, page).await?;
                let Some(last) = rows.last() else { break };
                after = Some(last.subject.id());
                self.keep();
                let (current, wrapper) = self.current(None).await?;
                if done.total == 0 {
                    done.total = store.key_uses().await?.range(..current).map(|(_, count)| count).sum();
                }
                let mut moved = Vec::new();
                for (subject, stored) in rows.iter().filter_map(|row| Some((&row.subject, row.key.as_ref()?)))
                {
                    match self.unwrap(subject, stored, None).await {
                        Ok(key) => moved.push((subject.clone(), wrap(&wrapper, current, subject, &key))),
                        Err(error) => (done.failed, first) = (done.failed + 1, first.or(Some(error))),
                    }
                }
                let count = store.put_data_keys(&moved, Some(version), None).await?;
                self.monitor.count(Counter::KeysReencrypted, count);
                done.moved += count as u64;
                progress(done);
                let (took, least) = (started.elapsed(), Duration::from_secs(rows.len() as u64) / rate.max(1));
                sleep(took.max(least.saturating_sub(took))).await;
            }
        }
        first.map_or(Ok(done), |error| {
            let Reencrypted { moved, failed, .. } = done;
            let why =
                format!("{moved} data keys were moved, and {failed} stay as they were: {}", error.message());
            Err(faults::REENCRYPTION_FAILED.error(why))
        })
    }

    /// Destroys a key that is no longer in use.
    pub async fn retire(&self, version: i64) -> Result<()> {
        let store = self.store().await?;
        if store.retire_key(version).await? {
            return Ok(());
        }
        let ring = store.ring(None).await?;
        let why = match ring.iter().position(|key| key.version == version) {
            None => {
                return Err(faults::NOT_FOUND
                    .error(format!("there is no key {version}: see `postroad keyring list`")));
            }
            Some(place) if place + 1 == ring.len() => {
                "is the current one: rotate and re-encrypt first".into()
            }
            Some(_) => {
                let count = store.key_uses().await?.get(&version).copied().unwrap_or_default();
                format!("still wraps {count} data keys: run `postroad keyring reencrypt` first")
            }
        };
        Err(faults::KEY_IN_USE.error(format!("key {version} {why}")))
    }
}
