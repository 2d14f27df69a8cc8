//! The runs that a node keeps between steps, so that a busy workflow is not replayed at each.
//!
//! A run is good only for the write whose stamp it has. So one whose step did not commit is never used.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use postroad_core::{InstanceId, lock};
use tokio::time::Instant;

use super::Run;

/// A run is counted as its journal and a fixed part, so there are at most 16,384.
const CAPACITY: usize = 64 << 20;
const RUN_BYTES: usize = 4 << 10;
/// A node never hears of an instance that ends on another, so a run that has rested this long makes way too.
const LONGEST_REST: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(crate) struct Cache(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    /// In the order in which they were put here.
    runs: BTreeMap<u64, Entry>,
    places: BTreeMap<InstanceId, u64>,
    next: u64,
    bytes: usize,
}

struct Entry {
    id: InstanceId,
    stamp: i64,
    bytes: usize,
    since: Instant,
    run: Run,
}

impl Kept {
    fn remove(&mut self, id: InstanceId) -> Option<(i64, Run)> {
        let Entry { stamp, bytes, run, .. } = self.runs.remove(&self.places.remove(&id)?)?;
        self.bytes -= bytes;
        Some((stamp, run))
    }
}

impl Cache {
    pub(in crate::instances) fn take(&self, id: InstanceId, stamp: Option<i64>) -> Option<Run> {
        let (kept, run) = lock(&self.0).remove(id)?;
        (Some(kept) == stamp).then_some(run)
    }

    pub(in crate::instances) fn put(&self, id: InstanceId, stamp: i64, journal_bytes: usize, run: Run) {
        // Dropped after the lock, since that runs the user's destructors.
        let mut evicted = Vec::new();
        let kept = &mut *lock(&self.0);
        evicted.extend(kept.remove(id));
        let bytes = RUN_BYTES + journal_bytes;
        kept.runs.insert(kept.next, Entry { id, stamp, bytes, since: Instant::now(), run });
        kept.places.insert(id, kept.next);
        (kept.next, kept.bytes) = (kept.next + 1, kept.bytes + bytes);
        while let Some(&Entry { id, since, .. }) = kept.runs.values().next()
            && (kept.bytes > CAPACITY || since.elapsed() > LONGEST_REST)
        {
            evicted.extend(kept.remove(id));
        }
    }
}

#[cfg(test)]
mod tests {
    use postroad_core::Entropy;

    use super::*;

    #[test]
    fn the_oldest_run_makes_room_and_a_stale_one_is_not_given() {
        let (cache, entropy) = (Cache::default(), Entropy::seeded(1));
        let ids = [(); 3].map(|()| InstanceId(entropy.message_id()));
        for id in ids {
            cache.put(id, 7, CAPACITY / 3, Run::new(id, None, &[], entropy.clone()));
        }
        let taken =
            [(ids[0], 7), (ids[1], 8), (ids[2], 7)].map(|(id, stamp)| cache.take(id, Some(stamp)).is_some());
        assert_eq!(taken, [false, false, true]);
        assert_eq!(lock(&cache.0).bytes, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_that_has_rested_for_long_goes_though_there_is_room() {
        let (cache, entropy) = (Cache::default(), Entropy::seeded(1));
        let ids = [(); 3].map(|()| InstanceId(entropy.message_id()));
        for id in ids {
            cache.put(id, 7, 0, Run::new(id, None, &[], entropy.clone()));
            tokio::time::advance(LONGEST_REST).await;
        }
        assert_eq!(ids.map(|id| cache.take(id, Some(7)).is_some()), [false, true, true]);
    }
}
