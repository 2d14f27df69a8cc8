//! The saga `case`: it counts a case's activities, and ends when there has been none for 30 days.

use std::time::Duration;

use postroad::{Correlation, Message, Result, Saga, Turn};
use serde::{Deserialize, Serialize};

use crate::ActivityLogged;

const CASE: Correlation<String> = Correlation::new("case");
const INACTIVITY: Duration = Duration::from_secs(30 * 86_400);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "case-went-quiet")]
struct WentQuiet;

#[derive(Default, Serialize, Deserialize)]
pub struct Case {
    activities: u64,
}

impl Case {
    fn logged(&mut self, _: ActivityLogged, turn: &mut Turn) -> Result {
        self.activities += 1;
        // It supersedes the timer of the same name that the last activity set.
        turn.set_timer("inactivity", INACTIVITY, WentQuiet);
        Ok(())
    }

    fn went_quiet(&mut self, _: WentQuiet, turn: &mut Turn) -> Result {
        turn.complete();
        Ok(())
    }
}

pub fn saga() -> Saga<Case> {
    Saga::new("case").start(Case::logged, |event, _| CASE.of(&event.case)).on_own(Case::went_quiet)
}
