//! An instance as `--json` lists it. One that this build cannot read still has its columns and its state.

use std::collections::BTreeMap;

use postroad_core::store::{Record, Status};
use postroad_core::{InstanceId, Result};
use postroad_engine::InstanceReport;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::commands::text::{json_line, time};

#[derive(Serialize)]
pub(super) struct Summary<'a> {
    id: InstanceId,
    #[serde(rename = "type")]
    definition: &'a str,
    tenant: Option<&'a str>,
    status: Status,
    started_at: String,
    updated_at: String,
    /// The first value of each name. A list here would look like a tuple.
    correlations: BTreeMap<&'a str, &'a Value>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    more_correlations: BTreeMap<&'a str, Vec<&'a Value>>,
    state: Option<Box<RawValue>>,
    /// A state that is not JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    state_text: Option<&'a str>,
    waiting_for: Vec<String>,
    result: Option<Box<RawValue>>,
    error: Option<&'a str>,
    obstacle: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) unreadable: Option<String>,
}

impl<'a> Summary<'a> {
    pub(super) fn new(record: &'a Record, report: &'a Result<InstanceReport<'_>>) -> Self {
        let (unreadable, report) = (report.as_ref().err().map(ToString::to_string), report.as_ref().ok());
        let (mut correlations, mut more_correlations) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (name, value) in report.into_iter().flat_map(InstanceReport::correlations) {
            if *correlations.entry(name).or_insert(value) != value {
                more_correlations.entry(name).or_default().push(value);
            }
        }
        let state = json_line(&record.state);
        Self {
            id: record.id,
            definition: &record.definition,
            tenant: record.tenant.as_deref(),
            status: record.status,
            started_at: time(record.started),
            updated_at: time(record.updated),
            correlations,
            more_correlations,
            state_text: state.is_none().then_some(&record.state),
            state,
            waiting_for: report.map(InstanceReport::waiting_for).unwrap_or_default(),
            result: report.and_then(|report| json_line(report.result()?.get())),
            error: report.and_then(InstanceReport::error),
            obstacle: report.and_then(InstanceReport::obstacle),
            unreadable,
        }
    }
}

/// Each as the commands take it.
pub(super) fn correlations(report: &InstanceReport<'_>) -> Vec<String> {
    report.correlations().map(|(name, value)| format!("{name}={value}")).collect()
}
