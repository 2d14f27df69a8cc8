//! A transaction under a lease: a step with no incoming message.

use std::fmt;

use postroad_core::store::{self, Effects, Transaction};
use postroad_core::{MessageId, Result, faults};

use super::Lease;
use crate::Outgoing;
use crate::steps::{Output, connection_of};

/// Your SQL and your sends, which commit together, and only while the lease holds. See [`Lease::begin`].
///
/// Dropping it rolls it back, at the cost of its connection.
#[must_use = "nothing counts until `commit`"]
pub struct Fenced {
    lease: Lease,
    transaction: Box<dyn Transaction>,
    output: Output,
}

impl Fenced {
    pub(super) fn new(lease: &Lease, transaction: Box<dyn Transaction>) -> Self {
        Self { lease: lease.clone(), transaction, output: Output::default() }
    }

    /// The connection for your own SQL. `DB` is the store's sqlx database: `Postgres` or `Sqlite`.
    pub fn tx<DB: sqlx::Database>(&mut self) -> Result<&mut DB::Connection> {
        self.connection()
    }

    /// The store's connection, of type `C`.
    #[doc(hidden)]
    pub fn connection<C: 'static>(&mut self) -> Result<&mut C> {
        connection_of(Some(&mut self.transaction), self.lease.0.context.store.kind())
    }

    /// Sends a message with the commit, and returns its id. One that cannot be sent fails the commit.
    pub fn send(&mut self, message: impl Into<Outgoing>) -> MessageId {
        self.output.post(&self.lease.0.context, message.into(), false)
    }

    /// Publishes a message with the commit. One that cannot be sent fails the commit.
    pub fn publish(&mut self, message: impl Into<Outgoing>) -> MessageId {
        self.output.post(&self.lease.0.context, message.into(), true)
    }

    /// Commits all of it, or fails with `LEASE_LOST` and commits nothing.
    /// After a [transient](crate::Error::is_transient) error it may have committed.
    pub async fn commit(self) -> Result<()> {
        let Self { lease, transaction, output } = self;
        if let Some(error) = output.refused.or(lease.check().err()) {
            let _ = transaction.rollback().await;
            return Err(error);
        }
        let (context, app) = (&lease.0.context, lease.0.context.wiring.app_name());
        for tenant in output.effects.letters.iter().filter_map(|letter| letter.envelope.tenant.as_deref()) {
            if let Err(error) = context.directory.look_up(tenant).await {
                let _ = transaction.rollback().await;
                return Err(error);
            }
        }
        let held = store::Lease::named(app, lease.uri(), lease.0.epoch);
        let steps = [Effects { lease: Some(held), ..output.effects }];
        match transaction.commit(lease.0.node, &steps).await {
            Ok(sent) => {
                context.committed(&steps, &sent);
                Ok(())
            }
            Err(error) if error.is(faults::MEMBERSHIP_LOST) => Err(lease.lose("the fence refused a commit")),
            Err(error) => Err(error),
        }
    }

    pub async fn rollback(self) -> Result<()> {
        self.transaction.rollback().await
    }
}

impl fmt::Debug for Fenced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fenced").field(&self.lease).finish()
    }
}
