//! Frames that are offered one by one in this process, each by someone who waits until it is stored.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use postroad_core::limits;
use tokio::sync::{Mutex, OwnedMutexGuard, mpsc, oneshot};
use tokio::time::timeout;

use crate::{Frame, Receiver, Settlement, Trouble};

const WAITING: usize = 512;

type Offer = (Frame, oneshot::Sender<Settlement>);

#[derive(Clone, Debug)]
pub struct Handoff {
    offers: mpsc::Sender<Offer>,
    offered: Arc<Mutex<mpsc::Receiver<Offer>>>,
}

impl Default for Handoff {
    fn default() -> Self {
        let (offers, offered) = mpsc::channel(WAITING);
        Self { offers, offered: Arc::new(Mutex::new(offered)) }
    }
}

impl Handoff {
    /// `None` if its receiver was dropped first.
    pub async fn offer(&self, frame: Frame) -> Option<Settlement> {
        let (settle, settled) = oneshot::channel();
        self.offers.send((frame, settle)).await.ok()?;
        settled.await.ok()
    }

    /// There is one at a time. It keeps `beside`, which feeds it, alive.
    pub fn receiver<T: Send + 'static>(&self, beside: T) -> Result<Box<dyn Receiver>, Trouble> {
        let offered = self.offered.clone().try_lock_owned().map_err(|_| "another listener has it")?;
        Ok(Box::new(Taker { offered, unsettled: Vec::new(), _beside: beside }))
    }
}

struct Taker<T> {
    offered: OwnedMutexGuard<mpsc::Receiver<Offer>>,
    unsettled: Vec<oneshot::Sender<Settlement>>,
    _beside: T,
}

#[async_trait]
impl<T: Send> Receiver for Taker<T> {
    async fn receive(&mut self, most: usize, wait: Duration) -> Result<Vec<Frame>, Trouble> {
        let (mut next, mut frames, mut bytes) =
            (timeout(wait, self.offered.recv()).await.ok().flatten(), Vec::new(), 0);
        while let Some((frame, settle)) = next {
            // Whoever has given up offers it again, perhaps after later ones.
            if !settle.is_closed() {
                bytes += frame.size();
                frames.push(frame);
                self.unsettled.push(settle);
            }
            let has_room = frames.len() < most && bytes < limits::BATCH_BYTES;
            next = if has_room { self.offered.try_recv().ok() } else { None };
        }
        Ok(frames)
    }

    async fn settle(&mut self, settlements: &[Settlement]) -> Result<(), Trouble> {
        self.unsettled.drain(..).zip(settlements).for_each(|(settle, how)| _ = settle.send(*how));
        Ok(())
    }

    fn puts_back(&self) -> bool {
        true
    }
}
