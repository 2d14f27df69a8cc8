//! What a sender gets back when a store does not take its messages.

use std::collections::BTreeSet;
use std::error::Error as StdError;
use std::fmt;

use postroad_core::{Error, Letter};

use super::Site;
use crate::Outgoing;

/// The messages of a failed send that were not stored. Those for other stores were.
///
/// ```
/// # async fn send(bus: &postroad::Bus, messages: Vec<postroad::Outgoing>) {
/// if let Err(error) = bus.send_all(messages).await
///     && let Some(unsent) = postroad::Unsent::of(&error)
/// {
///     println!("{} messages of {:?} are to be sent again", unsent.messages().len(), unsent.tenants());
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct Unsent {
    tenants: Vec<String>,
    main_store: bool,
    messages: Vec<Outgoing>,
    cause: Error,
}

impl Unsent {
    /// Present in the error of a send, outside any transaction, that a store has failed or refused.
    pub fn of(error: &Error) -> Option<&Self> {
        error.source()?.downcast_ref()
    }

    /// The tenants of the messages, by name.
    pub fn tenants(&self) -> &[String] {
        &self.tenants
    }

    /// Whether the main store is among those that failed.
    pub fn includes_main_store(&self) -> bool {
        self.main_store
    }

    /// In the order that they were given.
    pub fn messages(&self) -> &[Outgoing] {
        &self.messages
    }

    /// The first store's failure. If that store is braked, this is the error that put its brake on.
    pub fn cause(&self) -> &Error {
        let tripped = self.cause.source().and_then(|source| source.downcast_ref::<std::sync::Arc<Error>>());
        tripped.map_or(&self.cause, |cause| cause)
    }

    /// The error for these letters, each with its place in the send, of which `stores` did not take their part.
    pub(crate) fn error(
        cause: Error,
        stores: &[&Site],
        mut letters: Vec<(usize, Letter)>,
        total: usize,
    ) -> Error {
        letters.sort_by_key(|(place, _)| *place);
        let tenants = letters.iter().filter_map(|(_, letter)| letter.envelope.tenant.clone());
        let (tenants, main_store) =
            (Vec::from_iter(BTreeSet::from_iter(tenants)), stores.iter().any(|s| s.is_main()));
        let messages = Vec::from_iter(letters.into_iter().map(|(_, letter)| Outgoing::unsealed(letter)));
        let unsent = Self { tenants, main_store, messages, cause };
        let message =
            match (unsent.tenants.is_empty() && unsent.messages.len() == total, unsent.cause.message()) {
                (true, why) => why.to_owned(),
                (false, why) => format!("{unsent}: {why}"),
            };
        unsent.cause.fault().error(message).because(unsent)
    }
}

impl fmt::Display for Unsent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMED: usize = 20;
        write!(f, "messages not stored: {}", self.messages.len())?;
        if !self.tenants.is_empty() {
            write!(f, ", of the tenants {:?}", &self.tenants[..self.tenants.len().min(NAMED)])?;
        }
        if self.tenants.len() > NAMED {
            write!(f, " and {} more", self.tenants.len() - NAMED)?;
        }
        f.write_str(if self.main_store { "; the main store failed" } else { "; the main store did not fail" })
    }
}

impl StdError for Unsent {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.cause)
    }
}
