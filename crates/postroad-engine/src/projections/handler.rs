//! The shapes of the handlers of events, and their erased form.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::Fold;
use crate::events::names;
use crate::{Event, Message, Result};

/// Stands for the content in a handler that takes every type for which there is no other. See [`Event::decode`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AnyEvent;

/// What a handler of events takes first: a message or [`AnyEvent`] beside an `&Event`, or a `Vec` of them beside
/// an `&[Event]`.
#[diagnostic::on_unimplemented(
    message = "a handler of events cannot take `{Self}` beside `&{V}`",
    note = "it takes a type that derives `Message` and an `&Event`, or a `Vec` of one and an `&[Event]`"
)]
pub trait EventInput<V: ?Sized>: sealed::Decode<V> {}

impl<I: sealed::Decode<V>, V: ?Sized> EventInput<V> for I {}

/// An `async fn(content: E, event: &Event, fold: Fold<'_>) -> Result`, or for a batch,
/// an `async fn(contents: Vec<E>, events: &[Event], fold: Fold<'_>) -> Result`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler of events",
    note = "that is `async fn(content: E, event: &Event, fold: Fold<'_>) -> postroad::Result`, with a `Send` future",
    note = "for a method, which takes `&self` first, use `on_with`"
)]
pub trait EventHandler<I, V: ?Sized>: for<'a> sealed::Function<'a, I, V> + Send + Sync + 'static {}

impl<F, I, V: ?Sized> EventHandler<I, V> for F where
    F: for<'a> sealed::Function<'a, I, V> + Send + Sync + 'static
{
}

/// An [`EventHandler`] that takes `&self` first.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler of events on `{S}`",
    note = "that is `async fn(&self, content: E, event: &Event, fold: Fold<'_>) -> postroad::Result`, with a `Send` future"
)]
pub trait EventMethod<S, I, V: ?Sized>: for<'a> sealed::Bound<'a, S, I, V> + Send + Sync + 'static {}

impl<F, S, I, V: ?Sized> EventMethod<S, I, V> for F where
    F: for<'a> sealed::Bound<'a, S, I, V> + Send + Sync + 'static
{
}

/// An `async fn(fold: Fold<'_>) -> Result`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot refresh a view",
    note = "that takes an `async fn(fold: Fold<'_>) -> postroad::Result`, with a `Send` future"
)]
pub trait Refresher: for<'a> sealed::Refresh<'a> + Send + Sync + 'static {}

impl<F> Refresher for F where F: for<'a> sealed::Refresh<'a> + Send + Sync + 'static {}

pub(super) mod sealed {
    use super::*;

    pub trait Content: Sized + Send + 'static {
        /// None stands for all.
        fn names() -> Vec<&'static str>;
        fn of(event: &Event) -> Result<Self>;
    }

    impl<M: Message> Content for M {
        fn names() -> Vec<&'static str> {
            names::<M>().collect()
        }

        fn of(event: &Event) -> Result<Self> {
            Ok(event.content()?)
        }
    }

    impl Content for AnyEvent {
        fn names() -> Vec<&'static str> {
            Vec::new()
        }

        fn of(_: &Event) -> Result<Self> {
            Ok(Self)
        }
    }

    pub trait Decode<V: ?Sized>: Sized + Send + 'static {
        type Content: Content;
        const BATCH: bool;
        fn decode(events: &[Event]) -> Result<(Self, &V)>;
    }

    impl<C: Content> Decode<Event> for C {
        type Content = C;
        const BATCH: bool = false;

        fn decode(events: &[Event]) -> Result<(Self, &Event)> {
            Ok((C::of(&events[0])?, &events[0]))
        }
    }

    impl<C: Content> Decode<[Event]> for Vec<C> {
        type Content = C;
        const BATCH: bool = true;

        fn decode(events: &[Event]) -> Result<(Self, &[Event])> {
            Ok((events.iter().map(C::of).collect::<Result<_>>()?, events))
        }
    }

    pub trait Function<'a, I, V: ?Sized> {
        fn start(&'a self, input: I, events: &'a V, fold: Fold<'a>) -> BoxFuture<'a, Result>;
    }

    impl<'a, F, Fut, I, V: ?Sized + 'static> Function<'a, I, V> for F
    where
        F: Fn(I, &'a V, Fold<'a>) -> Fut,
        Fut: Future<Output = Result> + Send + 'a,
    {
        fn start(&'a self, input: I, events: &'a V, fold: Fold<'a>) -> BoxFuture<'a, Result> {
            Box::pin(self(input, events, fold))
        }
    }

    pub trait Bound<'a, S, I, V: ?Sized> {
        fn start(&'a self, state: &'a S, input: I, events: &'a V, fold: Fold<'a>) -> BoxFuture<'a, Result>;
    }

    impl<'a, F, Fut, S: 'a, I, V: ?Sized + 'static> Bound<'a, S, I, V> for F
    where
        F: Fn(&'a S, I, &'a V, Fold<'a>) -> Fut,
        Fut: Future<Output = Result> + Send + 'a,
    {
        fn start(&'a self, state: &'a S, input: I, events: &'a V, fold: Fold<'a>) -> BoxFuture<'a, Result> {
            Box::pin(self(state, input, events, fold))
        }
    }

    pub trait Refresh<'a> {
        fn start(&'a self, fold: Fold<'a>) -> BoxFuture<'a, Result>;
    }

    impl<'a, F, Fut> Refresh<'a> for F
    where
        F: Fn(Fold<'a>) -> Fut,
        Fut: Future<Output = Result> + Send + 'a,
    {
        fn start(&'a self, fold: Fold<'a>) -> BoxFuture<'a, Result> {
            Box::pin(self(fold))
        }
    }
}

pub(super) trait Apply: Send + Sync {
    fn apply<'a>(&'a self, events: &'a [Event], fold: Fold<'a>) -> BoxFuture<'a, Result>;
}

/// A handler whose types are erased.
#[derive(Clone)]
pub(super) struct Erased {
    /// Of the events that it takes. With none, it takes what no other does.
    pub names: Vec<&'static str>,
    pub batch: bool,
    pub code: Arc<dyn Apply>,
}

type Start<S> = for<'a> fn(&'a S, &'a [Event], Fold<'a>) -> Result<BoxFuture<'a, Result>>;

impl Erased {
    pub fn new<S: Send + Sync + 'static>(
        names: Vec<&'static str>,
        batch: bool,
        state: S,
        start: Start<S>,
    ) -> Self {
        struct Code<S>(S, Start<S>);

        impl<S: Send + Sync> Apply for Code<S> {
            fn apply<'a>(&'a self, events: &'a [Event], fold: Fold<'a>) -> BoxFuture<'a, Result> {
                self.1(&self.0, events, fold)
                    .unwrap_or_else(|failure| Box::pin(std::future::ready(Err(failure))))
            }
        }

        Self { names, batch, code: Arc::new(Code(state, start)) }
    }

    pub fn function<I: EventInput<V>, V: ?Sized + 'static>(handler: impl EventHandler<I, V>) -> Self {
        Self::new(<I::Content as sealed::Content>::names(), I::BATCH, handler, |handler, events, fold| {
            let (input, events) = I::decode(events)?;
            Ok(sealed::Function::start(handler, input, events, fold))
        })
    }

    pub fn method<S, I, V>(state: &Arc<S>, method: impl EventMethod<S, I, V>) -> Self
    where
        S: Send + Sync + 'static,
        I: EventInput<V>,
        V: ?Sized + 'static,
    {
        let names = <I::Content as sealed::Content>::names();
        Self::new(names, I::BATCH, (state.clone(), method), |(state, method), events, fold| {
            let (input, events) = I::decode(events)?;
            Ok(sealed::Bound::start(method, &**state, input, events, fold))
        })
    }
}
