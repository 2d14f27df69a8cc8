//! The keyring: its keys, and each subject's data key, hold and erasure. A store only ever sees wrapped keys.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use async_trait::async_trait;

use super::AnyConnection;
use crate::{MessageId, Result, Timestamp};

#[async_trait]
pub trait KeyTables: Send + Sync {
    async fn key_edition(&self) -> Result<KeyEdition>;

    /// Oldest first.
    async fn ring(&self, within: Option<&mut AnyConnection>) -> Result<Vec<RingKey>>;

    /// Stores it as made now. Returns `false`, and does nothing, if there is a key of its version or a later one.
    async fn add_to_ring(&self, key: &RingKey, within: Option<&mut AnyConnection>) -> Result<bool>;

    /// Removes a key. Returns `false`, and does nothing, if it is the latest, wraps a data key, or is not there.
    async fn retire_key(&self, version: i64) -> Result<bool>;

    /// How many data keys each version wraps.
    async fn key_uses(&self) -> Result<BTreeMap<i64, u64>>;

    /// Those of them that are on record.
    async fn subjects(
        &self,
        which: &[Subject],
        within: Option<&mut AnyConnection>,
    ) -> Result<Vec<SubjectRow>>;

    async fn list_subjects(&self, which: SubjectList, limit: usize) -> Result<Vec<SubjectRow>>;

    /// Gives each its key, unless it has been erased, the key's version has been retired, or its present key is not
    /// of the version `replaces`. With `None` that is unless it has any. Returns how many got one.
    async fn put_data_keys(
        &self,
        keys: &[(Subject, DataKey)],
        replaces: Option<i64>,
        within: Option<&mut AnyConnection>,
    ) -> Result<usize>;

    /// Returns the subject as it is afterwards.
    async fn mark_subject(&self, subject: &Subject, mark: SubjectMark<'_>) -> Result<SubjectRow>;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyEdition {
    /// The version of the latest key, or 0.
    pub version: i64,
    /// The number of the latest erasure, or 0. Erasures commit in the order of their numbers.
    pub erasure: i64,
    /// It changes with a failover or a restore, after which keys may be missing.
    pub origin: i64,
}

/// A key that wraps data keys, and is wrapped by a provider's root key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RingKey {
    pub version: i64,
    pub made: Timestamp,
    pub max_age: Duration,
    /// The provider, for people.
    pub root: String,
    pub wrapped: String,
}

/// Whom some data is about. Its name is scoped by its tenant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    pub tenant: Option<String>,
    pub name: String,
}

impl Subject {
    /// It is a stored format.
    pub fn id(&self) -> MessageId {
        MessageId::derive(&["subject", self.tenant.as_deref().unwrap_or(""), &self.name])
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the subject {:?}", self.name)?;
        self.tenant.as_ref().map_or(Ok(()), |tenant| write!(f, " of the tenant {tenant:?}"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DataKey {
    /// Of the key that wraps it.
    pub version: i64,
    pub wrapped: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubjectRow {
    pub subject: Subject,
    pub key: Option<DataKey>,
    /// The reason for its legal hold.
    pub hold: Option<String>,
    pub erasure: Option<ErasureRow>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ErasureRow {
    pub number: i64,
    pub at: Timestamp,
    pub why: String,
    pub verified: Option<Timestamp>,
}

/// Each is in the order of what it comes after: an id, or an erasure's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubjectList {
    WrappedBy { version: i64, after: Option<MessageId> },
    Held { after: Option<MessageId> },
    Erased { after: i64 },
    Unverified { after: i64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubjectMark<'a> {
    /// Sets or lifts its hold, unless it has been erased.
    Hold(Option<&'a str>),
    /// Destroys its key and records why, unless it is held or has been erased.
    Erase(&'a str),
    /// Notes the time, if it has been erased and that is not noted yet.
    Verified,
}
