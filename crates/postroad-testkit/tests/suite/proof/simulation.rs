use std::collections::BTreeSet;

use postroad_simulation::{Disturbance, run};

/// About a minute's worth. `scripts/simulate` runs more.
const SEEDS: u64 = 40;

#[test]
fn no_simulated_fault_breaks_a_guarantee() {
    let (mut disturbances, mut commits) = (BTreeSet::new(), 0);
    for seed in 0..SEEDS {
        let report = run(seed);
        assert!(
            report.violations.is_empty(),
            "seed {seed}: {:#?}",
            &report.violations[..report.violations.len().min(5)]
        );
        commits += report.trace.len() as u64;
        disturbances.extend(report.disturbances.into_keys());
    }
    assert_eq!(disturbances, Disturbance::ALL.into());
    assert!(commits > SEEDS * 200, "{commits}");
}

#[test]
fn a_seed_replays_exactly() {
    let seeds = [0, (0..).find(|seed| postroad_simulation::has_everything(*seed)).unwrap()];
    let first = seeds.map(run);
    assert!(first == seeds.map(run));
    assert_ne!(first[0].trace, first[1].trace);
}

/// Only this build has the switches.
#[cfg(debug_assertions)]
mod the_simulation_notices_the_removal_of {
    use postroad_core::Safeguard;

    use super::*;

    fn notices(safeguard: Safeguard, guarantee: &'static str) {
        let search = move || {
            safeguard.remove();
            let mut seeds = (0..).filter(|seed| postroad_simulation::is_plain(*seed)).take(SEEDS as usize);
            seeds.find(|seed| run(*seed).violations.iter().any(|violation| violation.starts_with(guarantee)))
        };
        let seed = std::thread::spawn(search).join().unwrap().expect("no seed shows it");
        println!("without {safeguard:?}, seed {seed} breaks {guarantee}");
    }

    #[test]
    fn the_fence() {
        notices(Safeguard::Fence, "G2:");
    }

    #[test]
    fn the_deduplication() {
        notices(Safeguard::Deduplication, "G2:");
    }

    #[test]
    fn the_key_lease() {
        notices(Safeguard::KeyLease, "G5: the members");
    }

    #[test]
    fn the_guard_against_late_commits() {
        notices(Safeguard::LateCommits, "G3:");
    }

    #[test]
    fn the_recovery() {
        notices(Safeguard::Recovery, "G5: work is stranded");
    }
}
