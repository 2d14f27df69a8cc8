//! What a step has produced so far. None of it counts unless the step commits.

use std::collections::BTreeMap;

use postroad_core::store::{Changes, Effects, Outcome};
use postroad_core::{Counter, Error, MessageId, Monitor, faults, limits};

use crate::Outgoing;
use crate::context::Context;
use crate::telemetry::traces;
use crate::transports::Shipment;

#[derive(Default)]
pub(crate) struct Output {
    pub effects: Effects,
    /// The first thing that could not be done.
    pub refused: Option<Error>,
    /// A handler has succeeded, and given its reply to whoever waits for it.
    pub(super) replied: bool,
    /// The messages that no logic has handled, by their place in the step, and what becomes of them.
    pub(super) passed_over: Vec<(usize, Outcome)>,
    /// What a relay's broker has done with each message.
    pub shipment: Option<Shipment>,
    /// What its handler has taken as a statement, to commit by another driver.
    pub handed: Option<Box<Effects>>,
    /// The requests that were not made in the step's own tenant, with theirs.
    pub asked_in: BTreeMap<MessageId, Option<String>>,
    counts: Vec<Counter>,
    faults: Vec<(String, Error)>,
}

impl Output {
    pub fn post(&mut self, context: &Context, message: Outgoing, publish: bool) -> MessageId {
        let sealed = if self.effects.letters.len() < limits::STEP_SENDS {
            message.seal(context, publish)
        } else {
            Err(faults::OVER_LIMIT.error(format!("a step can send at most {} messages", limits::STEP_SENDS)))
        };
        match sealed {
            Ok(mut letter) => {
                traces::send(std::slice::from_mut(&mut letter));
                let id = letter.envelope.id;
                self.effects.letters.push(letter);
                id
            }
            Err(error) => {
                self.refuse(error);
                context.entropy.message_id()
            }
        }
    }

    pub fn refuse(&mut self, error: Error) {
        self.refused.get_or_insert(error);
    }

    pub fn changes(&mut self) -> &mut Changes {
        self.effects.changes.get_or_insert_default()
    }

    pub fn pass_over(&mut self, index: usize, outcome: Outcome) {
        self.passed_over.push((index, outcome));
    }

    pub fn count(&mut self, counter: Counter) {
        self.counts.push(counter);
    }

    pub fn report(&mut self, subject: &str, fault: Error) {
        self.faults.push((subject.into(), fault));
    }

    /// Passes on the counts and faults of a step that has committed.
    pub(super) fn tell(&self, monitor: &Monitor) {
        self.counts.iter().for_each(|counter| monitor.count(*counter, 1));
        self.faults.iter().for_each(|(subject, fault)| monitor.report(subject, fault));
    }
}
