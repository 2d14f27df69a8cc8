//! What a user sets in order to place agents by capacity.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::plan::Lines;

/// A monitor of how loaded this node is. Any `FnMut() -> Option<f64>` is one.
///
/// Monitors are read on a thread of their own, outside any runtime, so one may block. While it does, the node has no
/// reading.
pub trait Load: Send + 'static {
    /// The load from 0 to 100, or `None` if it is unknown. Other numbers are clamped, and NaN is no reading.
    fn read(&mut self) -> Option<f64>;
}

impl<F: FnMut() -> Option<f64> + Send + 'static> Load for F {
    fn read(&mut self) -> Option<f64> {
        self()
    }
}

/// Places agents by the nodes' loads. It needs at least one monitor; of several, the highest reading counts.
///
/// ```
/// # use postroad_engine::placement::{Capacity, CpuLoad, MemoryLoad};
/// let capacity = Capacity::new().monitor(MemoryLoad::new()).monitor(CpuLoad::new()).overload(85);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Capacity {
    pub(super) monitors: Vec<Arc<Mutex<Box<dyn Load>>>>,
    pub(super) full_at: Option<u64>,
    lines: Lines,
}

impl Capacity {
    /// The default lines, and no monitor yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a monitor.
    pub fn monitor(mut self, monitor: impl Load) -> Self {
        self.monitors.push(Arc::new(Mutex::new(Box::new(monitor))));
        self
    }

    /// Adds the monitor of queue depth, which reads 100 when this node's share of the backlog is `full_at` messages.
    pub fn queue_depth(mut self, full_at: u64) -> Self {
        self.full_at = Some(full_at);
        self
    }

    /// The load at which a node sheds agents. The default is 90.
    pub fn overload(mut self, load: u8) -> Self {
        self.lines.overload = load;
        self
    }

    /// How far below the overload line a node must be to receive agents. The default is 10.
    pub fn margin(mut self, points: u8) -> Self {
        self.lines.margin = points;
        self
    }

    /// The most agents of one scheme that a node sheds in one evaluation. The default is 1.
    pub fn batch(mut self, agents: usize) -> Self {
        self.lines.batch = agents;
        self
    }

    pub(crate) fn lines(&self) -> Lines {
        self.lines
    }

    /// Every wiring mistake.
    pub(crate) fn check(&self) -> Vec<String> {
        let Lines { overload, margin, batch } = self.lines;
        let mut mistakes = Vec::new();
        if self.monitors.is_empty() && self.full_at.is_none() {
            mistakes.push("capacity has no monitor: add one with `monitor` or `queue_depth`".into());
        }
        if !(1..=100).contains(&overload) {
            mistakes.push(format!("capacity's `overload` must be from 1 to 100, but is {overload}"));
        } else if !(1..overload).contains(&margin) {
            mistakes.push(format!(
                "capacity's `margin` must be above 0 and below `overload` ({overload}), but is {margin}"
            ));
        }
        if batch == 0 {
            mistakes.push("capacity's `batch` must be at least 1, but is 0".into());
        }
        if self.full_at == Some(0) {
            mistakes.push("capacity's `queue_depth` must be at least 1, but is 0".into());
        }
        mistakes
    }
}

impl fmt::Debug for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capacity")
            .field("monitors", &self.monitors.len())
            .field("queue_depth", &self.full_at)
            .field("lines", &self.lines)
            .finish()
    }
}
