//! Sagas: instances whose logic is a state machine.

mod answers;

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use postroad_core::store::{InstanceKind, Record};
use postroad_core::{Error, Lookup, faults};
use postroad_keyring::Keys;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::answers::sealed::{Cause, Heard};
pub use self::answers::{Failed, Own, Reply};
use super::definition::{Definition, Input, Logic, settings};
use super::instance::Opened;
use super::runner::{Happening, failed};
use super::turn::{Turn, kept_json};
use crate::keyring::unreadable;
use crate::messages::decode_json;
use crate::{Delivery, Json, Message, Result};

/// A state machine whose instances each have a state of type `S`, which starts as its default.
///
/// A transition is a plain `fn(&mut S, message, &mut Turn) -> Result`. It may run more than once, so it acts
/// only through its [`Turn`]; work with effects goes in the handlers that it calls.
///
/// ```
/// use postroad::{Correlation, Message, Result, Saga, Turn};
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Serialize, Deserialize, Message)]
/// #[message(name = "paid")]
/// struct Paid {
///     invoice: u64,
///     cents: i64,
/// }
///
/// #[derive(Default, Serialize, Deserialize)]
/// struct Invoice {
///     paid: i64,
/// }
///
/// fn paid(invoice: &mut Invoice, payment: Paid, turn: &mut Turn) -> Result {
///     invoice.paid += payment.cents;
///     if invoice.paid >= 10_000 {
///         turn.complete();
///     }
///     Ok(())
/// }
///
/// const INVOICE: Correlation<u64> = Correlation::new("invoice");
/// let saga = Saga::new("invoice").start(paid, |payment, _| INVOICE.of(payment.invoice));
/// let app = postroad::App::new("billing").saga(saga);
/// ```
#[must_use]
pub struct Saga<S> {
    pub(crate) definition: Definition,
    state: PhantomData<fn(S)>,
}

type Transition = Arc<dyn Fn(&mut Turn<'_>, Cause<'_>) -> Result + Send + Sync>;

/// By what they hear, and the name of the message or the call.
#[derive(Clone, Default)]
pub(super) struct Transitions(BTreeMap<Heard, BTreeMap<&'static str, Transition>>);

impl<S: Default + Serialize + DeserializeOwned + 'static> Saga<S> {
    /// The name is stored. `app/name` also names its queue and its subscription.
    pub fn new(name: impl Into<String>) -> Self {
        let logic = Logic::Saga(Transitions::default());
        let mut definition = Definition::new(name.into(), InstanceKind::Saga, logic);
        definition.reads_state = |record, keys, state| read_state::<S>(record, keys, state).map(drop);
        Self { definition, state: PhantomData }
    }

    /// As [`Saga::on`], but a message that finds no instance starts one, with the correlations that it sought.
    pub fn start<M: Message, L: IntoIterator<Item = Lookup>>(
        self,
        transition: impl Fn(&mut S, M, &mut Turn<'_>) -> Result + Send + Sync + 'static,
        find: impl Fn(&M, &Delivery) -> L + Send + Sync + 'static,
    ) -> Self {
        self.hear(Some(Input::mapped(true, find)), transition)
    }

    /// Takes a type of message. `find` returns the lookup of its instance, several to try in turn, or none if
    /// the message is not for this saga. A message that finds no instance is parked until there is one.
    pub fn on<M: Message, L: IntoIterator<Item = Lookup>>(
        self,
        transition: impl Fn(&mut S, M, &mut Turn<'_>) -> Result + Send + Sync + 'static,
        find: impl Fn(&M, &Delivery) -> L + Send + Sync + 'static,
    ) -> Self {
        self.hear(Some(Input::mapped(false, find)), transition)
    }

    /// Takes what needs no mapping, since it carries the instance's id: a timer, an event that follows from
    /// something that it sent, a message that is addressed to it, or a call's [`Reply`] or [`Failed`].
    pub fn on_own<I: Own>(
        self,
        transition: impl Fn(&mut S, I, &mut Turn<'_>) -> Result + Send + Sync + 'static,
    ) -> Self {
        self.hear((I::HEARD == Heard::Message).then(Input::own::<I::Message>), transition)
    }

    /// The version of `S`, from 1. A build leaves alone the instances of a higher version than its own.
    pub fn version(mut self, version: u32) -> Self {
        self.definition.version = version;
        self
    }

    /// Turns a state of the version `from` into one of the next.
    pub fn upgrade<Old: DeserializeOwned, New: Serialize>(
        mut self,
        from: u32,
        upgrade: impl Fn(Old) -> New + Send + Sync + 'static,
    ) -> Self {
        let upgrade = move |keys: &Keys, state: &str| {
            Ok(Json::raw(&upgrade(decode_json(keys, state.as_bytes())?))?.get().to_owned())
        };
        if self.definition.upgrades.insert(from, Arc::new(upgrade)).is_some() {
            self.definition.noted_mistakes.push(format!("has two upgrades from version {from}"));
        }
        self
    }

    settings!();

    fn hear<I: Own>(
        mut self,
        input: Option<Input>,
        transition: impl Fn(&mut S, I, &mut Turn<'_>) -> Result + Send + Sync + 'static,
    ) -> Self {
        let erased: Transition = Arc::new(move |turn, cause| {
            let mut state = turn.state()?;
            transition(&mut state, turn.delivery.keys.enter(|| I::read(cause)).0?, turn)?;
            turn.instance.record.state = kept_json("the state", &state).map_err(failed)?.get().into();
            turn.instance.progress.version = turn.definition.version;
            Ok(())
        });
        let Definition { logic, inputs, noted_mistakes, .. } = &mut self.definition;
        let Logic::Saga(Transitions(transitions)) = logic else { return self };
        for name in I::Message::FORMERLY.iter().chain([&I::Message::NAME]) {
            let replaced = transitions.entry(I::HEARD).or_default().insert(name, erased.clone());
            if replaced.is_some() && input.is_none() {
                noted_mistakes.push(format!("has two transitions for the same end of the call {name:?}"));
            }
        }
        inputs.extend(input);
        self
    }
}

impl Turn<'_> {
    fn state<S: Default + DeserializeOwned>(&self) -> Result<S> {
        if self.is_new() {
            return Ok(S::default());
        }
        let Opened { record, progress, keys, .. } = &*self.instance;
        let state = self.definition.upgraded(record, keys, progress.version).map_err(failed)?;
        read_state(record, keys, &state).map_err(failed)
    }
}

fn read_state<S: DeserializeOwned>(record: &Record, keys: &Keys, state: &str) -> Result<S, Error> {
    decode_json(keys, state.as_bytes()).map_err(|error| {
        let what = format!("the state of {} is not a {}", record.id, std::any::type_name::<S>());
        unreadable(faults::STATE_UNREADABLE, what, &error)
    })
}

impl Transitions {
    fn get(&self, heard: Heard, name: &str) -> Option<&Transition> {
        self.0.get(&heard)?.get(name)
    }

    /// Whether there are transitions for the reply to a call, and for its failure.
    pub fn hears(&self, call: &str) -> (bool, bool) {
        (self.get(Heard::Reply, call).is_some(), self.get(Heard::Failure, call).is_some())
    }

    pub fn apply(&self, turn: &mut Turn<'_>, happening: Happening<'_>) -> Result {
        let delivery = turn.delivery;
        let (call, answer) = match happening {
            Happening::Answered(call, answer) => (call, answer),
            Happening::Message(input) => {
                turn.note(format!("got {}", input.name), Some(delivery.id()));
                let transition = self.get(Heard::Message, input.name);
                return transition.map_or(Ok(()), |transition| transition(turn, Cause::Message(delivery)));
            }
            Happening::Due(_) | Happening::Resumed => return Ok(()),
        };
        let (heard, expected) =
            if answer.is_ok() { (Heard::Reply, call.heard.0) } else { (Heard::Failure, call.heard.1) };
        match (self.get(heard, &call.name), answer) {
            (Some(transition), answer) => transition(turn, Cause::Call(call.id, answer)),
            // A higher version says that the transition was removed, and is not yet to come.
            (None, _) if expected && turn.instance.progress.version >= turn.definition.version => {
                let why = format!(
                    "the instance {} expects a transition for the end of its call {:?}, and this build has none",
                    turn.id(),
                    call.name
                );
                Err(failed(faults::STATE_NEWER.error(why)))
            }
            (None, answer) => {
                answer.err().into_iter().for_each(|error| turn.fail(error));
                Ok(())
            }
        }
    }
}

impl<S> fmt::Debug for Saga<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saga").field("name", &self.definition.name).finish_non_exhaustive()
    }
}
