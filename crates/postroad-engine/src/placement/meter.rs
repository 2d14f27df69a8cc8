//! Reads a node's monitors on a thread of their own, so that none can hold up the heartbeat.
//!
//! Nobody joins that thread, since a monitor may never return. It shows that it is stuck by letting its reading go stale.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use postroad_core::lock;

use super::load::Capacity;

/// A reading is stale once the next has taken this many periods, but never so soon that a busy core is enough.
const STALE_PERIODS: u32 = 3;
const MIN_STALE: Duration = Duration::from_secs(1);

/// This node's latest load. Its thread ends when the last clone is dropped.
#[derive(Clone, Debug)]
pub struct Meter {
    latest: Arc<Mutex<Latest>>,
    /// `None` where there is no thread to wait for.
    stale_after: Option<Duration>,
    full_at: Option<u64>,
    _running: mpsc::Sender<()>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Latest {
    /// While the monitors are being read: when that began or was last looked at, and how long it had taken then.
    pending: Option<(Instant, Duration)>,
    monitors: Option<u8>,
    depth: Option<u8>,
}

impl Meter {
    /// Reads the monitors now, and then every `period`.
    pub fn start(capacity: Capacity, period: Duration) -> Self {
        let Capacity { monitors, full_at, .. } = capacity;
        let (running, dropped) = mpsc::channel();
        // There is no reading until the monitors have answered once.
        let pending = Some((Instant::now(), Duration::MAX));
        let latest = Arc::new(Mutex::new(Latest { pending, ..Latest::default() }));
        let stale_after = (!monitors.is_empty()).then(|| period.saturating_mul(STALE_PERIODS).max(MIN_STALE));
        let meter = Self { latest: latest.clone(), stale_after, full_at, _running: running };
        if monitors.is_empty() {
            return meter;
        }
        let spawned = std::thread::Builder::new().name("postroad-load".into()).spawn(move || {
            loop {
                let readings = monitors.iter().filter_map(|monitor| {
                    catch_unwind(AssertUnwindSafe(|| lock(monitor).read())).ok().flatten().and_then(points)
                });
                let highest = readings.max();
                let mut answered = lock(&latest);
                (answered.monitors, answered.pending) = (highest, None);
                drop(answered);
                if dropped.recv_timeout(period) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
                lock(&latest).pending = Some((Instant::now(), Duration::ZERO));
            }
        });
        if let Err(error) = spawned {
            tracing::warn!(%error, "cannot start the thread that reads load monitors, so this node has no reading");
        }
        meter
    }

    /// The highest reading, unless there is none or the monitors have not answered lately. It waits for no monitor.
    pub fn load(&self) -> Option<u8> {
        self.load_at(Instant::now())
    }

    pub(super) fn load_at(&self, now: Instant) -> Option<u8> {
        let mut latest = lock(&self.latest);
        let fresh = self.stale_after.is_none_or(|limit| {
            // One look ages it by a period at most, so that a pause of the whole process does not make it stale.
            latest.pending = latest
                .pending
                .map(|(at, age)| (now, age.saturating_add((now - at).min(limit / STALE_PERIODS))));
            latest.pending.is_none_or(|(_, age)| age <= limit)
        });
        latest.monitors.max(latest.depth).filter(|_| fresh)
    }

    /// Whether [`set_depth`](Self::set_depth) has any effect.
    pub fn wants_depth(&self) -> bool {
        self.full_at.is_some()
    }

    /// Records this node's share of the backlog. It counts until the next call.
    pub fn set_depth(&self, messages: u64) {
        lock(&self.latest).depth =
            self.full_at.and_then(|full_at| points(100.0 * messages as f64 / full_at as f64));
    }
}

fn points(load: f64) -> Option<u8> {
    (!load.is_nan()).then(|| load.clamp(0.0, 100.0).round() as u8)
}
