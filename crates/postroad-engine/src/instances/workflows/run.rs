//! Drives a workflow's code, one event at a time, live or from its journal.
//!
//! Two rules make a replay take the path that the first run took, whatever combinators the code uses:
//!
//! 1. After each event the code is polled until it can do nothing more, before the next event is shown to it.
//! 2. Of the waits that could end, only one does at a time: the one whose event came first.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use postroad_core::Error;
use postroad_core::store::Subject;
use postroad_core::{Entropy, InstanceId, Timestamp, limits, lock};
use postroad_keyring::Keys;
use serde_json::value::RawValue;

use super::isolation::{is_refusal, isolated};
use super::{Code, Flow, Returned};
use crate::Outgoing;
use crate::instances::content::Content;
use crate::instances::definition::Input;
use crate::instances::journal::{Act, Entry, Event};

/// How often in a row the code may wake itself with nothing else happening.
const IDLE_POLLS: usize = 100_000;

pub(super) type Place = &'static Location<'static>;

pub(in crate::instances) struct Run {
    flow: Flow,
    code: Option<BoxFuture<'static, Returned>>,
    woken: Arc<Woken>,
    /// Those of all that its code has been shown, and the subjects among them whose values it may have in memory.
    keys: Keys,
    living: BTreeSet<Subject>,
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// Why the code cannot go on.
pub(super) enum Stop {
    Diverged(String),
    /// The journal has a marker that this code lacks.
    Newer(String),
    /// Something encrypted cannot be read.
    Unreadable(Error),
}

/// What the code asks of its instance.
pub(super) enum Order {
    /// An act for the journal alone, or one that says all that there is to do.
    Act(Act),
    Call(Act, u32, Outgoing),
    Undo(Act, u32, Outgoing),
    Post(Act, Outgoing),
    Sleep(u32, Timestamp),
    Unsleep(u32),
    State(Box<RawValue>),
    StartOver(Content),
    Return(Returned),
}

impl Order {
    /// How much of the user's it puts in the journal.
    pub fn bytes(&self) -> usize {
        let (Self::Act(act) | Self::Call(act, ..) | Self::Undo(act, ..) | Self::Post(act, _)) = self else {
            return 0;
        };
        match act {
            Act::Call(content) | Act::Undo(content) | Act::Send(content) | Act::Publish(content) => {
                content.size()
            }
            Act::Record(json) => json.get().len(),
            _ => 0,
        }
    }
}

/// What a future waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Want {
    /// The end of a call or a sleep.
    End(u32),
    /// A type of message, with a number that tells this wait from others.
    Message(&'static str, u32),
}

/// What a [`Flow`] and its [`Run`] share.
#[derive(Default)]
pub(super) struct Shared {
    pub now: Timestamp,
    pub entropy: Entropy,
    /// The name of the type that starts the workflow.
    pub input: &'static str,
    /// The names of each type that the workflow can receive, the present one first.
    pub receivable: Vec<Vec<&'static str>>,
    /// In a replay, the acts that the journal has after the present event.
    pub expected: Option<VecDeque<Act>>,
    pub markers: BTreeMap<String, bool>,
    pub next_number: u32,
    pub next_wait: u32,
    /// The events that no wait has taken yet, with their places among all events.
    ends: BTreeMap<u32, (usize, Event)>,
    messages: BTreeMap<&'static str, VecDeque<(usize, Event)>>,
    pub events: usize,
    waits: BTreeMap<Want, Waker>,
    /// The waits that could end, and have been polled since the last one did.
    ready: BTreeSet<(usize, Want)>,
    released: Option<Want>,
    orders: Vec<Order>,
    stop: Option<Stop>,
    polling: bool,
    /// No wait may end any more, since what the code then did would be lost.
    pub starting_over: bool,
    /// Where the code last used its flow.
    place: Option<Place>,
}

impl Shared {
    pub fn diverge(&mut self, place: Place, why: impl std::fmt::Display) {
        self.halt(format!("at {place}, {why}"));
    }

    /// Whatever goes wrong where the journal has a marker is for the build that wrote that to get past.
    fn halt(&mut self, why: String) {
        let stop = match self.expected.as_ref().and_then(VecDeque::front) {
            Some(Act::Changed(marker)) => Stop::Newer(format!("it has the marker {marker:?}, and {why}")),
            _ => Stop::Diverged(why),
        };
        self.stop.get_or_insert(stop);
    }

    /// Does something that leaves no mark in the journal, unless this is a replay.
    pub fn order(&mut self, order: Order) {
        if self.expected.is_none() && self.polling && self.orders.len() <= limits::JOURNAL_ENTRIES {
            self.orders.push(order);
        }
    }

    /// Does an act. In a replay it is checked against the journal instead, and the journal's is returned.
    pub fn act(
        &mut self,
        place: Place,
        act: Act,
        formerly: &[&str],
        order: impl FnOnce(Act) -> Order,
    ) -> Option<Act> {
        self.place = Some(place);
        if !self.polling {
            self.diverge(place, "its flow is used from another task");
        }
        let Some(expected) = &mut self.expected else {
            self.order(order(act));
            return None;
        };
        let hint = match expected.iter().position(|recorded| is_same(recorded, &act, formerly)) {
            Some(0) => return expected.pop_front(),
            Some(_) => " first: if a `select!` begins both, make it `biased`",
            None => "",
        };
        self.mismatch(&format!("at {place}, the code {}", describe(&act)), hint);
        None
    }

    fn mismatch(&mut self, code: &str, hint: &str) {
        let journal = self.expected.as_ref().and_then(VecDeque::front).map_or("waits".into(), describe);
        self.halt(format!("{code}, where after event {} the journal {journal}{hint}", self.events));
    }

    /// Gives a wait its event if it is the one whose turn it is, and otherwise notes that it waits.
    pub fn poll(&mut self, want: Want, place: Place, waker: &Waker) -> Poll<Event> {
        self.place = Some(place);
        if !self.polling {
            self.diverge(place, "it is awaited in another task");
        }
        if self.released.take_if(|released| *released == want).is_some() {
            let taken = match want {
                Want::End(number) => self.ends.remove(&number),
                Want::Message(name, _) => self.messages.get_mut(name).and_then(VecDeque::pop_front),
            };
            if let Some((_, event)) = taken {
                self.waits.remove(&want);
                return Poll::Ready(event);
            }
        }
        self.ready.extend(self.position(want).map(|position| (position, want)));
        self.waits.insert(want, waker.clone());
        Poll::Pending
    }

    /// A wait has been dropped. Returns whether its event is still to come.
    pub fn forget(&mut self, want: Want) -> bool {
        self.waits.remove(&want);
        matches!(want, Want::End(number) if self.ends.remove(&number).is_none())
    }

    fn position(&self, want: Want) -> Option<usize> {
        match want {
            Want::End(number) => self.ends.get(&number),
            Want::Message(name, _) => self.messages.get(name).and_then(VecDeque::front),
        }
        .map(|(position, _)| *position)
    }

    /// Keeps an event for the wait that will take it, and returns the wakers of those that may.
    fn admit(&mut self, event: Event) -> Vec<Waker> {
        let wants = match &event {
            Event::Started(_) => return Vec::new(),
            Event::Received(content) => {
                let names = self.receivable.iter().find(|names| names.contains(&content.name.as_str()));
                // One of a type that this build lacks is kept too, in case the code starts over.
                let name = names.and_then(|names| names.first()).map_or("", |name| name);
                self.messages.entry(name).or_default().push_back((self.events, event));
                Want::Message(name, 0)..=Want::Message(name, u32::MAX)
            }
            &(Event::Replied { number, .. } | Event::Failed { number, .. } | Event::Woke { number }) => {
                self.ends.insert(number, (self.events, event));
                Want::End(number)..=Want::End(number)
            }
        };
        self.waits.range(wants).map(|(_, waker)| waker.clone()).collect()
    }

    /// Lets the first of the ready waits end. The others are woken too, to show that they are still awaited.
    fn release(&mut self) -> Vec<Waker> {
        let ready = std::mem::take(&mut self.ready).into_iter().map(|(_, want)| want);
        let ready: Vec<_> = ready.filter(|want| self.waits.contains_key(want)).collect();
        self.released =
            ready.iter().filter_map(|want| Some((self.position(*want)?, *want))).min().map(|first| first.1);
        ready.iter().filter(|_| self.released.is_some()).map(|want| self.waits[want].clone()).collect()
    }

    fn last_place(&self) -> String {
        self.place.map_or("its start".into(), Location::to_string)
    }

    fn not_durable(&self) -> String {
        format!("after {}, it uses something that is not durable: move that to a call", self.last_place())
    }
}

impl Run {
    pub fn new(id: InstanceId, tenant: Option<String>, inputs: &[Input], entropy: Entropy) -> Self {
        let input = inputs.iter().find(|input| input.starts).map_or("", |input| input.name);
        let receivable =
            inputs.iter().filter(|input| !input.starts).map(|input| input.names().collect()).collect();
        let shared = Arc::new(Mutex::new(Shared { input, receivable, entropy, ..Shared::default() }));
        Self {
            flow: Flow { shared, id, tenant: tenant.map(Into::into) },
            code: None,
            woken: Arc::default(),
            keys: Keys::default(),
            living: BTreeSet::new(),
        }
    }

    /// Fetches the keys of these texts, and again those that it had. Returns `false` if the code has seen values that
    /// have been erased since, and so must be run anew.
    pub async fn unlock(&mut self, context: &crate::context::Context, texts: Vec<&RawValue>) -> bool {
        texts.iter().for_each(|text| self.keys.want(self.flow.tenant(), text.get().as_bytes()));
        context.unlock(vec![&mut self.keys], None).await;
        let seen = std::mem::replace(&mut self.living, self.keys.living().collect());
        seen.is_subset(&self.living)
    }

    pub(super) fn replay(&mut self, code: &Code, journal: Vec<Entry>) -> Result<(), Stop> {
        let mut entries = journal.into_iter().filter(|entry| !matches!(entry, Entry::Note(..))).peekable();
        while let Some(entry) = entries.next() {
            let Entry::Event(at, event) = entry else { continue };
            let mut acts = VecDeque::new();
            while let Some(Entry::Act(act)) = entries.next_if(|entry| matches!(entry, Entry::Act(_))) {
                acts.push_back(act);
            }
            lock(&self.flow.shared).expected = Some(acts);
            self.advance(code, at, event)?;
        }
        Ok(())
    }

    /// Shows the code an event, and returns all that it then asks for.
    pub(super) fn advance(&mut self, code: &Code, at: Timestamp, event: Event) -> Result<Vec<Order>, Stop> {
        let input = if let Event::Started(input) = &event { Some(input.clone()) } else { None };
        let wakers = {
            let shared = &mut *lock(&self.flow.shared);
            // Between steps only the outside world can have woken it.
            if self.woken.0.load(SeqCst) {
                return Err(shared.stop.take().unwrap_or(Stop::Diverged(shared.not_durable())));
            }
            (shared.now, shared.events, shared.polling) = (shared.now.max(at), shared.events + 1, true);
            shared.admit(event)
        };
        let ((returned, spawned), reading) = self.keys.clone().enter(|| {
            isolated(|| {
                catch_unwind(AssertUnwindSafe(|| {
                    if let Some(input) = input {
                        self.code = Some((code.0)(&input, self.flow.clone())?);
                    }
                    self.settle(wakers)
                }))
            })
        });
        if let Some(error) = reading.error() {
            return Err(Stop::Unreadable(error));
        }

        let shared = &mut *lock(&self.flow.shared);
        let returned = returned.unwrap_or_else(|panic| {
            Err(match crate::steps::panic_text(&*panic) {
                text if is_refusal(text) => shared.not_durable(),
                text => format!("after {}, it panicked: {text}", shared.last_place()),
            })
        });
        // In a replay, whether the journal has acts that the code has not done.
        match (shared.expected.as_ref().map(|acts| !acts.is_empty()), returned) {
            _ if spawned => shared.halt(shared.not_durable()),
            (_, Err(why)) => shared.halt(why),
            (Some(_), Ok(Some(_))) => {
                shared.mismatch(&format!("after {}, the code ends", shared.last_place()), "")
            }
            (Some(true), Ok(None)) => {
                shared.mismatch(&format!("at {}, the code waits", shared.last_place()), "")
            }
            (None, Ok(Some(Returned::Badly(why)))) => shared.halt(format!("at its end, {why}")),
            (None, Ok(Some(returned))) => shared.orders.push(Order::Return(returned)),
            _ if shared.waits.is_empty() && !shared.starting_over => shared.halt(shared.not_durable()),
            _ => {}
        }
        (shared.expected, shared.polling) = (None, false);
        shared.stop.take().map_or(Ok(std::mem::take(&mut shared.orders)), Err)
    }

    /// Polls the code until it returns or can do nothing more.
    fn settle(&mut self, mut wakers: Vec<Waker>) -> Result<Option<Returned>, String> {
        let Some(code) = &mut self.code else {
            return Err("its journal has no start".into());
        };
        let (waker, mut idle_polls) = (Waker::from(self.woken.clone()), 0);
        loop {
            wakers.drain(..).for_each(Waker::wake);
            self.woken.0.store(false, SeqCst);
            // Otherwise `select!` would yield whenever this step's task had used up its budget.
            let polled = tokio::task::unconstrained(&mut *code).poll_unpin(&mut Context::from_waker(&waker));
            if let Poll::Ready(returned) = polled {
                return Ok(Some(returned));
            }
            let shared = &mut *lock(&self.flow.shared);
            if shared.stop.is_some() || shared.starting_over {
                return Ok(None);
            } else if !self.woken.0.load(SeqCst) {
                (wakers, idle_polls) = (shared.release(), 0);
                if wakers.is_empty() {
                    return Ok(None);
                }
            } else if idle_polls == IDLE_POLLS {
                return Err(shared.not_durable());
            }
            idle_polls += 1;
        }
    }

    /// The types of message that the code waits for.
    pub(super) fn expects(&self) -> Vec<String> {
        let shared = lock(&self.flow.shared);
        let names = shared.waits.range(Want::Message("", 0)..).filter_map(|(want, _)| match want {
            Want::Message(name, _) => Some(*name),
            Want::End(_) => None,
        });
        BTreeSet::from_iter(names).into_iter().map(Into::into).collect()
    }

    /// The messages that the code has not taken, in the order that they came.
    pub(super) fn unread(&self) -> Vec<Event> {
        let messages = std::mem::take(&mut lock(&self.flow.shared).messages);
        BTreeMap::from_iter(messages.into_values().flatten()).into_values().collect()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        // A waker of a combinator can hold the future that holds the flow.
        let _waits = std::mem::take(&mut lock(&self.flow.shared).waits);
    }
}

fn is_same(recorded: &Act, act: &Act, formerly: &[&str]) -> bool {
    let named = |old: &String, new: &String| old == new || formerly.contains(&old.as_str());
    match (recorded, act) {
        (Act::Call(old), Act::Call(new))
        | (Act::Undo(old), Act::Undo(new))
        | (Act::Send(old), Act::Send(new))
        | (Act::Publish(old), Act::Publish(new)) => named(&old.name, &new.name) && old.agrees_with(new),
        (Act::Take(old), Act::Take(new)) | (Act::Changed(old), Act::Changed(new)) => named(old, new),
        (Act::Correlate(old), Act::Correlate(new)) | (Act::Uncorrelate(old), Act::Uncorrelate(new)) => {
            old == new
        }
        (Act::Sleep(old), Act::Sleep(new)) => old == new,
        (Act::Record(_), Act::Record(_)) | (Act::NoReturn, Act::NoReturn) => true,
        _ => false,
    }
}

/// Completes a sentence about the code or the journal.
fn describe(act: &Act) -> String {
    let message = |verb, content: &Content| {
        let body = content.shown();
        format!("{verb} {:?} with {}", content.name, &body[..body.floor_char_boundary(200)])
    };
    match act {
        Act::Call(content) => message("calls", content),
        Act::Undo(content) => message("sets the undo", content),
        Act::Send(content) => message("sends", content),
        Act::Publish(content) => message("publishes", content),
        Act::Sleep(due) => {
            let due = jiff::Timestamp::from_microsecond(due.micros()).unwrap_or(jiff::Timestamp::MAX);
            format!("sleeps until {due}")
        }
        Act::Take(name) => format!("receives {name:?}"),
        Act::Record(_) => "records a value".into(),
        Act::Changed(name) => format!("passes the marker {name:?}"),
        Act::Correlate(lookup) => format!("adds the correlation {lookup}"),
        Act::Uncorrelate(lookup) => format!("drops the correlation {lookup}"),
        Act::NoReturn => "passes a point of no return".into(),
    }
}
