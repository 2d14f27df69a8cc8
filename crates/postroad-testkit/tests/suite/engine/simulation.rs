use postroad_testkit::simulation::run;

/// `POSTROAD_SEEDS=1000..2000` runs other seeds.
fn seeds() -> std::ops::Range<u64> {
    let range = std::env::var("POSTROAD_SEEDS").unwrap_or_else(|_| "0..6".into());
    let (first, end) = range.split_once("..").expect("POSTROAD_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn simulated_crashes_and_pauses_lose_double_and_reorder_nothing() {
    let (mut crashes, mut pauses) = (0, 0);
    for seed in seeds() {
        let report = run(seed);
        assert!(
            report.violations.is_empty(),
            "seed {seed}: {:#?}",
            &report.violations[..report.violations.len().min(5)]
        );
        assert!(report.trace.len() > 500, "seed {seed} committed only {} effects", report.trace.len());
        (crashes, pauses) = (crashes + report.crashes, pauses + report.pauses);
    }
    assert!(crashes > 0 && pauses > 0);
}

#[test]
fn a_seed_replays_exactly() {
    let first = run(7);
    assert_eq!(run(7), first);
    assert_ne!(run(8).trace, first.trace);
}
