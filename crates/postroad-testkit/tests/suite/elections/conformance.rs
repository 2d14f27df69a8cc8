//! The rules of an election, in memory and on every server.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join_all;
use postroad::faults;
use postroad_elections::{Candidate, Election};

use super::rig::{Rig, TIMEOUT, claim, lost, pass, unavailable, won};

macro_rules! everywhere {
    ($($test:ident)*) => {$(
        mod $test {
            use postroad_testkit::servers::ElectionKind;

            use super::Rig;

            everywhere!(@each $test:
                memory Some(Rig::memory()),
                redis Rig::on(ElectionKind::Redis),
                kubernetes Rig::on(ElectionKind::Kubernetes),
                consul Rig::on(ElectionKind::Consul),
                mongodb Rig::on(ElectionKind::MongoDb)
            );
        }
    )*};
    (@each $test:ident: $($name:ident $rig:expr),*) => {$(
        #[tokio::test]
        async fn $name() {
            let Some(rig) = $rig else { return };
            super::$test(rig).await;
        }
    )*};
}

everywhere! {
    one_racer_wins_a_new_a_free_and_an_expired_election
    a_renewal_keeps_the_token_and_starts_the_timeout_again
    a_term_is_taken_only_after_its_holders_timeout
    resigning_frees_only_our_own_term_and_keeps_the_token
    a_cancelled_claim_costs_neither_the_term_nor_a_token
    a_wiped_record_elects_nobody_until_it_is_raised
    a_record_below_the_token_seen_is_not_renewed
    raising_ends_the_term_but_keeps_others_out_for_its_timeout
    running_out_of_tokens_elects_nobody
    a_damaged_record_elects_nobody_and_is_left_alone
    every_app_name_has_an_election_of_its_own
}

async fn one_racer_wins_a_new_a_free_and_an_expired_election(rig: Rig) {
    let race = async |racers: &mut [Candidate], token| {
        let tallies = join_all(racers.iter_mut().map(claim)).await;
        let winner = tallies.iter().position(|tally| *tally == won(token)).unwrap();
        assert_eq!(tallies.iter().filter(|tally| **tally == lost(token)).count(), tallies.len() - 1);
        winner
    };
    let mut racers = Vec::from(rig.candidates::<6>());
    let winner = race(&mut racers, 1).await;
    racers[winner].resign().await.unwrap();
    let winner = race(&mut racers, 2).await;
    racers.remove(winner);
    pass(TIMEOUT).await;
    race(&mut racers, 3).await;
}

async fn a_renewal_keeps_the_token_and_starts_the_timeout_again(rig: Rig) {
    let [mut a, mut b] = rig.candidates();
    for _ in 0..3 {
        assert_eq!(a.claim(0).await.unwrap(), won(1));
        assert_eq!(b.claim(1).await.unwrap(), lost(1));
        pass(TIMEOUT).await;
    }
}

async fn a_term_is_taken_only_after_its_holders_timeout(rig: Rig) {
    let [mut a, mut late] = rig.candidates();
    let mut hasty = rig.election().candidate("hasty", TIMEOUT / 100);
    assert_eq!(claim(&mut a).await, won(1));
    assert_eq!(claim(&mut hasty).await, lost(1));
    pass(TIMEOUT / 10 * 9).await;
    assert_eq!(claim(&mut hasty).await, lost(1));
    pass(TIMEOUT / 10).await;
    // Only time that it has watched counts for a candidate.
    assert_eq!(claim(&mut late).await, lost(1));
    assert_eq!(claim(&mut hasty).await, won(2));
    assert_eq!(claim(&mut a).await, lost(2));
    pass(TIMEOUT / 100).await;
    assert_eq!(claim(&mut a).await, won(3));
}

async fn resigning_frees_only_our_own_term_and_keeps_the_token(rig: Rig) {
    let [mut a, mut b] = rig.candidates();
    a.resign().await.unwrap();
    for token in [1, 3] {
        assert_eq!(claim(&mut a).await, won(token));
        b.resign().await.unwrap();
        assert_eq!(claim(&mut b).await, lost(token));
        a.resign().await.unwrap();
        assert_eq!(claim(&mut b).await, won(token + 1));
        b.resign().await.unwrap();
    }
    assert_eq!(claim(&mut b).await, won(5));
}

async fn a_cancelled_claim_costs_neither_the_term_nor_a_token(rig: Rig) {
    let [mut a] = rig.candidates();
    // Cancels at each point at which a claim waits, until there is none left.
    for token in 1.. {
        let (mut round, mut polls) = (Box::pin(a.claim(0)), 0);
        let has_ended = poll_fn(|context| {
            polls += 1;
            if polls > token { Poll::Ready(false) } else { round.as_mut().poll(context).map(|_| true) }
        })
        .await;
        drop(round);
        assert_eq!(claim(&mut a).await, won(token));
        a.resign().await.unwrap();
        if has_ended {
            break;
        }
    }
}

async fn a_wiped_record_elects_nobody_until_it_is_raised(rig: Rig) {
    let [mut a, mut b] = rig.candidates();
    assert_eq!(claim(&mut a).await, won(1));
    rig.overwrite(None);
    for _ in 0..2 {
        assert_eq!(a.claim(1).await.unwrap(), lost(0));
        assert_eq!(b.claim(1).await.unwrap(), lost(0));
        pass(TIMEOUT).await;
    }
    assert_eq!(rig.election().raise(1).await.unwrap(), (0, 1));
    assert_eq!(b.claim(1).await.unwrap(), won(2));
    assert_eq!(a.claim(1).await.unwrap(), lost(2));
}

async fn a_record_below_the_token_seen_is_not_renewed(rig: Rig) {
    let [mut a] = rig.candidates();
    assert_eq!(claim(&mut a).await, won(1));
    assert_eq!(a.claim(1).await.unwrap(), won(1));
    assert_eq!(a.claim(2).await.unwrap(), lost(1));
}

async fn raising_ends_the_term_but_keeps_others_out_for_its_timeout(rig: Rig) {
    let ([mut a, mut b], election) = (rig.candidates(), rig.election());
    assert_eq!(claim(&mut a).await, won(1));
    assert_eq!(election.raise(40).await.unwrap(), (1, 40));
    assert_eq!(claim(&mut b).await, lost(40));
    assert_eq!(claim(&mut a).await, won(41));
    assert_eq!(election.raise(-7).await.unwrap(), (41, 41));
    assert_eq!(claim(&mut a).await, won(42));
    assert_eq!(election.raise(50).await.unwrap(), (42, 50));
    assert_eq!(claim(&mut b).await, lost(50));
    pass(TIMEOUT).await;
    assert_eq!(claim(&mut b).await, won(51));
}

async fn running_out_of_tokens_elects_nobody(rig: Rig) {
    let ([mut a, mut b], election) = (rig.candidates(), rig.election());
    election.raise(i64::MAX - 2).await.unwrap();
    for _ in 0..2 {
        assert_eq!(claim(&mut a).await, won(i64::MAX - 1));
    }
    a.resign().await.unwrap();
    assert!(a.claim(0).await.unwrap_err().is(faults::TOKENS_EXHAUSTED));
    assert_eq!(election.raise(i64::MAX).await.unwrap(), (i64::MAX - 1, i64::MAX));
    assert!(b.claim(0).await.unwrap_err().is(faults::TOKENS_EXHAUSTED));
}

async fn a_damaged_record_elects_nobody_and_is_left_alone(rig: Rig) {
    let [mut a] = rig.candidates();
    assert_eq!(claim(&mut a).await, won(1));
    for damage in [
        "",
        "{",
        r#"{"token":1,"stamp":1}"#,
        r#"{"token":-1,"term":null,"stamp":1}"#,
        r#"{"token":9223372036854775808,"term":null,"stamp":1}"#,
    ] {
        rig.overwrite(Some(damage));
        assert!(unavailable(rig.election().raise(5).await).contains("damaged"), "{damage}");
        assert!(unavailable(a.claim(0).await).contains("damaged"), "{damage}");
    }
    rig.overwrite(None);
    rig.election().raise(1).await.unwrap();
    assert_eq!(a.claim(1).await.unwrap(), won(2));
}

async fn every_app_name_has_an_election_of_its_own(rig: Rig) {
    let long = ["x".repeat(2000), "x".repeat(2001), format!("{}-y", "x".repeat(39))];
    let odd =
        ["", "-", "..", "a-b", "a--b", "a-b-", "A-b", "a_b", "a/../b?c#d%", "$ne {\"} \0\r\n", "заказы"];
    for app in odd.into_iter().chain(long.iter().map(String::as_str)) {
        let mut candidate = Election::open(&rig.url, app).unwrap().candidate(app, Duration::MAX);
        assert_eq!(claim(&mut candidate).await, won(1), "{app}");
        assert_eq!(claim(&mut candidate).await, won(1), "{app}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_never_rounded_down() {
    let rig = Rig::memory();
    let ([mut b], mut a) = (rig.candidates(), rig.election().candidate("a", Duration::from_micros(1500)));
    assert_eq!(claim(&mut a).await, won(1));
    for tally in [lost(1), lost(1), won(2)] {
        assert_eq!(claim(&mut b).await, tally);
        tokio::time::advance(Duration::from_millis(1)).await;
    }
}

/// Also proves that the calls can move between threads.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn threads_never_win_the_same_token() {
    let tasks = Rig::memory().candidates::<4>().map(|mut candidate| {
        tokio::spawn(async move {
            let mut tokens = Vec::new();
            for _ in 0..2000 {
                // A thread may lose so many swaps in a row that its call fails.
                tokens
                    .extend(candidate.claim(0).await.ok().filter(|tally| tally.won).map(|tally| tally.token));
                while candidate.resign().await.is_err() {}
            }
            tokens
        })
    });
    let tokens: Vec<_> = join_all(tasks).await.into_iter().flat_map(Result::unwrap).collect();
    assert_eq!(tokens.iter().collect::<BTreeSet<_>>().len(), tokens.len());
}
