//! Reading, and the keys that wait outside their slots.

use std::collections::BTreeMap;

use async_trait::async_trait;
use postroad_core::store::*;
use postroad_core::{Lane, Result, Safeguard};

use super::Memory;
use super::tables::{Hold, Tables};
use crate::errors::membership_lost;

#[async_trait]
impl Reading for Memory {
    async fn read(&self, read: &Read) -> Result<Page> {
        self.call(|tables| tables.read(read)).await
    }

    async fn load(&self, held: &[Receipt]) -> Result<Vec<Option<Payload>>> {
        self.call(|tables| {
            let row = |receipt: &Receipt| {
                tables.messages.get(&(receipt.lane, receipt.seq)).filter(|row| row.message.id == receipt.id)
            };
            Ok(held.iter().map(|receipt| row(receipt)?.message.payload.clone()).collect())
        })
        .await
    }

    async fn move_aside(&self, moves: &[Aside]) -> Result<()> {
        self.call(|tables| {
            tables.check_leases(moves.iter().map(|aside| aside.lease))?;
            for &Aside { key, home, lease: Lease { slot, .. }, seq, id, needs } in moves {
                if let Some(mut row) = tables.take(home, seq) {
                    row.message.lane = if row.message.id == id { key } else { home };
                    tables.put(row);
                }
                let is_there = tables.messages.get(&(key, seq)).is_some_and(|row| row.message.id == id);
                let until = Some(tables.now);
                let hold = tables.holds.entry(key).or_insert(Hold { slot, until, needs, line: None });
                if needs.is_some() {
                    (hold.until, hold.needs) = if is_there { (None, needs) } else { (until, None) };
                }
            }
            Ok(())
        })
        .await
    }

    async fn unpark(&self, slots: &[Lane], handlers: &[Lane]) -> Result<()> {
        self.call(|tables| {
            for hold in tables.holds.values_mut().filter(|hold| slots.contains(&hold.slot)) {
                if hold.needs.take_if(|needed| handlers.contains(needed)).is_some() {
                    hold.until = Some(tables.now);
                }
            }
            Ok(())
        })
        .await
    }

    async fn resume(&self, resume: &Resume) -> Result<Resumed> {
        self.call(|tables| tables.resume(resume)).await
    }
}

impl Tables {
    fn read(&mut self, read: &Read) -> Result<Page> {
        let mut news = BTreeMap::<Lane, i64>::new();
        let since = read.since.as_deref().and_then(|mark| mark.parse::<i64>().ok()).unwrap_or(self.last_seq);
        let is_news =
            |(lane, seq): &&(Lane, i64)| !lane.is_key() && (*seq > since || Safeguard::LateCommits.stands());
        for &(lane, seq) in self.arrivals.range(since + 1..).map(|(_, place)| place).filter(is_news) {
            news.entry(lane).and_modify(|from| *from = seq.min(*from)).or_insert(seq);
        }
        let lowered =
            |cursor: &Cursor| news.get(&cursor.lane).map_or(cursor.from, |from| cursor.from.min(*from));
        if !self.is_member(read.node)
            && read.claim.iter().flat_map(|c| &c.lanes).any(|c| lowered(c) != Cursor::END)
        {
            return Err(membership_lost(read.node));
        }

        let mut page =
            Page { mark: self.last_seq.to_string(), now: self.now, orders: self.orders, ..Page::default() };
        for (cursor, limit) in &read.follow {
            let mut rows = self.lane(cursor.lane, lowered(cursor));
            page.messages.extend(rows.by_ref().take(*limit).map(|row| Stored {
                held: row.message.key_lane.is_some_and(|key| self.holds.contains_key(&key)),
                ..row.view(false)
            }));
            page.cursors
                .push(Cursor { from: rows.next().map_or(Cursor::END, |row| row.message.seq), ..*cursor });
        }
        for claim in &read.claim {
            let mut left = claim.limit;
            for cursor in &claim.lanes {
                let rows = self.lane(cursor.lane, lowered(cursor));
                let free = rows.filter(|row| row.owner == Some(read.node) || !self.is_claimed(row));
                let mut seqs: Vec<_> = free.take(left + 1).map(|row| row.message.seq).collect();
                let next = if seqs.len() > left { seqs.pop() } else { None };
                page.cursors.push(Cursor { from: next.unwrap_or(Cursor::END), ..*cursor });
                left -= seqs.len();
                for seq in seqs {
                    let Some(row) = self.messages.get_mut(&(cursor.lane, seq)) else { continue };
                    row.message.crashes +=
                        u32::from(row.owner.replace(read.node).is_some_and(|old| old != read.node));
                    page.messages.push(row.view(false));
                }
            }
        }
        page.news = news.into_iter().map(|(lane, from)| Cursor { lane, from }).collect();
        let found = read.scan.iter().flat_map(|base| self.occupied(*base)).filter(|lane| lane.bucket() > 0);
        page.news.extend(found.map(|lane| Cursor { lane, from: Cursor::START }));
        page.paused =
            self.queues.iter().filter(|(_, paused)| **paused).map(|(name, _)| name.clone()).collect();
        page.controls.clone_from(&self.controls);
        Ok(page)
    }

    fn resume(&mut self, resume: &Resume) -> Result<Resumed> {
        let now = self.now;
        let mut timed = BTreeMap::<Lane, Vec<_>>::new();
        for (key, hold) in self.holds.iter().filter(|(key, _)| !resume.skip.contains(key)) {
            timed.entry(hold.slot).or_default().extend(hold.until.map(|until| (until, *key)));
        }
        let any_due =
            |slot| timed.get(&slot).is_some_and(|holds| holds.iter().any(|(until, _)| *until <= now));
        self.check_leases(resume.slots.iter().map(|(lease, _)| *lease).filter(|lease| any_due(lease.slot)))?;

        let mut resumed = Resumed::default();
        for &(Lease { slot, .. }, limit) in &resume.slots {
            let mut holds = timed.remove(&slot).unwrap_or_default();
            holds.sort_unstable();
            resumed.next =
                resumed.next.into_iter().chain(holds.first().map(|(until, _)| until.since(now))).min();
            holds.retain(|(until, _)| *until <= now);
            holds.truncate(limit);
            let rows = (limit / holds.len().max(1)).clamp(1, resume.rows_per_key);
            for (_, key) in holds {
                let messages: Vec<_> =
                    self.lane(key, Cursor::START).take(rows).map(|row| row.view(false)).collect();
                if messages.is_empty() {
                    self.holds.remove(&key);
                } else {
                    self.holds.insert(key, Hold { slot, until: Some(now), needs: None, line: None });
                    resumed.keys.push((slot, messages));
                }
            }
        }
        Ok(resumed)
    }
}
