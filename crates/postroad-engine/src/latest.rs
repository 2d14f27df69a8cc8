//! A value that many tasks watch. Tokio's `watch` wakes them in a random order, which no seed could replay.

use std::sync::Mutex;

use postroad_core::lock;
use tokio::sync::Notify;

#[derive(Debug, Default)]
pub(crate) struct Latest<T>(Mutex<T>, Notify);

impl<T: Clone + PartialEq> Latest<T> {
    pub fn get(&self) -> T {
        lock(&self.0).clone()
    }

    pub fn set(&self, value: T) {
        let changed = {
            let known = &mut *lock(&self.0);
            std::mem::replace(known, value) != *known
        };
        if changed {
            self.1.notify_waiters();
        }
    }

    pub fn change(&self, change: impl FnOnce(&mut T)) {
        change(&mut lock(&self.0));
        self.1.notify_waiters();
    }

    /// Waits until it is anything but this.
    pub async fn other_than(&self, value: &T) {
        loop {
            let changed = self.1.notified();
            if *lock(&self.0) != *value {
                return;
            }
            changed.await;
        }
    }
}
