//! The runs that a node keeps between steps, so that a busy workflow is not replayed at each.
//!
//! A run is good only for the write whose stamp it has. So one whose step did not commit is never used.

use std::collections::BTreeMap;
use std::sync::Mutex;

use postroad_core::{InstanceId, lock};

use super::Run;

/// A run is counted as its journal and a fixed part, so there are at most 16,384.
const CAPACITY: usize = 64 << 20;
const RUN_BYTES: usize = 4 << 10;

#[derive(Default)]
pub(crate) struct Cache(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    /// By when each was put here: its instance, stamp and size, and the run.
    runs: BTreeMap<u64, (InstanceId, i64, usize, Run)>,
    places: BTreeMap<InstanceId, u64>,
    next: u64,
    bytes: usize,
}

impl Kept {
    fn remove(&mut self, id: InstanceId) -> Option<(i64, Run)> {
        let (_, stamp, bytes, run) = self.runs.remove(&self.places.remove(&id)?)?;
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
        kept.runs.insert(kept.next, (id, stamp, bytes, run));
        kept.places.insert(id, kept.next);
        (kept.next, kept.bytes) = (kept.next + 1, kept.bytes + bytes);
        while let Some(oldest) = kept.runs.values().next().filter(|_| kept.bytes > CAPACITY).map(|run| run.0)
        {
            evicted.extend(kept.remove(oldest));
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
}
