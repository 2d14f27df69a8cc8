//! The futures that a workflow may await.

use std::marker::PhantomData;
use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use postroad_core::lock;
use serde::de::DeserializeOwned;

use super::run::{Order, Place, Want};
use super::{Flow, Winner};
use crate::instances::CallError;
use crate::instances::calls::read_reply;
use crate::instances::journal::{Act, Event};
use crate::{Message, Outgoing};

#[derive(Debug)]
pub(super) struct Wait {
    flow: Flow,
    want: Want,
    place: Place,
}

impl Wait {
    pub fn new(flow: &Flow, want: Want, place: Place) -> Self {
        Self { flow: flow.clone(), want, place }
    }

    fn poll(&self, context: &Context<'_>) -> Poll<Event> {
        lock(&self.flow.shared).poll(self.want, self.place, context.waker())
    }

    fn diverge<T>(&self, why: String) -> Poll<T> {
        self.flow.diverge(self.place, why, Poll::Pending)
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        lock(&self.flow.shared).forget(self.want);
    }
}

/// A call that a workflow has made. See [`Flow::call`].
#[derive(Debug)]
#[must_use = "a call is made even if it is not awaited, but its failure then goes unnoticed"]
pub struct Call<R = ()> {
    wait: Wait,
    number: u32,
    /// After how many events it was made.
    made: usize,
    reply: PhantomData<fn() -> R>,
}

impl<R> Call<R> {
    pub(super) fn new(wait: Wait, number: u32) -> Self {
        let made = lock(&wait.flow.shared).events;
        Self { wait, number, made, reply: PhantomData }
    }

    /// The call to make if the workflow fails or is cancelled, unless this one never ran. It must do no harm
    /// where there is nothing to undo, since a call that failed may or may not have had its effect.
    ///
    /// It is stored with the call, so give it before the code next waits.
    #[track_caller]
    pub fn undo(self, message: impl Into<Outgoing>) -> Self {
        if self.made != lock(&self.wait.flow.shared).events {
            let why = "an undo is given after its call has begun: give it where the call is made";
            self.wait.flow.diverge(Location::caller(), why, ());
        }
        let order = |act, message| Order::Undo(act, self.number, message);
        self.wait.flow.post(Location::caller(), message.into(), Act::Undo, order);
        self
    }

    /// Makes it give what its handler returned.
    pub fn reply<T: DeserializeOwned>(self) -> Call<T> {
        Call { wait: self.wait, number: self.number, made: self.made, reply: PhantomData }
    }
}

impl<R: DeserializeOwned + 'static> Future for Call<R> {
    type Output = Result<R, CallError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match ready!(self.wait.poll(context)) {
            Event::Replied { reply, .. } => match read_reply(&reply) {
                Ok(reply) => Poll::Ready(Ok(reply)),
                Err(why) => self.wait.diverge(format!("the call {}", why.message())),
            },
            Event::Failed { why, ran, .. } => Poll::Ready(Err(CallError { text: why, ran })),
            _ => self.wait.diverge("the journal has a sleep in place of this call".into()),
        }
    }
}

/// A durable sleep. See [`Flow::sleep`].
#[derive(Debug)]
#[must_use = "a sleep that is dropped is cancelled"]
pub struct Sleep {
    wait: Wait,
    number: u32,
}

impl Sleep {
    pub(super) fn new(wait: Wait, number: u32) -> Self {
        Self { wait, number }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.wait.poll(context).map(drop)
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        lock(&self.wait.flow.shared).order(Order::Unsleep(self.number));
    }
}

/// A wait for a message. See [`Flow::receive`]. One that is dropped takes none.
#[derive(Debug)]
#[must_use = "it takes a message only when it is awaited"]
pub struct Receive<M> {
    wait: Wait,
    message: PhantomData<fn() -> M>,
}

impl<M: Message> Receive<M> {
    pub(super) fn new(wait: Wait) -> Self {
        Self { wait, message: PhantomData }
    }

    /// Gives `None` if no message has come within `limit`.
    pub fn timeout(self, limit: Duration) -> impl Future<Output = Option<M>> + Send {
        let flow = self.wait.flow.clone();
        let due = lock(&flow.shared).now.plus(limit);
        let sleep = flow.sleep_at(self.wait.place, due);
        async move {
            match flow.race(self, sleep).await {
                Winner::First(message) => Some(message),
                Winner::Second(()) => None,
            }
        }
    }
}

impl<M: Message> Future for Receive<M> {
    type Output = M;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<M> {
        let Event::Received(content) = ready!(self.wait.poll(context)) else { return Poll::Pending };
        lock(&self.wait.flow.shared).act(self.wait.place, Act::Take(M::NAME.into()), M::FORMERLY, Order::Act);
        content.decode().map_or_else(|why| self.wait.diverge(why), Poll::Ready)
    }
}
