//! Where the node is in each lane.
//!
//! Only the lanes that may be unread have a cursor, so a tenant with nothing queued costs nothing. The news brings a
//! lane back. Where the news is not enough, as in a slot that was just taken, the next read *scans* the base lane for
//! its tenants, and until then all of their lanes count as unread.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::successors;

use postroad_core::store::Cursor;
use postroad_core::{Bucket, Lane};

use super::Inventory;
use super::queue::KEYED;

/// The cursors of one queue, for one way of holding messages.
#[derive(Default)]
pub(super) struct Unread {
    cursors: BTreeMap<(Bucket, Lane), i64>,
    /// The first tenant of the next read.
    pub turn: Bucket,
    /// What `turn` becomes when the read that was last planned is answered.
    pub next_turn: Bucket,
}

impl Unread {
    pub fn is_empty(&self) -> bool {
        self.cursors.is_empty()
    }

    pub fn of(&self, tenant: Bucket) -> impl Iterator<Item = Cursor> {
        let cursors = self.cursors.range((tenant, Lane(0))..(tenant + 1, Lane(0)));
        cursors.map(|(&(_, lane), &from)| Cursor { lane, from })
    }

    /// Each tenant once, from the one whose turn it is.
    pub fn tenants(&self) -> impl Iterator<Item = Bucket> {
        let first =
            |from: Bucket| self.cursors.range((from, Lane(0))..).next().map(|((tenant, _), _)| *tenant);
        let onward = move |from| successors(first(from), move |tenant| first(tenant + 1));
        onward(self.turn).chain(onward(0).take_while(|tenant| *tenant < self.turn))
    }
}

impl Inventory {
    pub(super) fn cursor(&self, lane: Lane) -> Cursor {
        let home = self.homes.get(&lane.base());
        let known =
            home.and_then(|&(queue, way)| self.queues[queue].unread[way].cursors.get(&(lane.bucket(), lane)));
        let otherwise = if self.unscanned.contains_key(&lane.base()) { Cursor::START } else { Cursor::END };
        Cursor { lane, from: known.copied().unwrap_or(otherwise) }
    }

    pub fn has_unread(&self) -> bool {
        !self.unscanned.is_empty()
            || self.queues.iter().flat_map(|queue| &queue.unread).any(|it| !it.is_empty())
    }

    /// The queue and the way of a lane, if this node reads it.
    pub(super) fn reader_of(&self, lane: Lane) -> Option<(usize, usize)> {
        let &(queue, way) = self.homes.get(&lane.base()).filter(|_| !lane.is_key())?;
        (way != KEYED || self.slots.contains_key(&lane.base())).then_some((queue, way))
    }

    /// Moves the cursor of a lane, and returns whether this node reads it.
    pub(super) fn set_cursor(&mut self, Cursor { lane, from }: Cursor) -> bool {
        let Some((queue, way)) = self.reader_of(lane) else { return false };
        let cursors = &mut self.queues[queue].unread[way].cursors;
        match from {
            Cursor::END => cursors.remove(&(lane.bucket(), lane)),
            _ => cursors.insert((lane.bucket(), lane), from),
        };
        true
    }

    pub(super) fn lower(&mut self, lane: Lane, seq: i64) -> bool {
        self.set_cursor(Cursor { lane, from: self.cursor(lane).from.min(seq) })
    }

    /// Sets a cursor back, and distrusts what the present call says of its lane.
    pub(super) fn rewind(&mut self, lane: Lane, seq: i64) {
        self.check_holds |= lane.is_key();
        if self.lower(lane, seq) {
            self.rewound.insert(lane);
        }
    }

    /// Whether a lane was set back since the read began whose answer is being taken in.
    pub(super) fn is_rewound(&self, lane: Lane) -> bool {
        self.rewound.contains(&lane) || self.unscanned.contains_key(&lane.base())
    }

    /// Reads these base lanes from their starts, for every tenant.
    pub(super) fn rescan(&mut self, bases: &BTreeSet<Lane>) {
        self.drop_cursors(bases);
        for &lane in bases {
            self.unscanned.insert(lane, false);
            self.set_cursor(Cursor { lane, from: Cursor::START });
        }
    }

    /// Reads the open lanes from their starts, where the claims of nodes that are gone lie.
    pub fn rewind_open_lanes(&mut self) {
        self.learn_anew();
        self.rescan(&self.queues.iter().flat_map(|queue| queue.open.concat()).collect());
    }

    pub(super) fn drop_cursors(&mut self, bases: &BTreeSet<Lane>) {
        if !bases.is_empty() {
            for unread in self.queues.iter_mut().flat_map(|queue| &mut queue.unread) {
                unread.cursors.retain(|(_, lane), _| !bases.contains(&lane.base()));
            }
        }
    }
}
