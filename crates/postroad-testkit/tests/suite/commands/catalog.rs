//! The manual's catalog of faults, and `postroad explain`.

use postroad::faults;
use serde_json::json;

use super::programs::{program, run};

const INTRODUCTION: &str = "\
<!-- Generated from crates/postroad-core/src/faults.rs: POSTROAD_BLESS=1 cargo test --workspace --all-features catalog -->

# Faults

A fault is a named thing that went wrong. Errors and log lines end with its id and name, as in
`[14001 store-unavailable]`, and `postroad explain 14001` prints its entry. An id never changes.

The severity says how soon someone should look. The outcome says what happens to the work that met the fault: it
is retried, waits, becomes a dead letter or is refused.
";

#[test]
fn the_catalog_in_the_manual_is_the_fault_table() {
    let mut page = INTRODUCTION.to_owned();
    for group in faults::ALL.chunk_by(|a, b| a.subsystem() == b.subsystem()) {
        let (initial, rest) = group[0].subsystem().split_at(1);
        page += &format!("\n## {}{rest}\n", initial.to_uppercase());
        for fault in group {
            let fields = json!(fault);
            let [name, meaning, action, severity, outcome, metric] =
                ["name", "meaning", "action", "severity", "outcome", "metric"]
                    .map(|field| fields[field].as_str().unwrap());
            page += &format!("\n### {} {name}\n\n{meaning}\n\n- What to do: {action}\n", fault.id());
            page += &format!("- Severity: {severity}. Outcome: {outcome}. Metric: `{metric}`.\n");
        }
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/faults.md");
    if std::env::var_os("POSTROAD_BLESS").is_some_and(|value| value == "1") {
        std::fs::write(path, &page).unwrap();
    }
    let written = std::fs::read_to_string(path).unwrap_or_default().replace('\r', "");
    assert!(written == page, "docs/faults.md is out of date: run this test with POSTROAD_BLESS=1");
}

#[tokio::test]
async fn every_fault_is_explained_by_id_or_name_with_no_store() {
    let explain = async |words: &str| {
        run(program("postroad").args(["--store", "none", "explain"]).args(words.split_whitespace()), b"")
            .await
    };
    assert_eq!(json!(explain("--all --json").await.objects()), json!(faults::ALL));
    explain("--all").await.printed(faults::NO_HANDLER.meaning());
    explain("13004").await.printed(faults::SECOND_NODE.action());
    assert_eq!(explain("second-node --json").await.object(), json!(faults::SECOND_NODE));
    explain("99999").await.ended(1, "not-found");
    explain("").await.ended(2, "required");
}
