//! One process's way to the store, which can be slow, lossy, paused or gone.

use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use postroad_core::{Entropy, Result, faults, lock};
use postroad_stores::memory::Network;
use tokio::time::{Instant, sleep, sleep_until};

#[derive(Debug)]
pub(super) struct Link {
    entropy: Entropy,
    state: Mutex<State>,
}

#[derive(Clone, Copy, Debug)]
struct State {
    lossy: bool,
    cut: bool,
    paused_until: Instant,
    refuses_until: Instant,
}

impl Link {
    pub fn new(entropy: &Entropy) -> Self {
        let state =
            State { lossy: false, cut: false, paused_until: Instant::now(), refuses_until: Instant::now() };
        Self { entropy: entropy.clone(), state: Mutex::new(state) }
    }

    pub fn set_lossy(&self, lossy: bool) {
        lock(&self.state).lossy = lossy;
    }

    pub fn pause(&self, duration: Duration) {
        lock(&self.state).paused_until = Instant::now() + duration;
    }

    pub fn refuse(&self, duration: Duration) {
        lock(&self.state).refuses_until = Instant::now() + duration;
    }

    pub fn cut(&self) {
        lock(&self.state).cut = true;
    }

    /// Takes up to `millis`, and then for as long as the process is paused. Handlers spend their time here too.
    pub async fn work(&self, millis: u64) {
        sleep(Duration::from_millis(self.entropy.bits() % (millis + 1))).await;
        let paused_until = lock(&self.state).paused_until;
        sleep_until(paused_until).await;
    }
}

#[async_trait]
impl Network for Link {
    async fn cross(&self) -> Result<()> {
        let roll = self.entropy.bits() % 200;
        self.work(if roll == 0 { 300 } else { 3 }).await;
        let State { lossy, cut, refuses_until, .. } = *lock(&self.state);
        if cut || Instant::now() < refuses_until || (lossy && roll >= 197) {
            return Err(faults::STORE_UNAVAILABLE.error("the simulated connection dropped"));
        }
        Ok(())
    }
}
