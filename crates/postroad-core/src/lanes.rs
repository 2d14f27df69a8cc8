//! Lanes: the sequences in which messages wait.
//!
//! A lane's number is a hash, so a sender finds it with no look-up and takes no lock. The hash is a stored
//! format, which the PostgreSQL function `postroad.hash` repeats.
//!
//! From the top, a slot or an open lane has a zero, 43 bits of hash, 8 bits for its slot or rank, and 12 bits for
//! its tenant's bucket. So the lanes of all tenants follow their *base* lane, that of no tenant, in one range.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Address, Envelope, Priority};

/// How many slots the keys of a queue are spread over, and so how many nodes can share them.
pub const SLOTS: u8 = 32;

/// The tenants that share lanes, and so take their turns as one. Messages with no tenant have bucket 0.
pub type Bucket = u16;

const HASH: i64 = 0x7fff_ffff_fff0_0000;
const BUCKET_BITS: u32 = 12;
const BUCKET: i64 = (1 << BUCKET_BITS) - 1;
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
///
/// Slots and open lanes have one lane for each [`Bucket`]. One lease, named by the base lane, covers all of a slot's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Lane(pub i64);

impl Lane {
    pub fn key(queue: &str, tenant: Option<&str>, key: &str) -> Self {
        Self(hash(&[queue, tenant.unwrap_or(""), key]) | i64::MIN)
    }

    fn new(hash: i64, kind: i64) -> Self {
        Self(hash & HASH | kind << BUCKET_BITS)
    }

    pub fn slots(queue: &str) -> impl Iterator<Item = Self> + use<> {
        let hash = hash(&[queue]);
        (0..SLOTS).map(move |slot| Self::new(hash, slot.into()))
    }

    pub fn slot(queue: &str, key: Lane) -> Self {
        Self::new(hash(&[queue]), key.0 & i64::from(SLOTS - 1))
    }

    pub fn open(address: &Address, priority: Priority) -> Self {
        let subscription = address.subscription.as_deref().unwrap_or("");
        Self::new(hash(&[&address.queue, subscription, &address.name]), OPEN | priority.rank())
    }

    /// The id of a named lease. It is no lane, but is kept among the slots' leases, and has hash for a bucket.
    pub fn lease(app: &str, name: &str) -> Self {
        let hash = hash(&[app, name]);
        Self(Self::new(hash, NAMED).0 | hash & BUCKET)
    }

    /// The lane that a message is sent to, and that of its key.
    pub fn of(
        envelope: &Envelope,
        queue: &str,
        subscription: Option<&str>,
        name: &str,
    ) -> (Self, Option<Self>) {
        let tenant = envelope.tenant.as_deref();
        match &envelope.key {
            Some(key) => {
                let key = Self::key(queue, tenant, key);
                (Self::slot(queue, key).for_tenant(tenant), Some(key))
            }
            None => {
                let address = Address {
                    queue: queue.into(),
                    subscription: subscription.map(Into::into),
                    name: name.into(),
                };
                (Self::open(&address, envelope.priority).for_tenant(tenant), None)
            }
        }
    }

    pub fn is_key(self) -> bool {
        self.0 < 0
    }

    pub fn is_open(self) -> bool {
        !self.is_key() && self.0 >> BUCKET_BITS & OPEN != 0
    }

    /// This slot or open lane, for the messages of a tenant.
    pub fn for_tenant(self, tenant: Option<&str>) -> Self {
        self.in_bucket(tenant.map_or(0, |tenant| (1 + (hash(&[tenant]) & i64::MAX) % BUCKET) as Bucket))
    }

    pub fn in_bucket(self, bucket: Bucket) -> Self {
        Self(self.0 & !BUCKET | i64::from(bucket))
    }

    /// All of a slot or an open lane but its hash.
    pub fn low_bits(self) -> i64 {
        self.0 & !HASH
    }

    /// The bucket of a slot or an open lane.
    pub fn bucket(self) -> Bucket {
        (self.0 & BUCKET) as Bucket
    }

    /// This slot or open lane, for no tenant.
    pub fn base(self) -> Self {
        self.in_bucket(0)
    }

    /// This slot or open lane, in the last bucket.
    pub fn last(self) -> Self {
        Self(self.0 | BUCKET)
    }

    /// The priority of the messages that are sent to this lane.
    pub fn priority(self) -> Priority {
        let kind = self.0 >> BUCKET_BITS & 0xff;
        let ranked = Priority::ALL.into_iter().find(|priority| kind == OPEN | priority.rank());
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
            assert_eq!(Lane::open(&address, priority).for_tenant(Some("t")).priority(), priority);
        }
        assert!(Lane::slots("q").all(|slot| slot.priority() == Priority::Normal));
    }

    #[test]
    fn the_lanes_of_tenants_lie_between_their_base_and_the_next() {
        let slots = Vec::from_iter(Lane::slots("q"));
        assert!(slots[0].last() < slots[1] && slots[0].for_tenant(None) == slots[0]);
        for tenant in 0..20_000 {
            let lane = slots[0].for_tenant(Some(&tenant.to_string()));
            assert!(lane.bucket() > 0 && lane <= slots[0].last() && lane.base() == slots[0]);
        }
    }
}
