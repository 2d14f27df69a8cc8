//! An app's handlers and settings, checked and ready to run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use postroad_core::store::Profile;
use postroad_core::{Address, Lane, Priority};

use crate::Policy;
use crate::steps::{Call, DynMiddleware};

#[derive(Default)]
pub(crate) struct Wiring {
    /// Absent in a process that only sends.
    pub app: Option<String>,
    /// One for each name of each handler: its present name, and then its former ones.
    pub routes: Vec<Arc<Route>>,
    /// The queues that the app sends types to.
    pub queues: BTreeMap<&'static str, String>,
    pub concurrency: BTreeMap<String, usize>,
    pub middleware: Vec<Arc<dyn DynMiddleware>>,
    pub passed_headers: Option<Arc<[String]>>,
    pub settings: Settings,
}

/// A handler at one address.
pub(crate) struct Route {
    pub address: Address,
    pub call: Arc<dyn Call>,
    pub batch: bool,
    pub policy: Policy,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub solo: bool,
    pub heartbeat: Duration,
    pub node_timeout: Duration,
    /// By default, the store's.
    pub poll_interval: Option<Duration>,
    pub drain_timeout: Duration,
    pub hang_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            solo: false,
            heartbeat: Duration::from_secs(2),
            node_timeout: Duration::from_secs(10),
            poll_interval: None,
            drain_timeout: Duration::from_secs(25),
            hang_timeout: Duration::from_secs(60),
        }
    }
}

/// The lane that stands for "a handler for this address".
pub(crate) fn handler_lane(address: &Address) -> Lane {
    Lane::open(address, Priority::Normal)
}

impl Wiring {
    pub const DEFAULT_CONCURRENCY: usize = 16;

    pub fn queue_of<'a>(&'a self, name: &str, type_queue: Option<&'a str>) -> Option<&'a str> {
        self.queues.get(name).map(String::as_str).or(type_queue).or(self.app.as_deref())
    }

    /// The routes of each queue that the app handles.
    pub fn by_queue(&self) -> BTreeMap<&str, Vec<&Arc<Route>>> {
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        for route in &self.routes {
            queues.entry(route.address.queue.as_str()).or_default().push(route);
        }
        queues
    }

    /// Every slot and open lane that the app reads, leaving out paused queues.
    pub fn lanes(&self, paused: &[String]) -> Vec<Lane> {
        let mut lanes = Vec::new();
        for (queue, routes) in
            self.by_queue().into_iter().filter(|(queue, _)| !paused.iter().any(|p| p == queue))
        {
            lanes.extend(Lane::slots(queue));
            lanes
                .extend(routes.iter().flat_map(|route| Priority::ALL.map(|p| Lane::open(&route.address, p))));
        }
        lanes
    }

    pub fn profile(&self, solo: bool) -> Profile {
        Profile {
            app: self.app.clone().unwrap_or_default(),
            pid: std::process::id(),
            solo,
            timeout_ms: self.settings.node_timeout.as_millis().try_into().unwrap_or(i64::MAX),
            handles: self.routes.iter().map(|route| route.address.clone()).collect(),
        }
    }
}
