//! Hearing from every live node, through its heartbeats, that it has no copy of an erased key.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use postroad_core::store::{Profile, SharedStore, Vitals};
use postroad_core::{NodeId, Result, faults};
use tokio::time::Instant;

use crate::context::Context;

pub(super) struct Witnesses {
    erasure: u64,
    /// Each node's first beat that was seen, its latest, and when that was first seen.
    beats: BTreeMap<NodeId, (u64, u64, Instant)>,
}

impl Witnesses {
    /// The erasure has committed.
    pub fn new(erasure: u64) -> Self {
        Self { erasure, beats: BTreeMap::new() }
    }

    /// Returns the members of the main store, once none of them or of the store of the keys can have the key.
    pub async fn hear(&mut self, main: &Context) -> Result<Vec<Profile>> {
        let apart = if main.vault.is_apart() {
            self.hear_in(main.vault.store().await?).await
        } else {
            Ok(Vec::new())
        };
        let members = self.hear_in(&main.store).await;
        apart.and(members)
    }

    async fn hear_in(&mut self, store: &SharedStore) -> Result<Vec<Profile>> {
        let (members, mut waiting) = (BTreeMap::from_iter(store.members().await?), Vec::new());
        for app in Vec::from_iter(BTreeSet::from_iter(members.values().map(|member| &member.app))) {
            for presence in store.glance(app).await?.nodes {
                let timeout =
                    members.get(&presence.node).map(|it| Duration::from_millis(it.timeout_ms.unsigned_abs()));
                if !self.is_clear(presence.node, &presence.vitals, timeout.unwrap_or(Duration::MAX)) {
                    waiting.push(presence.node.to_string());
                }
            }
        }
        if waiting.is_empty() {
            return Ok(members.into_values().collect());
        }
        let why = format!("these nodes have not said that its key is gone: {}", waiting.join(", "));
        Err(faults::ERASURE_UNVERIFIED.error(why))
    }

    fn is_clear(&mut self, node: NodeId, &Vitals { serial, wiped, .. }: &Vitals, timeout: Duration) -> bool {
        let (first, latest, since) = self.beats.entry(node).or_insert((serial, serial, Instant::now()));
        if std::mem::replace(latest, serial) != serial {
            *since = Instant::now();
        }
        // The beat after the first may have been on its way before the erasure.
        let is_wiped =
            wiped.map_or(serial >= first.saturating_add(2), |wiped| wiped.unsigned_abs() >= self.erasure);
        // One that is silent is not live. If it wakes, it no longer trusts its cache.
        is_wiped || since.elapsed() >= timeout
    }
}
