//! Instances. Nothing is locked here: a commit fails if an instance has changed since its step opened it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use async_trait::async_trait;
use postroad_core::store::*;
use postroad_core::{CorrelationId, InstanceId, Lane, Notice, Result, Sought, Timestamp, faults};

use super::Memory;
use super::messages::MemoryTransaction;
use super::tables::{ROW_BYTES, Row, Tables};

#[derive(Debug, Default)]
pub(super) struct InstanceTables {
    pub definitions: BTreeMap<String, InstanceKind>,
    /// The live and the finished.
    pub records: BTreeMap<InstanceId, Record>,
    finished: BTreeSet<(Timestamp, InstanceId)>,
    pages: BTreeMap<InstanceId, BTreeMap<u32, String>>,
    owners: BTreeMap<CorrelationId, InstanceId>,
    /// The places of parked messages among the timers.
    parked: BTreeMap<CorrelationId, Vec<(Timestamp, i64)>>,
}

/// Its correlations are counted in its progress.
fn bytes(record: &Record) -> usize {
    ROW_BYTES + record.state.len() + record.progress.len()
}

#[async_trait]
impl Instances for Memory {
    async fn open(&self, sought: &[Sought]) -> Result<(Box<dyn Transaction>, Found)> {
        Ok((MemoryTransaction::begin(self), self.find(sought).await?))
    }

    async fn find(&self, sought: &[Sought]) -> Result<Found> {
        self.call(|tables| {
            let mut found = Found { now: tables.now, ..Found::default() };
            for sought in sought {
                let id = match *sought {
                    Sought::Instance(id) => id,
                    Sought::Correlation(id) => match tables.instances.owners.get(&id) {
                        Some(owner) => *found.owners.entry(id).or_insert(*owner),
                        None => continue,
                    },
                };
                let record = tables.instances.records.get(&id).filter(|record| tables.remembers(record));
                found.records.extend(record.map(|record| (id, record.clone())));
            }
            Ok(found)
        })
        .await
    }

    async fn pages(&self, instance: InstanceId) -> Result<BTreeMap<u32, String>> {
        self.call(|tables| Ok(tables.instances.pages.get(&instance).cloned().unwrap_or_default())).await
    }

    async fn instances(
        &self,
        filter: &InstanceFilter,
        after: Option<InstanceId>,
        limit: usize,
    ) -> Result<Vec<Record>> {
        self.call(|tables| {
            let passes = |record: &&Record| {
                (tables.remembers(record) && record.until.is_some() == filter.finished)
                    && filter.kind.is_none_or(|kind| kind == record.kind)
                    && filter.definition.as_ref().is_none_or(|name| *name == record.definition)
                    && (filter.tenant.is_none() || filter.tenant == record.tenant)
                    && filter.status.is_none_or(|status| status == record.status)
                    && filter.idle_since.is_none_or(|since| record.updated <= since)
            };
            let later = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
            let records = tables.instances.records.range(later).map(|(_, record)| record);
            Ok(records.filter(passes).take(limit).cloned().collect())
        })
        .await
    }

    async fn definitions(&self) -> Result<Vec<(String, InstanceKind)>> {
        self.call(|tables| Ok(tables.instances.definitions.clone().into_iter().collect())).await
    }
}

impl Tables {
    fn remembers(&self, record: &Record) -> bool {
        record.until.is_none_or(|until| until > self.now)
    }

    pub fn check_changes(&self, changes: &Changes, mut freed: usize) -> Result<()> {
        let InstanceTables { records, owners, .. } = &self.instances;
        let stale = |(stamp, new): &(_, Record)| records.get(&new.id).map(|old| old.stamp) != *stamp;
        let taken = |(id, transfer): (_, &Transfer)| !transfer.allows(owners.get(id).copied());
        if changes.records.iter().any(stale) || changes.transfers.iter().any(taken) {
            return Err(faults::CONFLICT.error("another step has just changed an instance or a correlation"));
        }
        let mut needed = changes.pages.iter().map(|(.., entries)| entries.len()).sum::<usize>();
        for (_, new) in &changes.records {
            (needed, freed) = (needed + bytes(new), freed + records.get(&new.id).map_or(0, bytes));
        }
        self.check_room(needed, freed)
    }

    /// Returns whether that unparked a message.
    pub fn write_changes(&mut self, changes: &Changes) -> bool {
        let mut woken = Vec::new();
        for (id, transfer) in &changes.transfers {
            match transfer.to {
                Some(owner) => {
                    self.instances.owners.insert(*id, owner);
                    woken.extend(self.instances.parked.remove(id).unwrap_or_default());
                }
                None => _ = self.instances.owners.remove(id),
            }
        }
        let unparked = self.wake_parked(woken);
        for (id, number, entries) in &changes.pages {
            let old = self.instances.pages.entry(*id).or_default().insert(*number, entries.clone());
            self.used = self.used + entries.len() - old.map_or(0, |old| old.len());
        }
        for (_, record) in &changes.records {
            let old = self.instances.records.insert(record.id, record.clone());
            self.used = self.used + bytes(record) - old.as_ref().map_or(0, bytes);
            match record.until {
                Some(until) if until > record.updated => {
                    _ = self.instances.finished.insert((until, record.id))
                }
                Some(_) => self.forget_instance(record.id),
                None => {}
            }
        }
        if !changes.superseded.is_empty() {
            let ids = BTreeSet::from_iter(&changes.superseded);
            let gone = self.timers.extract_if(.., |_, row| !row.message.ran && ids.contains(&row.message.id));
            self.used -= gone.map(|(_, row)| row.charged).sum::<usize>();
        }
        for id in &changes.resent {
            let dead = self.dead.values().map(|(row, _)| row).filter(|row| row.message.id == *id);
            for message in Vec::from_iter(dead.map(|row| row.view(false))) {
                self.remove(Shelf::Dead, message, "resent");
            }
        }
        unparked
    }

    pub fn park(&mut self, mut row: Row, awaits: &[CorrelationId], until: Timestamp) {
        if self.is_any_owned(awaits) {
            row.message.due = self.now.min(until);
            return self.enqueue(row);
        }
        row.message.due = until;
        let place = self.schedule(row);
        awaits.iter().for_each(|id| self.instances.parked.entry(*id).or_default().push(place));
    }

    /// Whether a message that is parked on these goes straight back to its queue.
    pub fn is_any_owned(&self, awaits: &[CorrelationId]) -> bool {
        awaits.iter().any(|id| self.instances.owners.contains_key(id))
    }

    /// Returns whether any was still there.
    fn wake_parked(&mut self, mut places: Vec<(Timestamp, i64)>) -> bool {
        places.sort_by_key(|(_, seq)| *seq);
        let mut any = false;
        for place in places {
            // It may have been given another time.
            let moved = || self.timers.keys().find(|(_, seq)| *seq == place.1).copied();
            let place = Some(place).filter(|place| self.timers.contains_key(place)).or_else(moved);
            if let Some(mut row) = place.and_then(|place| self.timers.remove(&place)) {
                (row.message.due, any) = (self.now.min(row.message.due), true);
                self.enqueue(row);
            }
        }
        any
    }

    pub fn withdraw(&mut self, calls: &[Withdrawal]) {
        // First, since a removal can make its key due.
        let rests = |key: &Lane| {
            self.holds.get(key).is_some_and(|hold| hold.until.is_none_or(|until| until > self.now))
        };
        let resting: BTreeSet<_> = calls.iter().filter_map(|call| call.key_lane).filter(rests).collect();
        calls.iter().for_each(|call| self.withdraw_one(call, &resting));
    }

    fn withdraw_one(&mut self, call: &Withdrawal, resting: &BTreeSet<Lane>) {
        let answer = Notice::answer_id(call.id);
        if let Some((&position, _)) = self.dead.iter().find(|(_, (row, _))| row.message.id == answer) {
            return self.replay(position, None);
        }
        if let Some(timer) = self.timers.values().find(|row| row.message.id == call.id) {
            return self.remove(Shelf::Timers, timer.view(false), "withdrawn");
        }
        let mut rows = call.key_lane.into_iter().chain([call.lane]).flat_map(|lane| self.lane(lane, 0));
        let Some(row) = rows.find(|row| row.message.id == call.id) else { return };
        let message = row.view(false);
        let free = resting.contains(&message.lane) || call.key_lane.is_none() && row.owner.is_none();
        drop(rows);
        if let Some(row) = self.messages.get_mut(&(message.lane, message.seq)) {
            row.message.expires = Some(message.sent_at);
            row.message.ran |=
                self.leases.get(&call.lane.base()).is_some_and(|slot| message.seq <= slot.doubt);
        }
        if free {
            self.remove(Shelf::Queued, message, "withdrawn");
        }
    }

    fn forget_instance(&mut self, id: InstanceId) {
        self.used -= self.instances.records.remove(&id).as_ref().map_or(0, bytes);
        self.used -=
            self.instances.pages.remove(&id).unwrap_or_default().values().map(String::len).sum::<usize>();
    }

    pub fn sweep_instances(&mut self, limit: usize) -> usize {
        let now = self.now;
        self.instances.parked.retain(|_, places| places.iter().any(|(until, _)| *until > now));
        let due = self.instances.finished.iter().take_while(|(until, _)| *until <= now).take(limit);
        let due: Vec<_> = due.copied().collect();
        for entry in &due {
            self.instances.finished.remove(entry);
            self.forget_instance(entry.1);
        }
        if !due.is_empty() {
            let InstanceTables { owners, records, .. } = &mut self.instances;
            owners.retain(|_, owner| records.contains_key(owner));
        }
        due.len()
    }
}
