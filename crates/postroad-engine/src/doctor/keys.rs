//! Keys that cannot be had or are too old, and erasures that are not complete.

use std::time::Duration;

use postroad_core::store::SubjectList;
use postroad_core::{Result, faults};

use super::exam::Exam;
use super::finding::{Finding, span};
use crate::Bus;

/// A node verifies an erasure well within this.
const UNVERIFIED: Duration = Duration::from_secs(120);

pub(super) async fn overdue(exam: &Exam) -> Result<Vec<Finding>> {
    if !exam.is_main() {
        return Ok(Vec::new());
    }
    let (keyring, mut findings) = (Bus(exam.context.clone()).keyring(), Vec::new());
    let store = keyring.store().await?;
    let now = store.now().await?;
    let ring = store.ring(None).await?;
    if exam.context.is_keyring_given
        && !ring.is_empty()
        && let Err(error) = exam.context.vault.tend(false).await
    {
        findings.push(Finding::new(faults::KEYS_UNAVAILABLE, "the root key", error.message()));
    }
    // Counting the data keys reads them all.
    if ring.iter().any(|key| now.since(key.made) > key.max_age) {
        for key in keyring.keys().await?.into_iter().filter(|key| key.is_too_old) {
            let (about, age) = (format!("key {}", key.version), span(now.since(key.made_at.into())));
            let problem = format!("{about} is in use and {age} old, and may be {}", span(key.max_age));
            findings.push(Finding::new(faults::KEY_TOO_OLD, about, problem));
        }
    }
    for row in store.list_subjects(SubjectList::Unverified { after: 0 }, 100).await? {
        let Some(waited) = row.erasure.map(|it| now.since(it.at)).filter(|it| *it > UNVERIFIED) else {
            continue;
        };
        let problem = format!("{} was erased {} ago, and that is not verified", row.subject, span(waited));
        findings.push(Finding::new(faults::ERASURE_UNVERIFIED, &row.subject, problem));
    }
    Ok(findings)
}
