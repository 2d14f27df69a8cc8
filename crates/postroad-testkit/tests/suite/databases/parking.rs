//! A step that parks a message overlaps the one that claims its correlation, on PostgreSQL.

use postroad_core::Sought;
use postroad_core::store::{Changes, Effects, Outcome, Shelf};
use postroad_testkit::conformance::instances::{parked, record, started};
use postroad_testkit::conformance::*;
use sqlx::{AssertSqlSafe, Executor, PgConnection};

use super::shop::Db;

/// Commits a step that waits at its locks for as long as the test holds them.
async fn patient_step(rig: &Rig, changes: Changes, effects: Effects) {
    let sought = Vec::from_iter(changes.records.iter().map(|(_, record)| Sought::Instance(record.id)));
    let (mut transaction, _) = rig.open(&sought).await.unwrap();
    let connection: &mut PgConnection = transaction.connection().downcast_mut().unwrap();
    connection.execute("set local lock_timeout = 0").await.unwrap();
    transaction.commit(A, &[Effects { changes: Some(changes.into()), ..effects }]).await.unwrap();
}

/// Stops the first step at its fence, with all else written, until the second waits for it.
async fn overlap(parks_first: bool) {
    let Some(db) = Db::shared().await else { return };
    let rig = Rig::at(&db.url).await;
    let (mut node, now) = (rig.member(A).await, rig.now().await.unwrap());
    // The second time the correlation has a row already, since another message is parked on it.
    for (name, others) in [("new", 0), ("known", 1)] {
        rig.post(["early", "start"].into_iter().chain(vec!["early"; others]).map(letter)).await;
        let held = node.claim(9).await;
        let run = async |at: usize| {
            let (changes, outcome) = match at {
                1 => (started(&record(now), &[name]), Outcome::Done),
                _ => (Changes::default(), parked(&[name], now.plus(HOUR))),
            };
            patient_step(&rig, changes, node.step(&held[at], outcome)).await;
        };
        if others > 0 {
            run(2).await;
        }
        let (first, second) = if parks_first { (0, 1) } else { (1, 0) };
        let mut gate = db.postgres().begin().await.unwrap();
        let lock = format!("select from postroad.messages where seq = {} for update", held[first].seq);
        gate.execute(AssertSqlSafe(lock)).await.unwrap();
        let waiting = async |steps: u32| {
            let sessions = "pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'";
            db.until(&format!("(select count(*) from {sessions}) = {steps}")).await;
        };
        tokio::join!(run(first), async {
            waiting(1).await;
            tokio::join!(run(second), async {
                waiting(2).await;
                gate.rollback().await.unwrap();
            });
        });
        let woken = node.claim(9).await;
        assert_eq!(
            (bodies(&woken), rig.shelf(Shelf::Timers).await),
            (vec!["early".into(); others + 1], vec![])
        );
        for message in &woken {
            node.end(message, Outcome::Done).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_claim_wakes_a_message_whose_parking_it_overlapped() {
    overlap(true).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_message_is_not_left_parked_by_a_claim_that_it_overlapped() {
    overlap(false).await;
}
