//! The app that the nodes run. A transfer is a withdrawal, a saga that clears it, and a receipt.
//!
//! No handler guards against running twice or out of turn, so whatever Postroad lets through is in the books.

use std::sync::Arc;
use std::time::Duration;

use postroad_core::Correlation;
use postroad_engine::{App, Json, Message, Policy, Reply, Result, Saga, Step, Turn};
use serde::{Deserialize, Serialize};

use super::books::{Books, Leg};
use super::{DEADLINE, NODE_TIMEOUT};

const TRANSFER: Correlation<u64> = Correlation::new("transfer");
const CLEARING: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Transfer {
    pub number: u64,
    pub from: u64,
    pub to: u64,
    pub cents: i64,
}

macro_rules! messages {
    ($($type:ident $name:literal $queue:expr, $key:expr;)*) => {$(
        #[derive(Serialize, Deserialize)]
        pub(super) struct $type(pub Transfer);

        impl Message for $type {
            const NAME: &str = $name;
            const QUEUE: Option<&str> = $queue;
            type Codec = Json;

            fn key(&self) -> Option<String> {
                let account: fn(&Transfer) -> Option<u64> = $key;
                account(&self.0).map(|account| account.to_string())
            }
        }
    )*};
}

messages! {
    Withdraw "withdraw" Some("accounts"), |transfer| Some(transfer.from);
    Deposit "deposit" Some("accounts"), |transfer| Some(transfer.to);
    Refund "refund" Some("accounts"), |transfer| Some(transfer.from);
    Withdrawn "withdrawn" None, |_| None;
    Cleared "cleared" None, |_| None;
    Close "close" Some("receipts"), |_| None;
    Receipt "receipt" Some("receipts"), |_| None;
}

async fn withdraw(books: &Books, Withdraw(transfer): Withdraw, step: &mut Step) -> Result {
    step.publish(Withdrawn(transfer));
    books.enter(step, transfer.number, Leg::Out, Some(transfer.from), -transfer.cents).await
}

/// Every eighth account refuses money, in a step that opens no transaction.
async fn deposit(books: &Books, Deposit(transfer): Deposit, step: &mut Step) -> Result<bool> {
    if transfer.to % 8 == 7 {
        return Ok(false);
    }
    books.enter(step, transfer.number, Leg::In, Some(transfer.to), transfer.cents).await.map(|()| true)
}

async fn refund(books: &Books, Refund(transfer): Refund, step: &mut Step) -> Result {
    books.enter(step, transfer.number, Leg::In, Some(transfer.from), transfer.cents).await
}

/// It opens no transaction, and so commits in a group.
async fn close(Close(transfer): Close, step: &mut Step) -> Result {
    step.send(Receipt(transfer));
    Ok(())
}

async fn receipt(books: &Books, Receipt(transfer): Receipt, step: &mut Step) -> Result {
    books.enter(step, transfer.number, Leg::Receipt, None, 0).await
}

fn clearing() -> Saga<Transfer> {
    fn end(transfer: &Transfer, turn: &mut Turn) {
        turn.send(Close(*transfer));
        turn.complete();
    }
    let begin = |state: &mut Transfer, Withdrawn(transfer), turn: &mut Turn| {
        *state = transfer;
        turn.set_timer("clearing", CLEARING, Cleared(transfer));
        Ok(())
    };
    Saga::new("transfer")
        .start(begin, |withdrawn, _| TRANSFER.of(withdrawn.0.number))
        .on_own(|_, Cleared(transfer), turn| {
            turn.call(Deposit(transfer));
            Ok(())
        })
        .on_own(|transfer, is_taken: Reply<Deposit, bool>, turn| {
            if is_taken.value {
                end(transfer, turn)
            } else {
                _ = turn.call(Refund(*transfer))
            }
            Ok(())
        })
        .on_own(|transfer, _: Reply<Refund, ()>, turn| {
            end(transfer, turn);
            Ok(())
        })
}

pub(super) fn app(books: &Arc<Books>) -> App {
    // A full disk fails a handler for as long as it lasts.
    let policy = Policy::new().attempts(1_000).backoff(CLEARING, NODE_TIMEOUT).timeout(DEADLINE * 2);
    App::new("verify")
        .heartbeat(NODE_TIMEOUT / 5, NODE_TIMEOUT)
        .default_policy(policy)
        .handle_with(books.clone(), withdraw)
        .handle_with(books.clone(), deposit)
        .handle_with(books.clone(), refund)
        .handle(close)
        .handle_with(books.clone(), receipt)
        .saga(clearing())
}
