//! Single messages: cancelling them, giving them another time, their notes, and their twins.

use std::collections::BTreeSet;

use async_trait::async_trait;
use postroad_core::groups::Halt;
use postroad_core::store::*;
use postroad_core::{Due, Lane, MessageId, NodeId, Result, Timestamp};

use super::Memory;
use super::tables::{ROW_BYTES, Row, Tables, Twin};
use crate::copies::Twinning;
use crate::errors::claim_lost;

impl Tables {
    fn rests(&self, key: Lane) -> bool {
        self.holds.get(&key).is_some_and(|hold| hold.until.is_none_or(|until| until > self.now))
    }

    /// The messages that may be unique, and can still run.
    pub fn waiting_unique(&self) -> BTreeSet<MessageId> {
        let all = self.messages.values().chain(self.timers.values()).map(|row| &row.message);
        let usable = all.filter(|m| m.id.is_derived() && m.expires.is_none_or(|expires| expires > self.now));
        usable.map(|message| message.id).collect()
    }

    pub fn pair(&mut self, id: MessageId, twinning: &Twinning<'_>) {
        let latest =
            twinning.latest.map(|letter| (letter.envelope.meta.encode(), letter.envelope.body.clone()));
        if twinning.is_new || latest.is_some() {
            self.twins.insert(id, Twin { message: twinning.message, latest });
        }
        let is_it = |row: &&Row| row.message.id == twinning.message && !row.message.ran && row.line.is_none();
        let Some(Row { message: Stored { due, seq, sent_at, .. }, .. }) =
            twinning.latest.and_then(|_| self.timers.values().find(is_it))
        else {
            return;
        };
        let (place, due) = ((*due, *seq), twinning.due(*sent_at, self.now).unwrap_or(*due));
        self.move_timer(place, due);
    }

    /// It keeps its number.
    fn move_timer(&mut self, place: (Timestamp, i64), due: Timestamp) {
        if let Some(mut row) = self.timers.remove(&place) {
            (row.message.due, row.line) = (due, None);
            self.timers.insert((due, place.1), row);
        }
    }
}

#[async_trait]
impl Tracking for Memory {
    async fn withdraw(&self, pick: Pick<'_>, limit: usize) -> Result<Withdrawn> {
        let mark = if let Pick::Members(group) = pick { group.mark() } else { String::new() };
        let is_picked = |Row { message, .. }: &&Row| match pick {
            Pick::Message(id) => message.id == id,
            Pick::Members(_) => {
                message.payload.iter().flat_map(|payload| &payload.meta).any(|meta| meta.contains(&mark))
            }
        };
        self.call(|tables| {
            let timers = tables.timers.values().filter(is_picked).take(limit);
            let mut free = Vec::from_iter(timers.map(|row| (Shelf::Timers, row.view(false))));
            let queued = tables.messages.values().filter(is_picked);
            let queued =
                queued.filter(|row| !row.message.is_withdrawn() && row.message.address.name != PARCEL);
            let mut marked = Vec::new();
            for row @ Row { message, owner, .. } in queued.take(limit) {
                if tables.rests(message.lane) || message.key_lane.is_none() && owner.is_none() {
                    free.push((Shelf::Queued, row.view(false)));
                } else {
                    marked.push((message.lane, message.seq));
                }
            }
            for place in &marked {
                tables
                    .messages
                    .entry(*place)
                    .and_modify(|row| row.message.expires = Some(row.message.sent_at));
            }
            tables.orders += i64::from(!marked.is_empty());
            let withdrawn = Withdrawn { removed: free.len(), marked: marked.len() };
            free.into_iter().for_each(|(shelf, message)| tables.remove(shelf, message, "cancelled"));
            Ok(withdrawn)
        })
        .await
    }

    async fn orders(&self, held: &[MessageId]) -> Result<Orders> {
        self.call(|tables| {
            let halted =
                tables.groups.values().filter(|group| group.halt != Halt::None && group.ended.is_none());
            let messages = tables.messages.values().map(|row| &row.message);
            let withdrawn = messages.filter(|message| message.is_withdrawn() && held.contains(&message.id));
            Ok(Orders {
                halted: halted.map(|group| (group.name.clone(), group.halt)).collect(),
                limits: tables
                    .limits
                    .iter()
                    .map(|(name, (own, set))| (name.clone(), set.unwrap_or(*own)))
                    .collect(),
                withdrawn: withdrawn.map(|message| (message.seq, message.id)).collect(),
            })
        })
        .await
    }

    async fn reschedule(&self, id: MessageId, due: Due) -> Result<usize> {
        self.call(|tables| {
            let (now, due) = (tables.now, due.from(tables.now).max(tables.now));
            let timers = tables.timers.iter().filter(|(_, row)| row.message.id == id);
            let (timers, mut rows) = (Vec::from_iter(timers.map(|(place, _)| *place)), Vec::new());
            timers.iter().for_each(|place| tables.move_timer(*place, due));
            let (queued, mut count) =
                (tables.messages.values().filter(|row| row.message.id == id), timers.len());
            for (lane, seq, keyless, was_due, owner) in
                Vec::from_iter(queued.map(|Row { message: m, owner, .. }| {
                    (m.lane, m.seq, m.key_lane.is_none(), m.due, *owner)
                }))
            {
                if keyless && owner.is_none() {
                    rows.extend((due > now).then(|| tables.take(lane, seq)).flatten());
                    count += 1;
                } else if now < was_due && tables.rests(lane) {
                    tables.holds.entry(lane).and_modify(|hold| hold.until = Some(due));
                    tables.messages.entry((lane, seq)).and_modify(|row| row.message.due = due);
                    count += 1;
                }
            }
            for mut row in rows {
                let message = &mut row.message;
                (message.due, message.ran) = (due, message.ran || message.crashes > 0);
                (message.crashes, message.alone) = (0, 0);
                tables.schedule(row);
            }
            Ok(count)
        })
        .await
    }

    async fn write_notes(&self, node: NodeId, held: &[Receipt], notes: &Notes) -> Result<()> {
        self.call(|tables| {
            tables.check_leases(held.iter().filter_map(|receipt| Some(receipt.keyed?.lease)))?;
            held.iter()
                .try_for_each(|receipt| tables.held(node, receipt).map(drop).ok_or_else(claim_lost))?;
            for receipt in held {
                let Some(row) = tables.messages.get_mut(&(receipt.lane, receipt.seq)) else { continue };
                let (Notes { progress, checkpoint, .. }, old) =
                    (notes.clone(), std::mem::take(&mut row.notes));
                row.notes = Notes {
                    progress: progress.or(old.progress),
                    checkpoint: checkpoint.or(old.checkpoint),
                    line: None,
                };
                row.owner = Some(node);
            }
            Ok(())
        })
        .await
    }

    async fn notes(&self, id: MessageId, held: Option<Receipt>) -> Result<Notes> {
        self.call(|tables| {
            let row = match held {
                Some(receipt) => tables.messages.get(&(receipt.lane, receipt.seq)),
                None => {
                    let dead = tables.dead.values().map(|(row, _)| row);
                    tables
                        .messages
                        .values()
                        .chain(tables.timers.values())
                        .chain(dead)
                        .find(|row| row.message.id == id)
                }
            };
            let line = |row: &Row| row.line.or_else(|| tables.holds.get(&row.message.lane)?.line);
            Ok(row.map(|row| Notes { line: line(row), ..row.notes.clone() }).unwrap_or_default())
        })
        .await
    }

    async fn end_waits(&self, unique: &[(Receipt, MessageId)]) -> Result<Vec<Payload>> {
        self.call(|tables| {
            let is_there = |Receipt { lane, seq, id, .. }: &Receipt| {
                tables.messages.get(&(*lane, *seq)).is_some_and(|row| row.message.id == *id)
            };
            if !unique.iter().all(|(receipt, _)| is_there(receipt)) {
                return Err(claim_lost());
            }
            let mut payloads = Vec::new();
            for (receipt, twins) in unique {
                let row = tables.messages.get_mut(&(receipt.lane, receipt.seq)).ok_or_else(claim_lost)?;
                let twin =
                    tables.twins.extract_if(*twins..=*twins, |_, twin| twin.message == receipt.id).next();
                let payload = row.message.payload.get_or_insert_default();
                if let Some(latest) = twin.and_then(|(_, twin)| twin.latest) {
                    (payload.meta, payload.body) = latest;
                    let charged = ROW_BYTES + payload.size();
                    tables.used = tables.used + charged - std::mem::replace(&mut row.charged, charged);
                }
                payloads.push(payload.clone());
            }
            Ok(payloads)
        })
        .await
    }
}
