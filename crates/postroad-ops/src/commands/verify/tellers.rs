//! The senders. Each orders transfers from accounts of its own, in transactions of its own, one after the other.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::try_join_all;
use postroad_core::NodeId;
use postroad_core::store::StoreKind;
use postroad_engine::{Bus, Outgoing};
use tokio::time::sleep;

use super::bank::{Transfer, Withdraw};
use super::books::Books;
use super::{DEADLINE, Result, Run, insist};

const TELLERS: u64 = 4;
const ACCOUNTS: u64 = 32;
/// The longest rest between two transfers of a teller.
const REST: Duration = Duration::from_millis(60);
/// How late a commit may be.
const LATE: Duration = Duration::from_millis(300);

pub(super) async fn work(run: &Run, books: &Books, bus: &Bus) -> Result {
    try_join_all((0..TELLERS).map(|teller| serve(run, books, bus, teller))).await.map(drop)
}

async fn serve(run: &Run, books: &Books, bus: &Bus, teller: u64) -> Result {
    let mut number = teller;
    while run.ending.run_until_cancelled(sleep(run.up_to(REST))).await.is_some() {
        if run.is_crowded.load(Relaxed) {
            continue;
        }
        number += TELLERS;
        let from = teller + TELLERS * run.entropy.below(ACCOUNTS / TELLERS);
        let transfer = Transfer {
            number,
            from,
            to: run.entropy.below(ACCOUNTS),
            cents: 1 + run.entropy.below(10_000) as i64,
        };
        // Some are rolled back, and some are sent again although they were confirmed.
        let commits: &[bool] = match run.entropy.below(12) {
            0 => &[false],
            1 => &[true, true],
            _ => &[true],
        };
        for commits in commits {
            insist(DEADLINE * 2, || order(run, books, bus, transfer, *commits)).await?;
        }
        run.confirmed.fetch_add(commits[0].into(), Relaxed);
    }
    Ok(())
}

async fn order(run: &Run, books: &Books, bus: &Bus, transfer: Transfer, commits: bool) -> Result {
    let mut transaction = bus.store().begin().await?;
    books.order(transaction.connection(), transfer.number).await?;
    let withdrawal = Outgoing::new(&Withdraw(transfer)).id(transfer.number.to_string());
    bus.within_any(transaction.connection()).send(withdrawal).await?;
    // On SQLite nothing could overtake it.
    if run.entropy.below(8) == 0 && bus.store().kind() != StoreKind::Sqlite {
        sleep(run.up_to(LATE)).await;
    }
    if commits {
        transaction.commit(NodeId(0), &[]).await.map(drop)?
    } else {
        transaction.rollback().await?
    }
    Ok(())
}
