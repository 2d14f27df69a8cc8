//! The shapes of handlers and middleware, and their erased forms.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use postroad_core::store::Effects;
use postroad_core::{BoxError, faults, limits};
use serde::Serialize;
use serde_json::value::RawValue;

use super::{Class, Delivery, Failure, Result, Step};
use crate::keyring::unreadable;
use crate::messages::decode_body;
use crate::{Codec, Json, Message};

/// What a handler takes: a message, or a `Vec` of them for a batch.
#[diagnostic::on_unimplemented(
    message = "a handler cannot take `{Self}`",
    note = "its first argument is a type that derives `Message`, or a `Vec` of one"
)]
pub trait Input: sealed::Decode {}

impl<I: sealed::Decode> Input for I {}

/// An `async fn(message: M, step: &mut Step) -> Result<R>`. `R` is the reply.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a Postroad handler",
    note = "a handler is `async fn(message: M, step: &mut Step) -> postroad::Result<R>`, and its future must be `Send`",
    note = "a subscriber has no reply, so its `R` is `()`",
    note = "for a method, which takes `&self` first, use `handle_with` or `subscribe_with`"
)]
pub trait Handler<I, R>: for<'a> sealed::Function<'a, I, R> + Send + Sync + 'static {}

impl<F, I, R> Handler<I, R> for F where F: for<'a> sealed::Function<'a, I, R> + Send + Sync + 'static {}

/// An `async fn(&self, message: M, step: &mut Step) -> Result<R>`. `R` is the reply.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a Postroad handler on `{S}`",
    note = "it must be `async fn(&self, message: M, step: &mut Step) -> postroad::Result<R>`, with a `Send` future"
)]
pub trait Method<S, I, R>: for<'a> sealed::Bound<'a, S, I, R> + Send + Sync + 'static {}

impl<F, S, I, R> Method<S, I, R> for F where F: for<'a> sealed::Bound<'a, S, I, R> + Send + Sync + 'static {}

pub(crate) mod sealed {
    use super::*;

    pub trait Decode: Sized + Send + 'static {
        type Message: Message;
        const BATCH: bool;
        fn decode(deliveries: &[Delivery]) -> Result<Self>;
    }

    impl<M: Message> Decode for M {
        type Message = M;
        const BATCH: bool = false;

        fn decode(deliveries: &[Delivery]) -> Result<Self> {
            super::decode(&deliveries[0])
        }
    }

    impl<M: Message> Decode for Vec<M> {
        type Message = M;
        const BATCH: bool = true;

        fn decode(deliveries: &[Delivery]) -> Result<Self> {
            deliveries.chunks(1).map(M::decode).collect()
        }
    }

    pub trait Function<'a, I, R> {
        fn start(&'a self, input: I, step: &'a mut Step) -> BoxFuture<'a, Result<R>>;
    }

    impl<'a, F, Fut, I, R> Function<'a, I, R> for F
    where
        F: Fn(I, &'a mut Step) -> Fut,
        Fut: Future<Output = Result<R>> + Send + 'a,
    {
        fn start(&'a self, input: I, step: &'a mut Step) -> BoxFuture<'a, Result<R>> {
            Box::pin(self(input, step))
        }
    }

    pub trait Bound<'a, S, I, R> {
        fn start(&'a self, state: &'a S, input: I, step: &'a mut Step) -> BoxFuture<'a, Result<R>>;
    }

    impl<'a, F, Fut, S: 'a, I, R> Bound<'a, S, I, R> for F
    where
        F: Fn(&'a S, I, &'a mut Step) -> Fut,
        Fut: Future<Output = Result<R>> + Send + 'a,
    {
        fn start(&'a self, state: &'a S, input: I, step: &'a mut Step) -> BoxFuture<'a, Result<R>> {
            Box::pin(self(state, input, step))
        }
    }
}

pub(crate) fn decode<M: Message>(delivery: &Delivery) -> Result<M> {
    decode_body(&delivery.keys, delivery.body(), delivery.content_type()).map_err(|error| {
        Failure::unreadable(unreadable(
            faults::UNDECODABLE,
            format!("the body is not a valid {:?}", M::NAME),
            &error,
        ))
    })
}

/// A handler whose types are erased: it decodes the step's messages, runs, and notes the reply.
pub(crate) trait Call: Send + Sync {
    fn call<'a>(&'a self, step: &'a mut Step) -> BoxFuture<'a, Result>;

    /// Fails if it could not read this message.
    fn reads(&self, _: &Delivery) -> Result {
        Ok(())
    }

    /// The key that its type gives this body.
    fn key(&self, _body: &[u8], _content_type: &str) -> Option<String> {
        None
    }

    /// The subject under which its type encrypts this body.
    fn subject(&self, _name: &str, _body: &[u8], _content_type: &str) -> Option<String> {
        None
    }
}

/// Gives a reply to whoever waits for these messages.
pub(crate) fn answer(
    deliveries: &[Delivery],
    effects: &mut Effects,
    reply: &dyn Fn() -> Result<Box<RawValue>, BoxError>,
) -> Result {
    for asker in deliveries.iter().filter_map(Delivery::asker) {
        let body =
            reply().map_err(|error| faults::INVALID_MESSAGE.error(format!("cannot send the reply: {error}")));
        let body = body.and_then(|body| {
            limits::check_size("the reply", body.get().len(), limits::BODY_BYTES)?;
            Ok(body)
        });
        asker.answer(Ok(body.map_err(|error| Failure::found(error, Class::Permanent))?), effects);
    }
    Ok(())
}

/// Whom a plain body is to be encrypted for, if its type says that it is to be.
pub(crate) fn subject_of<M: Message>(body: &[u8], content_type: &str) -> Option<String> {
    M::Codec::decode(M::ENCRYPTED.then_some(body)?, content_type).ok()?.subject()
}

type Start<S, I, R> = for<'a> fn(&'a S, I, &'a mut Step) -> BoxFuture<'a, Result<R>>;

pub(crate) fn erase<S, I, R>(state: S, start: Start<S, I, R>) -> Arc<dyn Call>
where
    S: Send + Sync + 'static,
    I: Input,
    R: Serialize + 'static,
{
    struct Erased<S, I, R>(S, Start<S, I, R>);

    impl<S: Send + Sync, I: Input, R: Serialize> Call for Erased<S, I, R> {
        fn reads(&self, delivery: &Delivery) -> Result {
            decode::<I::Message>(delivery).map(drop)
        }

        fn key(&self, body: &[u8], content_type: &str) -> Option<String> {
            <I::Message as Message>::Codec::decode(body, content_type).ok()?.key()
        }

        fn subject(&self, _name: &str, body: &[u8], content_type: &str) -> Option<String> {
            subject_of::<I::Message>(body, content_type)
        }

        fn call<'a>(&'a self, step: &'a mut Step) -> BoxFuture<'a, Result> {
            Box::pin(async move {
                let input = I::decode(&step.deliveries)?;
                let reply = self.1(&self.0, input, step).await?;
                // A statement has its own reply, unless the caller waits in this process.
                if step.output.handed.is_none() || step.held.1.is_empty() {
                    answer(&step.deliveries, &mut step.output.effects, &|| Json::raw(&reply))?;
                }
                step.output.replied = true;
                Ok(())
            })
        }
    }

    Arc::new(Erased(state, start))
}

/// Code that runs around every handler, inside its step.
///
/// ```
/// use postroad::{Failure, Middleware, Next, Result, Step};
///
/// struct RequireTenant;
///
/// impl Middleware for RequireTenant {
///     async fn around(&self, step: &mut Step, next: Next<'_>) -> Result {
///         if step.delivery().tenant().is_none() {
///             return Err(Failure::permanent("the message has no tenant"));
///         }
///         next.run(step).await
///     }
/// }
/// ```
pub trait Middleware: Send + Sync + 'static {
    /// Whatever this returns is the step's result: `Ok` commits, even if `next` was not run or failed. A
    /// request or a call then has no reply, and whoever waits for it is told that it failed.
    fn around(&self, step: &mut Step, next: Next<'_>) -> impl Future<Output = Result> + Send;
}

pub(crate) trait DynMiddleware: Send + Sync {
    fn around<'a>(&'a self, step: &'a mut Step, next: Next<'a>) -> BoxFuture<'a, Result>;
}

impl<M: Middleware> DynMiddleware for M {
    fn around<'a>(&'a self, step: &'a mut Step, next: Next<'a>) -> BoxFuture<'a, Result> {
        Box::pin(Middleware::around(self, step, next))
    }
}

/// The rest of the middleware, and then the handler.
pub struct Next<'a> {
    pub(super) middleware: &'a [Arc<dyn DynMiddleware>],
    pub(super) handler: &'a dyn Call,
}

impl Next<'_> {
    pub async fn run(self, step: &mut Step) -> Result {
        match self.middleware.split_first() {
            Some((first, middleware)) => first.around(step, Next { middleware, ..self }).await,
            None => self.handler.call(step).await,
        }
    }
}

impl fmt::Debug for Next<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Next")
    }
}
