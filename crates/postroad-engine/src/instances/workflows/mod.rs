//! Workflows: instances whose logic is an async function, and whose state is their journal.

mod advance;
mod cache;
mod flow;
mod isolation;
mod run;
mod waits;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use postroad_core::Lookup;
use postroad_core::store::InstanceKind;
use serde::Serialize;
use serde_json::value::RawValue;

pub(crate) use self::cache::Cache;
pub use self::flow::{Flow, Winner};
pub(super) use self::run::Run;
pub use self::waits::{Call, Receive, Sleep};
use super::content::Content;
use super::definition::{Definition, Input, Logic, settings};
use super::turn::kept_json;
use crate::{Delivery, Message, Result};

/// An `async fn(input: M, flow: Flow) -> Result<R>` that outlives processes. If it returns an error, it compensates.
///
/// It is run again from its start whenever it wakes and is not in memory, and what it has done is then answered
/// from its journal. So it awaits only what its [`Flow`] gives, and does the same each time.
///
/// ```
/// use std::time::Duration;
///
/// use postroad::{App, Flow, Message, Outgoing, Result, Workflow};
/// # use serde::{Deserialize, Serialize};
/// # #[derive(Serialize, Deserialize, Message)]
/// # #[message(name = "signed-up")]
/// # struct SignedUp(String);
/// # #[derive(Serialize, Deserialize, Message)]
/// # #[message(name = "remind")]
/// # struct Remind(String);
///
/// async fn trial(SignedUp(user): SignedUp, flow: Flow) -> Result {
///     flow.sleep(Duration::from_secs(14 * 86_400)).await;
///     flow.call(Remind(user)).await?;
///     Ok(())
/// }
///
/// # #[tokio::main] async fn main() -> Result {
/// let node = App::new("accounts").workflow(Workflow::new("trial", trial)).start("memory://").await?;
/// node.bus().send(Outgoing::new(&SignedUp("ada".into())).to("trial", "trial-of-ada")).await?;
/// # Ok(node.shutdown().await?) }
/// ```
#[must_use]
pub struct Workflow<M> {
    pub(crate) definition: Definition,
    input: PhantomData<fn(M)>,
}

/// How a workflow's code ends.
enum Returned {
    Result(Box<RawValue>),
    Error(String),
    /// With something that cannot be stored.
    Badly(String),
}

type Start = dyn Fn(&Content, Flow) -> Result<BoxFuture<'static, Returned>, String> + Send + Sync;

#[derive(Clone)]
pub(super) struct Code(Arc<Start>);

impl<M: Message> Workflow<M> {
    /// The name is stored. An `M` that is addressed to the workflow with [`Outgoing::to`](crate::Outgoing::to)
    /// starts it, unless an instance has that id.
    pub fn new<R: Serialize, F: Future<Output = Result<R>> + Send + 'static>(
        name: impl Into<String>,
        code: impl Fn(M, Flow) -> F + Send + Sync + 'static,
    ) -> Self {
        let start = move |input: &Content, flow| -> Result<BoxFuture<'static, _>, String> {
            let running = code(input.decode()?, flow);
            Ok(Box::pin(async {
                match running.await.map(|result| kept_json("the result", &result)) {
                    Ok(Ok(result)) => Returned::Result(result),
                    Ok(Err(error)) => Returned::Badly(error.message().into()),
                    Err(failure) => Returned::Error(failure.to_string()),
                }
            }))
        };
        let logic = Logic::Workflow(Code(Arc::new(start)));
        let mut definition = Definition::new(name.into(), InstanceKind::Workflow, logic);
        definition.inputs.push(Input::addressed::<M>(true));
        Self { definition, input: PhantomData }
    }

    /// Also starts it on an `M` that is published, or sent to the app, unless an instance has one of the
    /// correlations that `find` returns. If it returns none, the message is not for this workflow.
    pub fn start<L: IntoIterator<Item = Lookup>>(
        mut self,
        find: impl Fn(&M, &Delivery) -> L + Send + Sync + 'static,
    ) -> Self {
        self.definition.inputs[0] = Input::mapped(true, find);
        self
    }

    /// Lets its code [`receive`](Flow::receive) a type of message, whose instance `find` looks up as for
    /// [`Saga::on`](crate::Saga::on).
    pub fn on<S: Message, L: IntoIterator<Item = Lookup>>(
        mut self,
        find: impl Fn(&S, &Delivery) -> L + Send + Sync + 'static,
    ) -> Self {
        self.definition.inputs.push(Input::mapped(false, find));
        self
    }

    /// Lets its code [`receive`](Flow::receive) a type of message that is addressed to an instance, or follows
    /// from something that it sent.
    pub fn on_own<S: Message>(mut self) -> Self {
        self.definition.inputs.push(Input::own::<S>());
        self
    }

    settings!();
}

impl<M> fmt::Debug for Workflow<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workflow").field("name", &self.definition.name).finish_non_exhaustive()
    }
}
