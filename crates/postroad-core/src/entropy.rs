//! The only source of randomness, so that a seed can replace it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use uuid::{Builder, Uuid};

use crate::{MessageId, NodeId, Timestamp, lock};

/// Makes ids and jitter, from the operating system (the default) or from a seed.
#[derive(Clone, Debug, Default)]
pub struct Entropy(Option<Arc<Mutex<fastrand::Rng>>>);

impl Entropy {
    pub fn seeded(seed: u64) -> Self {
        Self(Some(Arc::new(Mutex::new(fastrand::Rng::with_seed(seed)))))
    }

    /// 64 random bits.
    pub fn bits(&self) -> u64 {
        match &self.0 {
            Some(rng) => lock(rng).u64(..),
            None => {
                // A version 4 UUID has six fixed bits; folding its halves covers them.
                let (high, low) = Uuid::new_v4().as_u64_pair();
                high ^ low
            }
        }
    }

    /// A number below `bound`, which must not be 0.
    pub fn below(&self, bound: u64) -> u64 {
        self.bits() % bound
    }

    /// A version 7 UUID. Its time only keeps index inserts close together; nothing reads it back.
    pub fn message_id(&self) -> MessageId {
        let (millis, random) = match &self.0 {
            Some(rng) => (0, lock(rng).u128(..).to_be_bytes()),
            None => (Timestamp::from(SystemTime::now()).micros() / 1000, Uuid::new_v4().into_bytes()),
        };
        let [.., a, b, c, d, e, f, g, h, i, j] = random;
        let id = Builder::from_unix_timestamp_millis(millis as u64, &[a, b, c, d, e, f, g, h, i, j]);
        MessageId::from_uuid(id.into_uuid())
    }

    /// Of 53 bits, so that every reader of JSON keeps it whole.
    pub fn node_id(&self) -> NodeId {
        NodeId((self.bits() >> 11) as i64)
    }

    /// Between 85% and 100% of `duration`, so that nodes and retries drift apart.
    pub fn jitter(&self, duration: Duration) -> Duration {
        duration - duration / 1000 * self.below(150) as u32
    }
}
