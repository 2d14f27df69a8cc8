//! Sends and commits as SQL, for a transaction of a driver other than sqlx.

use std::fmt;

use postroad_core::store::{Committed, Effects, Outcome, Sent, Wake};
use postroad_core::{Error, MessageId, NodeId, faults};
use serde::Serialize;

use crate::keyring::Drafts;
use crate::steps::{Class, answer, check_sends, conclude};
use crate::telemetry::traces;
use crate::{Bus, Failure, Json, Outgoing, Result, Step};

/// One statement for your own PostgreSQL transaction in the store's database, with one parameter of the type `text`.
///
/// It returns one `bigint`: how many messages it has stored, which leaves out duplicates.
#[derive(Clone)]
#[must_use = "nothing happens unless it is run, and its transaction commits"]
pub struct Statement {
    sql: String,
    parameter: String,
    ids: Vec<MessageId>,
}

impl Statement {
    fn of(store: &dyn postroad_core::store::Store, node: NodeId, effects: &Effects) -> Result<Self, Error> {
        let (sql, parameter) = store.statement(node, effects)?;
        Ok(Self { sql, parameter, ids: effects.letters.iter().map(|letter| letter.envelope.id).collect() })
    }

    /// It is the same for every statement of one store.
    pub fn sql(&self) -> &str {
        &self.sql
    }

    /// The value of `$1`. What is in it may change with any release.
    pub fn parameter(&self) -> &str {
        &self.parameter
    }

    /// Those of the messages that it sends.
    pub fn ids(&self) -> &[MessageId] {
        &self.ids
    }
}

impl fmt::Debug for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Statement").field("sql", &self.sql).finish_non_exhaustive()
    }
}

impl Bus {
    /// The statement that sends these messages, in order, if its transaction commits.
    pub async fn send_statement(
        &self,
        messages: impl IntoIterator<Item: Into<Outgoing>>,
    ) -> Result<Statement, Error> {
        self.statement(messages.into_iter().map(Into::into).collect(), false).await
    }

    /// The statement that publishes these messages, in order, if its transaction commits.
    pub async fn publish_statement(
        &self,
        messages: impl IntoIterator<Item: Into<Outgoing>>,
    ) -> Result<Statement, Error> {
        self.statement(messages.into_iter().map(Into::into).collect(), true).await
    }

    /// Tells the nodes that a statement has committed. Without it they find its messages when they next poll.
    pub fn notify(&self) {
        self.0.wake_all(Wake::MESSAGES | Wake::TIMERS);
    }

    async fn statement(&self, messages: Vec<Outgoing>, publish: bool) -> Result<Statement, Error> {
        let sealed = messages.into_iter().map(|message| message.seal(&self.0, publish));
        let mut letters = sealed.collect::<Result<Vec<_>, Error>>()?;
        traces::send(&mut letters);
        let statement = async {
            Drafts::of_letters(&mut letters).seal(&self.0, None).await?;
            crate::bus::admit_within(&self.0, &mut letters).await?;
            Statement::of(&*self.0.store, NodeId(0), &Effects { letters, ..Effects::default() })
        };
        statement.await.inspect_err(|error| self.0.monitor.count_error(error))
    }
}

impl Step {
    /// The step's commit as a statement: the removal of its messages, all that it has sent, and `reply` for whoever
    /// waits for one. Run it last in a transaction of your own, commit that, and return `Ok`.
    ///
    /// It raises an error if another node has taken the messages over, so that your rows are written once. Call this
    /// again if you begin the transaction anew. What is sent after the last call is committed separately.
    pub fn commit_statement<R: Serialize>(
        &mut self,
        reply: &R,
    ) -> impl Future<Output = Result<Statement>> + Send + use<'_, R> {
        let mut effects = Effects::default();
        let awaited = if self.held.1.is_empty() { &[][..] } else { &self.deliveries };
        let answered = answer(awaited, &mut effects, &|| Json::raw(reply));
        async move { self.hand_over(answered.map(|()| effects)?).await }
    }

    async fn hand_over(&mut self, mut answers: Effects) -> Result<Statement> {
        let refused = |error| Failure::found(error, Class::Permanent);
        if self.transaction().is_some() {
            let why = "the step has a transaction of its own, so it cannot commit by a statement too";
            return Err(refused(faults::WRONG_DATABASE.error(why)));
        }
        self.output.refused.take().map_or(Ok(()), |error| Err(refused(error)))?;
        check_sends(self).await?;
        self.seal().await.map_err(Failure::unreadable)?;
        let drafts = Drafts::of_effects(&mut answers, |_| self.delivery().tenant());
        drafts.seal_or_erase(&self.context, None).await.map_err(Failure::unreadable)?;
        let (Effects { mut letters, cancels, .. }, (node, receipts)) =
            (std::mem::take(&mut self.output.effects), &self.held);
        let mut sends = self.output.handed.take().unwrap_or_default();
        sends.letters.retain(|letter| letter.due.is_none() || !cancels.contains(&letter.envelope.id));
        sends.letters.append(&mut letters);
        sends.cancels.extend(cancels);

        let mut effects = Effects {
            outcomes: receipts.iter().map(|receipt| (*receipt, Outcome::Done)).collect(),
            letters: sends.letters.iter().cloned().chain(answers.letters).collect(),
            cancels: sends.cancels.clone(),
            ..answers
        };
        conclude(&self.context, &self.deliveries, &mut effects);
        let statement = Statement::of(&*self.context.store, *node, &effects).map_err(refused)?;
        self.output.handed = Some(sends);
        Ok(statement)
    }

    /// Follows up on a statement, unless its handler has not committed it.
    pub(crate) async fn confirm(&self, handed: Effects) -> Result {
        let context = &self.context;
        let left = context.guard(false, context.store.load(&self.held.1)).await;
        if left.map_err(|error| Failure::found(error, Class::Outage))?.iter().any(Option::is_some) {
            let why = "the handler took its commit as a statement, and returned without committing that";
            return Err(Failure::found(faults::TRANSACTION_ABORTED.error(why), Class::Retry));
        }
        let sent = handed.letters.iter().map(|letter| Sent::new(letter.envelope.id, false, 1)).collect();
        context.committed(&[handed], &Committed { sent, unparked: false });
        if self
            .deliveries
            .iter()
            .any(|delivery| delivery.meta.call.is_some() || delivery.meta.return_to.is_some())
        {
            context.wake_all(Wake::MESSAGES);
        }
        if self.deliveries.iter().any(|delivery| delivery.group().is_some()) {
            context.signals.folder.notify_one();
        }
        Ok(())
    }
}
