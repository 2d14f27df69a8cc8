//! Decides which nodes are dead, by this node's monotonic clock alone.

use std::collections::BTreeMap;
use std::time::Duration;

use postroad_core::NodeId;
use postroad_core::store::Beat;
use tokio::time::Instant;

/// Silence counts only while this node's own heartbeats succeed without a gap. So an outage of the store, or a
/// pause of this process, evicts nobody.
#[derive(Debug, Default)]
pub(super) struct Detector {
    /// Each member's count, and when that was first seen.
    counts: BTreeMap<NodeId, (i64, Instant)>,
    last: Option<Instant>,
}

impl Detector {
    /// Takes in a heartbeat that was answered at `now`, and returns how long each member has been silent.
    pub fn observe<'a>(
        &mut self,
        beats: &'a [Beat],
        now: Instant,
        longest_gap: Duration,
    ) -> Vec<(&'a Beat, Duration)> {
        let mut known = std::mem::take(&mut self.counts);
        if self.last.replace(now).is_some_and(|last| now - last > longest_gap) {
            known.clear();
        }
        let silence = |beat: &'a Beat| {
            let since = known
                .get(&beat.node)
                .filter(|(count, _)| *count == beat.count)
                .map_or(now, |(_, since)| *since);
            self.counts.insert(beat.node, (beat.count, since));
            (beat, now - since)
        };
        beats.iter().filter(|beat| beat.standing.is_member()).map(silence).collect()
    }

    pub fn failed(&mut self) {
        self.counts.clear();
    }
}

#[cfg(test)]
mod tests {
    use postroad_core::store::Standing;

    use super::*;

    /// The silence of one member, seen with these counts at these seconds. `None` is a failed heartbeat.
    fn silence(seen: &[(u64, Option<i64>)]) -> u64 {
        let (start, mut detector, mut silence) = (Instant::now(), Detector::default(), Duration::ZERO);
        for &(second, count) in seen {
            let Some(count) = count else {
                detector.failed();
                continue;
            };
            let beats =
                [Beat { node: NodeId(1), count, timeout: Duration::ZERO, standing: Standing::Active }];
            silence =
                detector.observe(&beats, start + Duration::from_secs(second), Duration::from_secs(5))[0].1;
        }
        silence.as_secs()
    }

    #[test]
    fn silence_runs_from_the_first_sight_of_a_count() {
        assert_eq!(silence(&[(0, Some(1)), (2, Some(2)), (4, Some(2)), (6, Some(2))]), 4);
    }

    #[test]
    fn silence_starts_over_after_an_outage_or_a_pause() {
        assert_eq!(silence(&[(0, Some(1)), (2, Some(1)), (4, None), (6, Some(1))]), 0);
        assert_eq!(silence(&[(0, Some(1)), (2, Some(1)), (60, Some(1))]), 0);
    }
}
