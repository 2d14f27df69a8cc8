//! Waiting for replies. However many callers wait, one of them asks the store for all.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad_core::store::{Reply, Sent};
use postroad_core::{MessageId, Result, after, faults, lock};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout_at};

use crate::context::Context;
use crate::keyring::unreadable;
use crate::messages::decode_json;
use crate::tenants::Site;

const LONGEST_PAUSE: Duration = Duration::from_millis(25);

type Answer = Result<Vec<u8>, String>;

#[derive(Debug, Default)]
pub(crate) struct Waiters {
    waiting: Mutex<BTreeMap<MessageId, Vec<oneshot::Sender<Answer>>>>,
    asking: tokio::sync::Mutex<()>,
}

impl Waiters {
    pub fn deliver(&self, reply: &Reply) {
        for waiter in lock(&self.waiting).remove(&reply.request).unwrap_or_default() {
            let _ = waiter.send(reply.body.clone());
        }
    }

    /// The requests that someone still waits for.
    fn wanted(&self) -> Vec<MessageId> {
        let mut waiting = lock(&self.waiting);
        waiting.retain(|_, waiters| {
            waiters.retain(|waiter| !waiter.is_closed());
            !waiters.is_empty()
        });
        waiting.keys().copied().collect()
    }
}

/// The reply to a request that has been sent. It is kept for at least an hour after the handler commits.
#[must_use]
pub struct PendingReply<R> {
    context: Arc<Context>,
    /// Where it is handled.
    home: Arc<Site>,
    tenant: Option<String>,
    sent: Sent,
    reply: PhantomData<fn() -> R>,
}

impl<R: DeserializeOwned> PendingReply<R> {
    pub(crate) fn new(context: &Arc<Context>, home: Arc<Site>, tenant: Option<String>, sent: Sent) -> Self {
        Self { context: context.clone(), home, tenant, sent, reply: PhantomData }
    }

    /// What became of the request. A duplicate gets the reply to the first.
    pub fn sent(&self) -> Sent {
        self.sent
    }

    /// Waits for the reply. After a timeout the request still stands, and this can be called again.
    pub async fn wait(&self, timeout: Duration) -> Result<R> {
        let id = self.sent.id;
        let reply =
            match timeout_at(after(timeout), self.answer()).await {
                Ok(Ok(body)) => decode_reply(&self.context, self.tenant.as_deref(), &body).await,
                Ok(Err(why)) => Err(faults::REQUEST_FAILED.error(format!("the request {id} {why}"))),
                Err(_) => Err(faults::REPLY_TIMED_OUT
                    .error(format!("the request {id} had no reply within {timeout:?}"))),
            };
        reply.inspect_err(|error| self.context.monitor.count_fault(error.fault(), 1))
    }

    async fn answer(&self) -> Answer {
        let waiters = &self.home.waiters;
        let (sender, mut answer) = oneshot::channel();
        lock(&waiters.waiting).entry(self.sent.id).or_default().push(sender);
        let gone = |_| Err("was forgotten".to_owned());
        let _asking = tokio::select! {
            biased;
            answer = &mut answer => return answer.unwrap_or_else(gone),
            asking = waiters.asking.lock() => asking,
        };
        let mut pause = Duration::from_millis(1);
        loop {
            // The query itself is not raced: dropping it halfway would cost its connection.
            tokio::select! {
                biased;
                answer = &mut answer => return answer.unwrap_or_else(gone),
                () = sleep(pause) => pause = LONGEST_PAUSE.min(pause * 2),
            }
            let asked = async {
                let there = self.context.at(&self.home).await?;
                there.guard(false, there.store.replies(&waiters.wanted())).await
            };
            match asked.await {
                Ok(replies) => replies.iter().for_each(|reply| waiters.deliver(reply)),
                Err(error) => {
                    self.context.monitor.report("", &error);
                    pause = Duration::from_millis(500);
                }
            }
        }
    }
}

pub(crate) async fn decode_reply<R: DeserializeOwned>(
    context: &Context,
    tenant: Option<&str>,
    body: &[u8],
) -> Result<R> {
    decode_json(&context.keys(tenant, &[body]).await, body).map_err(|error| {
        let what = format!("the message was handled, but its reply is not a {}", std::any::type_name::<R>());
        unreadable(faults::REQUEST_FAILED, what, &error)
    })
}

impl<R> fmt::Debug for PendingReply<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingReply").field("sent", &self.sent).finish_non_exhaustive()
    }
}
