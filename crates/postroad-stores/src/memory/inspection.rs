//! Counting, listing and repairing.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use postroad_core::store::*;
use postroad_core::{Address, Lane, MessageId, Notice, Result, Timestamp};

use super::Memory;
use super::tables::{ROW_BYTES, Row, Tables};
use crate::removals::Gone;

fn passes(filter: &Filter, queue: &str, name: &str, id: MessageId, time: Timestamp) -> bool {
    filter.queue.as_deref().is_none_or(|wanted| wanted == queue)
        && filter.name.as_deref().is_none_or(|wanted| wanted == name)
        && filter.id.is_none_or(|wanted| wanted == id)
        && filter.since.is_none_or(|since| time >= since)
}

/// The parts of a filter that removals lack.
fn holds_sought(filter: &Filter, shelf: Shelf, message: &Stored) -> bool {
    let Some(Payload { meta, history, body }) = &message.payload else { return true };
    let contains = |text: &str| {
        let errors = history.errors.as_ref().map(|errors| errors.replace("\\\"", "\""));
        let parts = [message.key.as_deref(), meta.as_deref(), errors.as_deref(), str::from_utf8(body).ok()];
        parts.into_iter().flatten().any(|part| part.to_lowercase().contains(&text.to_lowercase()))
    };
    (filter.tenant.is_none() || filter.tenant == message.tenant)
        && filter.cause.is_none_or(|cause| shelf != Shelf::Dead || history.cause().0 == cause)
        && filter.mentions.as_ref().is_none_or(|id| meta.as_ref().is_some_and(|meta| meta.contains(id)))
        && filter.text.as_deref().is_none_or(contains)
}

/// Whether it is an instance's timer, a notice that is addressed by an instance's id, or a group's seal.
fn is_awaited(message: &Stored, shelf: Shelf) -> bool {
    message.meta().is_ok_and(|meta| {
        meta.to.is_some_and(|to| to.value().is_none())
            && (message.address.name == Notice::NAME || meta.timer.is_some())
            || meta.seals.is_some() && shelf != Shelf::Dead
    })
}

impl Tables {
    /// The rows of a shelf that pass the filter, by position.
    fn shelf(&self, shelf: Shelf, filter: &Filter) -> Vec<&Row> {
        let mut rows: Vec<_> = match shelf {
            Shelf::Queued => self.messages.values().collect(),
            Shelf::Timers => self.timers.values().collect(),
            Shelf::Dead => self.dead.values().map(|(row, _)| row).collect(),
        };
        rows.retain(|Row { message, .. }| {
            let time = if shelf == Shelf::Dead { message.due } else { message.sent_at };
            passes(filter, &message.address.queue, &message.address.name, message.id, time)
                && filter.through.is_none_or(|through| message.seq <= through)
                && holds_sought(filter, shelf, message)
        });
        rows.sort_by_key(|row| row.message.seq);
        rows
    }

    fn entry(&self, row: &Row, whole: bool) -> Entry {
        let held = row.message.held || row.message.lane.is_key();
        Entry {
            position: row.message.seq,
            message: Stored { held, ..row.view(whole) },
            claimed: self.is_claimed(row),
        }
    }

    fn wake_key(&mut self, key: Option<Lane>, at: Timestamp) {
        if let Some(hold) = key.and_then(|key| self.holds.get_mut(&key)) {
            (hold.until, hold.needs) = (Some(at), None);
        }
    }

    /// Removes a message, records that, and tells whoever still waits for it.
    pub fn remove(&mut self, shelf: Shelf, Stored { lane, seq, due, key_lane, .. }: Stored, reason: &str) {
        let (row, held) = match shelf {
            Shelf::Timers => (self.timers.remove(&(due, seq)), false),
            Shelf::Dead => {
                self.dead.remove(&seq).map_or((None, false), |(row, held)| (Some(row), held.is_some()))
            }
            Shelf::Queued => {
                let row = self.take(lane, seq);
                let retrying = self.lane(lane, 0).next().is_some_and(|first| first.message.due > self.now);
                (
                    row,
                    self.holds
                        .get(&lane)
                        .is_some_and(|h| h.needs.is_some() || h.until.is_some() && !retrying),
                )
            }
        };
        self.wake_key(key_lane.filter(|_| held), self.now);
        let Some(row) = row else { return };
        let mut told = Effects::default();
        if shelf != Shelf::Dead {
            let Stored { id, tenant, ran, crashes, payload, .. } = &row.message;
            let unseen = reason == "purged" && shelf == Shelf::Queued && key_lane.is_some();
            let meta = payload.as_ref().and_then(|payload| payload.meta.as_deref());
            let ran = *ran || *crashes > 0 || row.owner.is_some() || unseen;
            let history = payload.as_ref().map(|payload| payload.history.clone()).unwrap_or_default();
            Gone { id: *id, meta, tenant: tenant.as_deref() }.tell(&history, ran, reason, &mut told);
        }
        self.record_removal(row, reason);
        self.tell(&told);
    }

    pub fn replay(&mut self, position: i64, turn: Option<Timestamp>) {
        let Some((mut row, held_seq)) = self.dead.remove(&position) else { return };
        let due = turn.unwrap_or_default().max(self.now);
        self.forget_reply(row.message.id);
        row.message.payload.get_or_insert_default().history.attempts = 0;
        (row.message.due, row.message.expires, row.message.held) = (due, None, false);
        let Some((key, seq)) = row.message.key_lane.zip(held_seq) else {
            return if turn.is_some() { _ = self.schedule(row) } else { self.enqueue(row) };
        };
        (row.message.lane, row.message.seq) = (key, seq);
        self.wake_key(Some(key), due);
        self.put(row);
    }
}

#[async_trait]
impl Inspection for Memory {
    async fn depths(&self) -> Result<Vec<Depth>> {
        self.call(|tables| {
            let mut depths = BTreeMap::<&str, Depth>::new();
            for (queue, paused) in &tables.queues {
                depths.entry(queue).or_default().paused = *paused;
            }
            for (queue, controls) in &tables.controls {
                let depth = depths.entry(queue).or_default();
                (depth.history, depth.paused_types) = (controls.history(), controls.paused_types.clone());
            }
            for shelf in [Shelf::Queued, Shelf::Timers, Shelf::Dead] {
                for row in tables.shelf(shelf, &Filter::default()) {
                    let (depth, due) =
                        (depths.entry(&row.message.address.queue).or_default(), row.message.due);
                    match shelf {
                        Shelf::Dead => depth.dead += 1,
                        Shelf::Timers => depth.scheduled += 1,
                        Shelf::Queued if tables.is_claimed(row) => depth.claimed += 1,
                        Shelf::Queued if row.message.lane.is_key() && due > tables.now => {
                            depth.scheduled += 1
                        }
                        Shelf::Queued => {
                            depth.ready += 1;
                            depth.oldest_ready = depth.oldest_ready.max(tables.now.since(due));
                        }
                    }
                }
            }
            let blocked = |queue| {
                let slots: BTreeSet<_> = Lane::slots(queue).collect();
                tables
                    .holds
                    .values()
                    .filter(|hold| hold.until.is_none() && slots.contains(&hold.slot))
                    .count() as u64
            };
            let named = |(queue, depth): (_, Depth)| Depth {
                blocked_keys: blocked(queue),
                queue: queue.into(),
                ..depth
            };
            Ok(depths.into_iter().map(named).collect())
        })
        .await
    }

    async fn awaited(&self) -> Result<Vec<Address>> {
        self.call(|tables| {
            let parked = |lane: &Lane| tables.holds.get(lane).is_some_and(|hold| hold.needs.is_some());
            let lanes: BTreeSet<_> = tables.messages.keys().map(|(lane, _)| *lane).collect();
            let fronts = lanes.into_iter().filter(|lane| !lane.is_key() || parked(lane));
            let addresses =
                fronts.filter_map(|lane| Some(tables.lane(lane, 0).next()?.message.address.clone()));
            Ok(addresses.collect::<BTreeSet<_>>().into_iter().collect())
        })
        .await
    }

    async fn pending(&self, queues: &[&str]) -> Result<Vec<Address>> {
        self.call(|tables| {
            let timers =
                tables.timers.values().filter(|row| row.message.ran || row.message.due <= tables.now);
            let addresses = tables.messages.values().chain(timers).map(|row| &row.message.address);
            let addresses =
                BTreeSet::from_iter(addresses.filter(|address| queues.contains(&&*address.queue)));
            Ok(addresses.into_iter().cloned().collect())
        })
        .await
    }

    async fn outlook(&self, lanes: &[Lane]) -> Result<Outlook> {
        self.call(|tables| {
            let now = tables.now;
            let holds = || tables.holds.values().filter(|hold| lanes.contains(&hold.slot));
            let timers =
                || tables.timers.values().map(|row| &row.message).filter(|m| lanes.contains(&m.lane.base()));
            let busy = lanes.iter().any(|lane| tables.occupied(*lane).next().is_some())
                || holds().any(|h| {
                    h.until.is_some_and(|until| until <= now) || h.needs.is_some_and(|n| lanes.contains(&n))
                })
                || timers().any(|timer| timer.due <= now)
                || !tables.scores.is_empty();
            let mut put_off = tables.timers.values().filter(|row| row.line.is_some_and(|line| line.0 >= 0));
            let limited = put_off.any(|row| lanes.contains(&row.message.lane.base()));
            let hold = holds()
                .filter(|hold| hold.line.is_none_or(|line| line.0 >= 0))
                .filter_map(|hold| hold.until)
                .filter(|until| *until > now)
                .min();
            let timer = tables.timers.keys().map(|(due, _)| *due).find(|due| *due > now);
            let next = hold.into_iter().chain(timer).min().map(|due| due.since(now));
            Ok(Outlook { busy, retrying: limited || hold.is_some() || timers().any(|timer| timer.ran), next })
        })
        .await
    }

    async fn list(&self, shelf: Shelf, filter: &Filter, after: i64, limit: usize) -> Result<Vec<Entry>> {
        self.call(|tables| {
            let rows =
                tables.shelf(shelf, filter).into_iter().filter(|row| row.message.seq > after).take(limit);
            Ok(rows.map(|row| tables.entry(row, limit == 1)).collect())
        })
        .await
    }

    async fn locate(&self, ids: &[MessageId]) -> Result<Vec<(Shelf, Entry)>> {
        self.call(|tables| {
            let (mut found, ids) = (Vec::new(), BTreeSet::from_iter(ids));
            for shelf in [Shelf::Queued, Shelf::Timers, Shelf::Dead] {
                let rows = tables.shelf(shelf, &Filter::default()).into_iter();
                let rows = rows.filter(|row| ids.contains(&row.message.id));
                found.extend(rows.map(|row| (shelf, tables.entry(row, true))));
            }
            Ok(found)
        })
        .await
    }

    async fn causes(&self, filter: &Filter, limit: usize) -> Result<Vec<Cause>> {
        self.call(|tables| {
            let mut groups = BTreeMap::new();
            for Row { message: Stored { address, payload, due, seq, .. }, .. } in
                tables.shelf(Shelf::Dead, filter)
            {
                let (id, text) = payload.as_ref().map(|payload| payload.history.cause()).unwrap_or_default();
                let (queue, name) = (address.queue.clone(), address.name.clone());
                let new = (*seq, Cause { queue, name, id, text, count: 0, first: *due, last: *due });
                let (_, group) = groups.entry((&address.queue, &address.name, id)).or_insert(new);
                (group.count, group.first, group.last) =
                    (group.count + 1, group.first.min(*due), group.last.max(*due));
            }
            let mut groups = Vec::from_iter(groups.into_values());
            groups.sort_by_key(|(first, group)| (std::cmp::Reverse(group.count), *first));
            Ok(groups.into_iter().map(|(_, group)| group).take(limit).collect())
        })
        .await
    }

    async fn rewrite(&self, position: i64, old: &Payload, new: &Payload) -> Result<bool> {
        self.call(|tables| {
            tables.check_room(new.size(), old.size())?;
            let Some((row, _)) = tables.dead.get_mut(&position) else { return Ok(false) };
            let stored = row.message.payload.get_or_insert_default();
            let unchanged = stored.meta == old.meta && stored.body == old.body;
            if unchanged {
                (stored.meta, stored.body) = (new.meta.clone(), new.body.clone());
                let charged = ROW_BYTES + stored.size();
                tables.used = tables.used + charged - std::mem::replace(&mut row.charged, charged);
            }
            Ok(unchanged)
        })
        .await
    }

    async fn count(&self, shelf: Shelf, filter: &Filter) -> Result<Tally> {
        self.call(|tables| {
            let rows = tables.shelf(shelf, filter);
            Ok(Tally {
                count: rows.len() as u64,
                last_position: rows.last().map_or(0, |row| row.message.seq),
            })
        })
        .await
    }

    async fn purge(&self, shelf: Shelf, filter: &Filter, limit: usize) -> Result<usize> {
        self.call(|tables| {
            let rows = tables.shelf(shelf, filter).into_iter().filter(|row| !tables.is_claimed(row));
            let rows = rows.filter(|row| filter.name.is_some() || !is_awaited(&row.message, shelf));
            let doomed: Vec<_> = rows.take(limit).map(|row| row.view(false)).collect();
            let count = doomed.len();
            doomed.into_iter().for_each(|message| tables.remove(shelf, message, "purged"));
            Ok(count)
        })
        .await
    }

    async fn replay_paced(&self, filter: &Filter, limit: usize, pace: Pace) -> Result<usize> {
        self.call(|tables| {
            let dead: Vec<_> =
                tables.shelf(Shelf::Dead, filter).iter().take(limit).map(|row| row.message.seq).collect();
            for (index, position) in dead.iter().enumerate() {
                tables.replay(*position, (!pace.gap.is_zero()).then(|| pace.turn(index)));
            }
            Ok(dead.len())
        })
        .await
    }

    async fn removals(&self, filter: &Filter, limit: usize) -> Result<Vec<Removal>> {
        self.call(|tables| {
            let passing =
                tables.removals.iter().rev().filter(|r| passes(filter, &r.queue, &r.name, r.id, r.at));
            Ok(passing.take(limit).cloned().collect())
        })
        .await
    }

    async fn set_paused(&self, queue: &str, paused: bool) -> Result<()> {
        self.call(|tables| Ok(tables.queues.insert(queue.into(), paused))).await.map(drop)
    }

    async fn control(&self, queue: &str, control: Control) -> Result<()> {
        self.call(|tables| {
            tables.queues.entry(queue.into()).or_default();
            tables.controls.entry(queue.into()).or_default().apply(control);
            tables.controls.retain(|_, controls| *controls != Controls::default());
            Ok(())
        })
        .await
    }

    async fn subscriptions(&self) -> Result<Vec<Subscription>> {
        self.call(|tables| {
            let declared =
                tables.bindings.iter().map(|(binding, retired)| (binding.address.clone(), *retired));
            Ok(crate::copies::subscriptions(declared))
        })
        .await
    }

    async fn retire(&self, subscription: &str, name: Option<&str>) -> Result<bool> {
        self.call(|tables| {
            let named = tables.bindings.iter_mut().filter(|(binding, _)| {
                binding.address.subscription.as_deref() == Some(subscription)
                    && name.is_none_or(|name| name == binding.address.name)
            });
            Ok(named.map(|(_, retired)| *retired = true).count() > 0)
        })
        .await
    }
}
