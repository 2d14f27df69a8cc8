//! The step of a definition: it takes a batch of messages of any of its types, and any number of instances.
//!
//! A message that fails fails the batch, which the node then halves until that message stands alone. Logic has
//! no effects but through its turn, so running it again costs only time.

mod deliver;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use postroad_core::store::{Found, Outcome, Record, Transfer};
use postroad_core::{CorrelationId, Error, InstanceId, Lookup, Sought, faults, lock};

pub(super) use self::deliver::Happening;
use super::definition::Input;
use super::instance::Opened;
use super::{Cache, Definition};
use crate::context::Context;
use crate::steps::{Call, Class, Output};
use crate::tenants::relay;
use crate::{Delivery, Failure, Result, Step};

/// How long a message for an instance of a newer build waits before it is tried again.
const NEWER_BUILD: Duration = Duration::from_secs(5);

pub(crate) struct Runner {
    pub definition: Arc<Definition>,
    pub cache: Arc<Cache>,
}

/// A message, with where to look for its instance.
struct Arrival<'a> {
    /// Its place among the step's deliveries.
    index: usize,
    delivery: &'a Delivery,
    /// Absent for a notice.
    input: Option<&'a Input>,
    lookups: Vec<(Lookup, Sought)>,
}

struct Batch<'a> {
    context: &'a Context,
    definition: &'a Definition,
    cache: &'a Cache,
    output: &'a mut Output,
    /// A record moves to `opened` when it is first needed.
    found: Found,
    opened: BTreeMap<InstanceId, Opened>,
    /// The correlations that have got an owner since this was last emptied.
    claimed: BTreeSet<CorrelationId>,
}

impl Call for Runner {
    fn reads(&self, delivery: &Delivery) -> Result {
        self.definition.input(delivery.name()).map_or(Ok(()), |input| (input.check)(delivery))
    }

    fn subject(&self, name: &str, body: &[u8], content_type: &str) -> Option<String> {
        (self.definition.input(name)?.subject)(body, content_type)
    }

    fn call<'a>(&'a self, step: &'a mut Step) -> BoxFuture<'a, Result> {
        Box::pin(async move {
            let failure = match self.run(step).await {
                Err(failure) => failure,
                done => return done,
            };
            let alone = step.deliveries.len() == 1;
            if failure.fault == faults::STATE_NEWER && alone {
                let Context { monitor, entropy, .. } = &*step.context;
                monitor.report(&self.definition.name, &faults::STATE_NEWER.error(failure.text()));
                return Err(Failure::snooze(entropy.jitter(NEWER_BUILD)));
            }
            // A snooze would befall the whole batch.
            Err(if !alone && matches!(failure.class, Class::Snooze(_)) {
                Failure::retry(failure)
            } else {
                failure
            })
        })
    }
}

/// What becomes of a message whose step met this error of Postroad's own.
pub(super) fn failed(error: Error) -> Failure {
    let class = if error.is(faults::CONFLICT) || error.is(faults::STORE_REFUSED) {
        Class::Retry
    } else if error.is_transient() {
        Class::Outage
    } else {
        Class::Permanent
    };
    Failure::found(error, class)
}

impl Runner {
    async fn run(&self, step: &mut Step) -> Result {
        let Step { context, deliveries, output, transaction, kept_waiting, .. } = step;
        let mut arrivals = deliveries
            .iter()
            .enumerate()
            .map(|(index, delivery)| self.address(index, delivery))
            .collect::<Result<Vec<_>>>()?;
        arrivals.sort_by_key(|arrival| arrival.delivery.stored.seq);
        // One that has no tenant, and is mapped to the id of an instance in another store, goes there.
        let mut abroad = BTreeSet::new();
        for Arrival { index, delivery, lookups, .. } in
            arrivals.iter().filter(|a| a.delivery.tenant().is_none())
        {
            let id = lookups.first().and_then(|(lookup, _)| lookup.instance());
            if let Some(store) = id.map(InstanceId::store).filter(|store| *store != context.site.id)
                && let Some(site) = context.directory.find(store).await.map_err(failed)?
                // Its queue would have it sent back.
                && !(context.wiring.homes.contains_key(delivery.queue()) || site.is_ancillary())
            {
                output.effects.letters.push(relay::forward(context, &site.name, delivery));
                output.pass_over(*index, Outcome::Done);
                abroad.insert(*index);
            }
        }
        arrivals.retain(|arrival| !abroad.contains(&arrival.index));
        let mut sought = Vec::new();
        for Arrival { lookups, delivery, .. } in &arrivals {
            sought.extend(lookups.iter().map(|(_, sought)| *sought));
            sought.extend(lock(&delivery.claimed).iter().copied().map(Sought::Correlation));
        }

        *kept_waiting = true;
        let opened = context.guard(false, context.store.open(&sought)).await;
        *kept_waiting = false;
        let (begun, found) = opened.map_err(failed)?;
        *lock(transaction) = Some(begun);

        let (opened, claimed) = Default::default();
        let mut batch = Batch {
            context,
            definition: &self.definition,
            cache: &self.cache,
            output,
            found,
            opened,
            claimed,
        };
        batch.deliver_all(arrivals).await?;
        batch.write().map_err(failed)
    }

    fn address<'a>(&'a self, index: usize, delivery: &'a Delivery) -> Result<Arrival<'a>> {
        let (name, meta) = (&self.definition.name, &delivery.meta);
        let input = self.definition.input(delivery.name());
        let mut lookups = Vec::from_iter(meta.to.clone());
        // A start claims what it maps to, even if it is addressed.
        let mapped = |input: &&Input| meta.to.is_none() || input.starts && meta.timer.is_none();
        if let Some(mapping) = input.filter(mapped).and_then(|input| input.mapping.as_ref()) {
            let foreign = meta
                .instance
                .as_ref()
                .filter(|origin| origin.definition != *name)
                .map(|origin| origin.id.into());
            lookups.extend(mapping(delivery)?.into_iter().filter(|lookup| Some(lookup) != foreign.as_ref()));
        } else if lookups.is_empty() {
            let why = format!(
                "{name:?} takes {:?} only for a named instance: address it with `Outgoing::to`",
                delivery.name()
            );
            return Err(failed(faults::INSTANCE_NOT_FOUND.error(why)));
        }
        let sought = |lookup: Lookup| lookup.sought(name, delivery.tenant()).map(|sought| (lookup, sought));
        let lookups = lookups.into_iter().map(sought).collect::<Result<_, Error>>().map_err(failed)?;
        Ok(Arrival { index, delivery, input, lookups })
    }
}

impl Batch<'_> {
    /// The instance that a lookup finds, as this step has left things so far.
    fn find(&mut self, lookup: &Lookup, sought: Sought) -> Result<Option<&mut Opened>, Error> {
        let id = match sought {
            Sought::Instance(id) => Some(id),
            Sought::Correlation(id) => match self.output.changes().transfers.get(&id) {
                Some(transfer) => transfer.to,
                None => self.found.owners.get(&id).copied(),
            },
        };
        let Some(id) = id else { return Ok(None) };
        if let Some(record) = self.unopened(id) {
            self.opened.insert(id, Opened::open(record)?);
        }
        let now = self.found.now;
        // The owner was read before it was locked, and may have let go in between.
        let holds = |instance: &Opened| lookup.value().is_none() || instance.progress.has(lookup);
        let remembered = |instance: &Opened| instance.record.until.is_none_or(|until| until > now);
        Ok(self.opened.get_mut(&id).filter(|instance| holds(instance) && remembered(instance)))
    }

    fn unopened(&mut self, id: InstanceId) -> Option<Record> {
        self.found.records.remove(&id).filter(|record| record.definition == self.definition.name)
    }

    fn transfer(&mut self, id: CorrelationId, from: Option<InstanceId>, to: Option<InstanceId>) {
        self.output.changes().transfers.entry(id).or_insert(Transfer { from, to }).to = to;
    }

    /// Checks and records the correlations that a turn has added and dropped.
    fn take_claims(
        &mut self,
        instance: &Opened,
        claims: Vec<(Lookup, bool)>,
        cause: &Delivery,
    ) -> Result<(), Error> {
        let (me, name) = (instance.record.id, &self.definition.name);
        for (lookup, added) in claims {
            let sought @ Sought::Correlation(id) = lookup.sought(name, instance.record.tenant.as_deref())?
            else {
                return Err(
                    faults::INVALID_MESSAGE.error(format!("{lookup} is an instance's id, not a correlation"))
                );
            };
            if !added {
                self.transfer(id, Some(me), None);
                continue;
            }
            // If it turns out to have an owner, the commit conflicts, and the next run looks that owner up.
            lock(&cause.claimed).insert(id);
            if let Some(owner) = self.find(&lookup, sought)?.filter(|owner| owner.record.until.is_none()) {
                let why = format!(
                    "the instance {me} of {name:?} claims {lookup}, which belongs to {}",
                    owner.record.id
                );
                return Err(faults::CORRELATION_TAKEN.error(why));
            }
            self.transfer(id, self.found.owners.get(&id).copied(), Some(me));
            self.claimed.insert(id);
        }
        Ok(())
    }

    fn write(self) -> Result<(), Error> {
        let changes = self.output.changes();
        for mut instance in self.opened.into_values().filter(|instance| instance.changed) {
            let (stamp, Opened { record, progress, run, .. }) =
                (self.context.entropy.bits() as i64, &mut instance);
            if record.until == Some(self.found.now) {
                for lookup in &progress.correlations {
                    if let Sought::Correlation(id) =
                        lookup.sought(&record.definition, record.tenant.as_deref())?
                    {
                        let released = Transfer { from: Some(record.id), to: Some(record.id) };
                        let transfer = changes.transfers.entry(id).or_insert(released);
                        transfer.to.take_if(|owner| *owner == record.id);
                    }
                }
            }
            // In a harness every step replays, so that a test finds code that does not replay.
            if let Some(run) = run.take().filter(|_| self.context.probe.is_none()) {
                self.cache.put(record.id, stamp, progress.journal.bytes, run);
            }
            instance.write(stamp, changes)?;
        }
        // A timer that was set and superseded within this step is never stored.
        let mut superseded = BTreeSet::from_iter(std::mem::take(&mut changes.superseded));
        self.output.effects.letters.retain(|letter| !superseded.remove(&letter.envelope.id));
        self.output.changes().superseded.extend(superseded);
        Ok(())
    }
}
