//! Pushing back on senders whose queues are full.
//!
//! Each process counts the limited queues now and then, and adds what it has sent since. So several senders can
//! overshoot a limit by what they send between two counts.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use postroad_core::store::DepthLimit;
use postroad_core::{Destination, Letter, Result, faults, lock};
use tokio::time::Instant;

use crate::context::Context;

/// How long a count is good for, unless it says that a queue is full.
const TRUSTED: Duration = Duration::from_secs(1);
/// Counting takes at most this part of the time.
const PACE: u32 = 20;

#[derive(Debug, Default)]
pub(crate) struct DepthLimits(Mutex<Counted>);

#[derive(Debug, Default)]
struct Counted {
    at: Option<Instant>,
    took: Duration,
    limits: Vec<DepthLimit>,
}

impl DepthLimits {
    /// Fails with `QUEUE_FULL` unless there is room for all of them.
    pub async fn admit(&self, context: &Context, letters: &[Letter]) -> Result<()> {
        self.count(context, TRUSTED).await?;
        if self.take_room(letters).is_ok() {
            return Ok(());
        }
        self.count(context, Duration::ZERO).await?;
        self.take_room(letters)
    }

    async fn count(&self, context: &Context, trusted: Duration) -> Result<()> {
        let started = Instant::now();
        {
            let counted = &mut *lock(&self.0);
            if counted.at.is_some_and(|at| started - at < trusted.max(counted.took * PACE)) {
                return Ok(());
            }
            counted.at = Some(started);
        }
        let limits = context.guard(false, context.store.depth_limits()).await?;
        *lock(&self.0) = Counted { at: Some(started), took: started.elapsed().min(TRUSTED), limits };
        Ok(())
    }

    fn take_room(&self, letters: &[Letter]) -> Result<()> {
        let (limits, mut added) = (&mut lock(&self.0).limits, BTreeMap::<_, u64>::new());
        for (index, DepthLimit { queue, most, types, depths }) in limits.iter().enumerate() {
            let enters = |letter: &&Letter| match &letter.to {
                Destination::Queue(to) | Destination::Copy { queue: to, .. } => to == queue,
                Destination::Subscribers(formerly) => {
                    formerly.iter().chain([&letter.envelope.name]).any(|name| types.contains(name))
                }
            };
            for letter in letters.iter().filter(|letter| letter.due.is_none()).filter(enters) {
                let tenant = letter.envelope.tenant.as_deref().unwrap_or_default();
                let (depth, more) =
                    (depths.get(tenant).unwrap_or(&0), added.entry((index, tenant)).or_default());
                *more += 1;
                if depth + *more > *most {
                    let whose =
                        if tenant.is_empty() { String::new() } else { format!(" for the tenant {tenant:?}") };
                    return Err(faults::QUEUE_FULL.error(format!(
                        "the queue {queue:?} has a limit of {most} and a depth of {depth}{whose}: send later, or fewer at once"
                    )));
                }
            }
        }
        for ((index, tenant), more) in added {
            *limits[index].depths.entry(tenant.into()).or_default() += more;
        }
        Ok(())
    }
}
