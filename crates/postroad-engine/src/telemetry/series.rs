//! The engine's side of its metrics: the series of each route, and the gauges that are read off the process.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use postroad_core::metrics::Series;
use postroad_core::{Counter, Destination, Gauge, Histogram, Letter, Monitor};

use crate::Failure;
use crate::context::Context;
use crate::steps::Class;
use crate::tenants::Site;
use crate::wiring::Route;

/// Those that every message counts in, so that it looks none up.
#[derive(Default)]
pub(crate) struct RouteSeries {
    delivered: OnceLock<Arc<Series>>,
    handled: OnceLock<Arc<Series>>,
    succeeded: OnceLock<Arc<Series>>,
}

impl Route {
    pub fn count_handled(&self, monitor: &Monitor) {
        let find = || monitor.counter(Counter::Handled, &[&self.address.queue, &self.address.name]);
        self.series.handled.get_or_init(find).add(1);
    }

    pub fn count_delivered(&self, monitor: &Monitor, messages: usize) {
        let find = || monitor.counter(Counter::Delivered, &[&self.address.queue, self.type_of_step()]);
        self.series.delivered.get_or_init(find).add(messages);
    }

    pub fn time_step(&self, monitor: &Monitor, took: Duration, failure: Option<&Failure>) {
        let find =
            |result| monitor.histogram(Histogram::Step, &[&self.address.queue, self.type_of_step(), result]);
        match failure {
            None => self.series.succeeded.get_or_init(|| find("ok")).observe(took),
            Some(Failure { class: Class::Snooze(_), .. }) => find("snoozed").observe(took),
            Some(failure) => find(failure.fault.name()).observe(took),
        }
    }

    /// The steps of an instance's definition have messages of all its types.
    fn type_of_step(&self) -> &str {
        if self.internal { "(any)" } else { &self.address.name }
    }
}

/// The operation that sends a letter, and its destination.
pub(crate) fn sending(letter: &Letter) -> (&'static str, &str) {
    match &letter.to {
        Destination::Queue(queue) | Destination::Copy { queue, .. } => ("send", queue),
        Destination::Subscribers(_) => ("publish", &letter.envelope.name),
    }
}

pub(crate) fn refresh_gauges(Context { monitor, store, directory, governor, wiring, .. }: &Context) {
    let (connections, register) = (store.usage().connections, directory.register());
    monitor.set(Gauge::Connections, connections.map(|(open, _)| open));
    monitor.set(Gauge::ConnectionBudget, connections.map(|(_, most)| most));
    let count = |which: fn(&Site) -> bool| {
        directory.has_guests().then(|| register.guests.values().filter(|site| which(site)).count())
    };
    monitor.set(Gauge::StoresOwned, count(Site::is_owned));
    monitor.set(Gauge::StoresBraked, count(|site| site.brake.iter().any(|brake| brake.since().is_some())));
    monitor.set(Gauge::CircuitsOpen, Some(governor.open_circuits.load(Relaxed)));
    monitor.set(Gauge::LinksDown, wiring.links.all().next().map(|_| wiring.links.setbacks().len()));
    if wiring.app.is_some() {
        monitor.set(Gauge::StepRetries, governor.step_retries.left());
        monitor.set(Gauge::CallRetries, governor.call_retries.left());
    }
}
