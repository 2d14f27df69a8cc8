//! One process's way to the store, which can be slow, lossy, paused, partitioned or gone.

use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use postroad_core::{Entropy, Result, faults, lock};
use postroad_stores::memory::Network;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};

#[derive(Debug)]
pub(crate) struct Link {
    entropy: Entropy,
    state: Mutex<State>,
    died: Notify,
}

#[derive(Clone, Copy, Debug)]
struct State {
    /// Of a thousand crossings, how many fail. As many are slow, and as many commits stray.
    loss: u64,
    /// Its process dies at the crossing after so many more.
    crossings_left: Option<u64>,
    is_dead: bool,
    paused_until: Instant,
    refuses_until: Instant,
    /// Calls are carried out, and their answers are lost.
    deaf_until: Instant,
    /// When the last commit arrives that its process has given up.
    strays_until: Instant,
    calls: u64,
}

impl Link {
    pub fn new(entropy: &Entropy) -> Self {
        let now = Instant::now();
        let state = State {
            loss: 0,
            crossings_left: None,
            is_dead: false,
            paused_until: now,
            refuses_until: now,
            deaf_until: now,
            strays_until: now,
            calls: 0,
        };
        Self { entropy: entropy.clone(), state: Mutex::new(state), died: Notify::new() }
    }

    pub fn set_loss(&self, of_a_thousand: u64) {
        lock(&self.state).loss = of_a_thousand;
    }

    pub fn pause(&self, duration: Duration) {
        extend(&mut lock(&self.state).paused_until, duration);
    }

    pub fn refuse(&self, duration: Duration) {
        extend(&mut lock(&self.state).refuses_until, duration);
    }

    pub fn deafen(&self, duration: Duration) {
        extend(&mut lock(&self.state).deaf_until, duration);
    }

    /// Returns at the moment that its process is to die: just before or just after one of its next calls. No other
    /// point of a process can be told from one of those by anybody else.
    pub async fn doom(&self, crossings: u64) {
        lock(&self.state).crossings_left = Some(crossings);
        let _ = timeout(Duration::from_secs(2), self.died.notified()).await;
        lock(&self.state).is_dead = true;
    }

    /// Waits until its process does not stand still, and no commit is on its way.
    pub async fn empty(&self) {
        let State { paused_until, strays_until, .. } = *lock(&self.state);
        sleep_until(paused_until.max(strays_until)).await;
    }

    /// How many calls its process has begun.
    pub fn calls(&self) -> u64 {
        lock(&self.state).calls
    }

    pub fn below(&self, bound: u64) -> u64 {
        self.entropy.below(bound)
    }

    /// True at `times` the rate of its loss.
    pub fn mishap(&self, times: u64) -> bool {
        let loss = lock(&self.state).loss;
        loss > 0 && self.below(1_000) < loss * times
    }

    fn millis(&self, most: u64) -> Duration {
        Duration::from_millis(self.below(most + 1))
    }

    /// Takes up to `millis`, and then for as long as the process is paused. Handlers spend their time here too.
    pub async fn work(&self, millis: u64) {
        sleep(self.millis(millis)).await;
        let paused_until = lock(&self.state).paused_until;
        if paused_until > Instant::now() {
            sleep_until(paused_until).await;
        }
    }

    /// One way of a call, to the store or to the broker.
    pub async fn travel(&self) -> Result<()> {
        self.work(if self.mishap(1) { 500 } else { 3 }).await;
        let (is_dying, is_refused) = {
            let state = &mut *lock(&self.state);
            let is_dying = state.crossings_left == Some(0);
            state.crossings_left = state.crossings_left.and_then(|left| left.checked_sub(1));
            state.is_dead |= is_dying;
            (is_dying, state.is_dead || Instant::now() < state.refuses_until)
        };
        if is_dying {
            self.died.notify_one();
            std::future::pending::<()>().await;
        }
        if is_refused || self.mishap(1) { dropped() } else { Ok(()) }
    }
}

fn extend(until: &mut Instant, duration: Duration) {
    *until = (Instant::now() + duration).max(*until);
}

fn dropped() -> Result<()> {
    Err(faults::STORE_UNAVAILABLE.error("the simulated connection dropped"))
}

#[async_trait]
impl Network for Link {
    async fn cross(&self) -> Result<()> {
        lock(&self.state).calls += 1;
        self.travel().await
    }

    async fn cross_back(&self) -> Result<()> {
        self.travel().await?;
        if Instant::now() < lock(&self.state).deaf_until { dropped() } else { Ok(()) }
    }

    fn lateness(&self) -> Option<Duration> {
        self.mishap(8).then(|| self.millis(700))
    }

    fn strays(&self) -> Option<Duration> {
        let is_dead = lock(&self.state).is_dead;
        let delay =
            (!is_dead && self.mishap(1)).then(|| self.millis(if self.below(4) == 0 { 15_000 } else { 200 }));
        delay.inspect(|delay| extend(&mut lock(&self.state).strays_until, *delay))
    }

    fn notifies(&self) -> bool {
        !self.mishap(8)
    }
}
