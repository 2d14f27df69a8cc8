//! All that an election stores. It is the same JSON on every server, and holds no point in time.

use postroad_core::BoxError;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The highest token so far, which is the term's unless that was ended.
    pub(crate) token: i64,
    // Spelled out so that a missing field is damage, and not a free election.
    #[serde(deserialize_with = "Option::deserialize")]
    pub(crate) term: Option<Term>,
    /// Random in each write, so that a renewal is a change, and no record recurs even after a restore.
    pub(crate) stamp: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Term {
    /// For people to read.
    pub(crate) holder: String,
    /// Random, so that two candidates of one name never share a term.
    pub(crate) candidate: u64,
    pub(crate) timeout_ms: u64,
    /// It cannot be renewed. Others still wait it out, because its holder may not know yet.
    pub(crate) ended: bool,
}

impl Record {
    pub(crate) fn parse(text: &str) -> Result<Self, BoxError> {
        let record = serde_json::from_str::<Self>(text).ok().filter(|record| record.token >= 0);
        record.ok_or_else(|| DAMAGED.into())
    }

    pub(crate) fn text(&self) -> Result<String, BoxError> {
        Ok(serde_json::to_string(self)?)
    }
}

pub(crate) const DAMAGED: &str = "its record is damaged, or is not Postroad's";
