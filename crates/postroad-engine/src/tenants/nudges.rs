//! Waking whoever serves a guest, through the main store; and closing the connections of idle guests.
//!
//! A nudge only makes work start sooner. Many are merged into one write.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use postroad_core::store::Wake;
use postroad_core::{Result, StoreId, lock};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::Directory;

/// The least pause between two writes.
const COALESCE: Duration = Duration::from_millis(10);
/// How long a tenant store keeps a connection that it does not use.
const IDLE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Nudges {
    pending: Mutex<BTreeMap<StoreId, Wake>>,
    arrived: Arc<Notify>,
    writing: tokio::sync::Mutex<()>,
    tasks: Mutex<JoinSet<Option<()>>>,
}

impl Nudges {
    pub fn start(&self, directory: &Arc<Directory>) {
        let mut tasks = lock(&self.tasks);
        if tasks.is_empty() {
            tasks.spawn(keep_writing(Arc::downgrade(directory), self.arrived.clone()));
            tasks.spawn(keep_closing(Arc::downgrade(directory)));
        }
    }

    /// Writes what is pending, and stops.
    pub async fn finish(&self, directory: &Directory) {
        let _ = timeout(Duration::from_secs(2), self.write(directory)).await;
        *lock(&self.tasks) = JoinSet::new();
    }

    async fn write(&self, directory: &Directory) -> Result<()> {
        let _writing = self.writing.lock().await;
        let nudges = Vec::from_iter(std::mem::take(&mut *lock(&self.pending)));
        if nudges.is_empty() {
            return Ok(());
        }
        let written = directory.store.nudge(&nudges).await;
        match written {
            Ok(()) => directory.store.announce(Wake::TIDINGS),
            Err(_) => nudges.into_iter().for_each(|(store, wake)| directory.nudge(store, wake)),
        }
        written
    }
}

impl Directory {
    pub fn nudge(&self, store: StoreId, wake: Wake) {
        lock(&self.nudges.pending).entry(store).or_default().bits |= wake.bits;
        self.nudges.arrived.notify_one();
    }
}

async fn keep_writing(directory: Weak<Directory>, arrived: Arc<Notify>) -> Option<()> {
    loop {
        arrived.notified().await;
        let pause = {
            let (directory, started) = (directory.upgrade()?, Instant::now());
            let written = directory.nudges.write(&directory).await;
            written.as_ref().err().iter().for_each(|error| directory.monitor.report("", error));
            if written.is_ok() { started.elapsed().max(COALESCE) } else { Duration::from_secs(1) }
        };
        sleep(pause).await;
    }
}

async fn keep_closing(directory: Weak<Directory>) -> Option<()> {
    loop {
        sleep(IDLE / 4).await;
        let register = directory.upgrade()?.register();
        for store in register
            .guests
            .values()
            .filter(|site| site.location().is_some())
            .filter_map(|site| site.store.get())
        {
            store.rest(IDLE).await;
        }
    }
}
