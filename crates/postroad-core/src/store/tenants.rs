//! The register of tenants, and what passes between stores.
//!
//! The main store keeps the register. Every other store is a *guest*: a tenant store, or an ancillary one.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Controls, Subscription, Wake};
use crate::{Letter, MessageId, Result, StoreId};

/// The name of the store that an app starts on.
pub const MAIN: &str = "main";
/// The type of a message on its way to another store, and the last part of the name of an app's queue for them.
pub const PARCEL: &str = "postroad.relay";

#[async_trait]
pub trait Tenants: Send + Sync {
    /// What has happened since the [`Tidings::number`] of an earlier call.
    async fn tidings(&self, since: i64) -> Result<Tidings>;

    /// Tells whoever serves these guests of work in them.
    async fn nudge(&self, nudges: &[(StoreId, Wake)]) -> Result<()>;

    /// Every tenant that has been listed, by name.
    async fn tenants(&self) -> Result<Vec<TenantRecord>>;

    /// Writes a tenant, and gives its location to the others of its store. It fails with `CONFLICT` unless the
    /// register is still at this [`Tidings::edition`].
    async fn enlist(&self, tenant: &TenantRecord, edition: i64) -> Result<()>;

    /// Creates the database or the schema of a guest that lies beside this store, unless it exists.
    async fn make_room(&self, location: &Location) -> Result<()>;

    /// The name that this store goes by, after taking `name` if it had none.
    async fn identify(&self, name: Option<&str>) -> Result<Option<String>>;

    /// A few random letters and digits, drawn when the store was made.
    async fn hallmark(&self) -> Result<String>;

    /// What an operator or a deploy has said about queues and subscriptions.
    async fn rules(&self) -> Result<Rules>;

    /// Replaces a guest's rules with those of the main store.
    async fn adopt(&self, rules: &Rules) -> Result<()>;

    /// Stores those of these letters whose receipts are new, in order. A receipt is kept for good until it is
    /// `settled`, and then for `keep`.
    async fn receive(
        &self,
        letters: &[(MessageId, Letter)],
        settled: &[MessageId],
        keep: Duration,
    ) -> Result<Vec<super::Sent>>;

    async fn set_depth_limit(&self, queue: &str, most: Option<u64>) -> Result<()>;

    /// The queues that have a depth limit, and how full they are. It reads no message if there are none.
    async fn depth_limits(&self) -> Result<Vec<DepthLimit>>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tidings {
    pub number: i64,
    /// Differs after any change to the register, and is 0 until the first.
    pub edition: i64,
    pub nudges: BTreeMap<StoreId, Wake>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TenantRecord {
    pub name: String,
    pub store: String,
    pub location: Location,
    pub state: TenantState,
}

super::instances::words! {
    /// Whether a tenant's work is done.
    #[non_exhaustive]
    TenantState {
        Active "active"
        /// Sends for it are refused, and its messages wait.
        Disabled "disabled"
        /// It counts as unknown. Its data stays where it was.
        Removed "removed"
    }
}

/// Where a guest is. It is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Location {
    /// It is no guest, but the main store.
    Main,
    /// In the main store's database.
    Schema(String),
    /// On the main store's server, or in its folder.
    Database(String),
    Url(String),
    /// At the URL in this environment variable.
    Variable(String),
    /// Of a kind that only a newer build knows.
    #[serde(untagged)]
    Unknown(serde_json::Value),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// Those that are not retired.
    pub subscriptions: Vec<Subscription>,
    /// The queues that are paused or have a depth limit.
    pub queues: Vec<(String, bool, Option<u64>)>,
    /// Of the queues that have any.
    pub controls: BTreeMap<String, Controls>,
}

impl Rules {
    pub fn pauses_queue(&self, queue: &str) -> bool {
        self.queues.iter().any(|(known, paused, _)| *paused && known == queue)
    }

    /// Whether an operator has paused this queue, or this type on it.
    pub fn pauses(&self, queue: &str, name: &str) -> bool {
        self.pauses_queue(queue)
            || self.controls.get(queue).is_some_and(|controls| controls.paused_types.contains(name))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DepthLimit {
    pub queue: String,
    pub most: u64,
    /// The published types that are copied to it.
    pub types: Vec<String>,
    /// How many messages it has for each tenant; `""` stands for none.
    pub depths: BTreeMap<String, u64>,
}
