//! Lanes: the sequences in which messages wait.
//!
//! A lane's number is a hash, so a sender finds it with no look-up and takes no lock. The hash is a stored
//! format, which the PostgreSQL function `postroad.hash` repeats.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Address, Envelope, Priority};

/// How many slots the keys of a queue are spread over, and so how many nodes can share them.
pub const SLOTS: u8 = 32;

const BASE: i64 = 0x7fff_ffff_ffff_ff00;
const OPEN: i64 = 0x80;
const NAMED: i64 = 0x40;

/// The first 16 bytes of SHA-256 over `parts`, with a zero byte between them.
pub(crate) fn digest(parts: &[&str]) -> [u8; 16] {
    let mut hasher = Sha256::new();
    for (index, part) in parts.iter().enumerate() {
        if index > 0 {
            hasher.update([0]);
        }
        hasher.update(part);
    }
    let hash = hasher.finalize();
    std::array::from_fn(|index| hash[index])
}

pub fn hash(parts: &[&str]) -> i64 {
    (u128::from_be_bytes(digest(parts)) >> 64) as i64
}

/// One of three kinds of sequence:
///
/// - a **slot** holds a share of a queue's keyed messages, and is leased to one node;
/// - an **open** lane holds the keyless messages of one address and priority, claimed row by row;
/// - a **key** lane holds the messages of one key that were moved aside, out of their slot's way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Lane(pub i64);

impl Lane {
    pub fn key(queue: &str, tenant: Option<&str>, key: &str) -> Self {
        Self(hash(&[queue, tenant.unwrap_or(""), key]) | i64::MIN)
    }

    pub fn slots(queue: &str) -> impl Iterator<Item = Self> + use<> {
        let base = hash(&[queue]) & BASE;
        (0..SLOTS).map(move |slot| Self(base | i64::from(slot)))
    }

    pub fn slot(queue: &str, key: Lane) -> Self {
        Self(hash(&[queue]) & BASE | key.0 & i64::from(SLOTS - 1))
    }

    pub fn open(address: &Address, priority: Priority) -> Self {
        let subscription = address.subscription.as_deref().unwrap_or("");
        Self(hash(&[&address.queue, subscription, &address.name]) & BASE | OPEN | priority.rank())
    }

    /// The id of a named lease. It is no lane, but is kept among the slots' leases.
    pub fn lease(app: &str, name: &str) -> Self {
        Self(hash(&[app, name]) & BASE | NAMED)
    }

    /// The lane that a message is sent to, and that of its key.
    pub fn of(
        envelope: &Envelope,
        queue: &str,
        subscription: Option<&str>,
        name: &str,
    ) -> (Self, Option<Self>) {
        match &envelope.key {
            Some(key) => {
                let key = Self::key(queue, envelope.tenant.as_deref(), key);
                (Self::slot(queue, key), Some(key))
            }
            None => {
                let address = Address {
                    queue: queue.into(),
                    subscription: subscription.map(Into::into),
                    name: name.into(),
                };
                (Self::open(&address, envelope.priority), None)
            }
        }
    }

    pub fn is_key(self) -> bool {
        self.0 < 0
    }

    /// The position of a slot among those of its queue.
    pub fn slot_index(self) -> u8 {
        self.0 as u8
    }

    /// The priority of the messages that are sent to this lane.
    pub fn priority(self) -> Priority {
        let ranked = Priority::ALL.into_iter().find(|priority| self.0 & 0xff == OPEN | priority.rank());
        ranked.filter(|_| !self.is_key()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_sha_256_of_the_parts_joined_by_zero_bytes() {
        assert_eq!(hash(&["abc"]) as u64, 0xba78_16bf_8f01_cfea);
        assert_eq!(hash(&["a", "b"]), hash(&["a\0b"]));
        assert_ne!(Lane::key("q", Some("a-b"), "c"), Lane::key("q", Some("a"), "b-c"));
    }

    #[test]
    fn an_open_lane_tells_its_priority() {
        let address = Address { queue: "q".into(), subscription: None, name: "m".into() };
        for priority in Priority::ALL {
            assert_eq!(Lane::open(&address, priority).priority(), priority);
        }
        assert!(Lane::slots("q").all(|slot| slot.priority() == Priority::Normal));
    }
}
