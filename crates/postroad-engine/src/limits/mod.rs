//! Named limits on rate and on concurrency, across all nodes and queues.
//!
//! A node keeps a stock of each limit's permits, and [trades](trader) with the main store for more or fewer. A message
//! that finds none waits in [`Permits`], where it has no worker. Only a short line of them is kept in memory. Behind
//! that, either their lane is not read, or they are put off in their store and recalled as the line moves.

mod gate;
mod permits;
pub(crate) mod trader;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use postroad_core::ledger::{GateId, Line, Terms};
use postroad_core::store::Wake;
use postroad_core::{Error, Result, faults, limits};

pub(crate) use self::permits::{Desk, LONGEST_PUT_OFF, Need, Pass, Permits, PutOff, Suit};
use crate::context::Context;
use crate::steps::panic_text;
use crate::{Bus, Delivery};

/// A bound on the steps of some types of message, on all nodes and queues together.
///
/// ```
/// # use std::time::Duration;
/// let provider = postroad::Limit::new("provider").rate(100, Duration::from_secs(1)).concurrency(20);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Limit {
    pub(crate) name: String,
    pub(crate) terms: Terms,
    leeway: Option<Duration>,
}

impl Limit {
    /// All apps of a store that use one name share one limit.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), terms: Terms::default(), leeway: None }
    }

    /// At most so many steps begin in any such period. They may all begin at once.
    pub fn rate(mut self, steps: u32, period: Duration) -> Self {
        self.terms.rate = Some((steps, period));
        self
    }

    /// At most so many steps run at once.
    pub fn concurrency(mut self, steps: u32) -> Self {
        self.terms.concurrency = Some(steps);
        self
    }

    /// How late in a step the call may come that the rate is for. A step counts until one period after its end, or
    /// after this much of it. By default it is a tenth of the period, and at most a second.
    ///
    /// With `Duration::MAX` the rate holds for whatever a step does, and slow steps use less of it.
    pub fn leeway(self, leeway: Duration) -> Self {
        Self { leeway: Some(leeway), ..self }
    }

    fn leeway_under(&self, terms: Terms) -> Duration {
        self.leeway.unwrap_or((terms.period() / 10).min(Duration::from_secs(1)))
    }

    pub(crate) fn mistake(&self) -> Option<String> {
        let name = limits::check_name("the limit", &self.name).err().map(|error| error.message().to_owned());
        name.or_else(|| self.terms.mistake().map(|why| format!("the limit {:?} is wrong: {why}", self.name)))
    }
}

/// Gives a message's value, unless it cannot be read.
pub(crate) type ValueOf = Arc<dyn Fn(&Delivery) -> Option<String> + Send + Sync>;

/// A limit, as it applies to one handler.
#[derive(Clone)]
pub(crate) struct Bound {
    /// Its place among the app's.
    pub limit: usize,
    pub value: Option<ValueOf>,
    /// All handlers of the queue are under it, so no message would be held up if the queue's slots were not read.
    pub covers_queue: bool,
}

impl Permits {
    /// The gates that a message must pass, in the order in which it asks: its values' first.
    pub fn needs(&self, bounds: &[Bound], delivery: &Delivery) -> Result<Vec<Need>> {
        let mut needs = Vec::with_capacity(bounds.len());
        for Bound { limit, value, covers_queue } in bounds {
            let (name, whole) = (&self.limits[*limit].limit.name, value.is_none());
            let gate = match value.as_ref().map(|value| catch_unwind(AssertUnwindSafe(|| value(delivery)))) {
                None => self.limits[*limit].whole,
                Some(Ok(Some(value))) => GateId::of_value(name, delivery.tenant(), &value),
                // Its handler will not be reached.
                Some(Ok(None)) => continue,
                Some(Err(panic)) => {
                    let why =
                        format!("finding its value for the limit {name:?} panicked: {}", panic_text(&*panic));
                    return Err(faults::STEP_PANICKED.error(why));
                }
            };
            let stays = whole && (delivery.key().is_none() || *covers_queue);
            needs.push(Need { whole, gate, limit: *limit, stays });
        }
        needs.sort_unstable();
        needs.dedup();
        Ok(needs)
    }
}

impl Bus {
    /// Gives a limit these terms in place of the code's, on all nodes and through restarts. Steps that are running go on.
    pub async fn set_limit(&self, limit: &Limit) -> Result<()> {
        if let Some(mistake) = limit.mistake() {
            return Err(self.counted(faults::INVALID_MESSAGE.error(mistake)));
        }
        self.change_limit(&limit.name, Some(limit.terms)).await
    }

    /// Returns a limit to the terms that the code gives it.
    pub async fn reset_limit(&self, name: &str) -> Result<()> {
        self.change_limit(name, None).await
    }

    #[doc(hidden)]
    pub async fn change_limit(&self, name: &str, terms: Option<Terms>) -> Result<()> {
        let main = self.0.main();
        let changed = async {
            limits::check_name("the limit", name)?;
            if !main.guard(true, main.store.set_limit(name, terms)).await? {
                let message = format!("there is no limit {name:?}: a node declares its limits as it starts");
                return Err(faults::NOT_FOUND.error(message));
            }
            main.permits.trader.notify_one();
            hasten(main, name).await
        };
        changed.await.map_err(|error| self.counted(error))
    }

    pub(crate) fn counted(&self, error: Error) -> Error {
        self.0.monitor.count_error(&error);
        error
    }
}

/// Has the first message of each of a limit's lines try again, in every store. Each that passes recalls others.
async fn hasten(main: &Arc<Context>, limit: &str) -> Result<()> {
    main.in_every_store(|there| async move { hasten_in(&there, limit).await }).await
}

async fn hasten_in(there: &Context, limit: &str) -> Result<()> {
    let (first, last) = Line::of_limit(limit);
    there.guard(true, there.store.hasten(first, last, false)).await?;
    there.wake_all(Wake::MESSAGES | Wake::TIMERS | Wake::HOLDS);
    Ok(())
}
