//! `postroad sagas` and `postroad workflows`: the same commands, on two kinds of instance.
//!
//! They only read instances. To change one they send it a message, so that the change is a step like any other.

pub(super) mod ask;
pub(super) mod find;
pub(super) mod list;
mod show;
mod signal;
mod summary;

use postroad_core::store::{InstanceKind, Record, Status};
use postroad_engine::{Bus, InstanceReport};

use self::ask::{ask, check_status, is_damaged};
use self::find::{Target, named};
use super::console::{Console, Result};

#[derive(Debug, clap::Subcommand)]
pub(super) enum Instances {
    /// List instances: the live ones, unless you ask for others
    List(list::List),
    /// Show an instance's state, correlations, timers, calls and history, and what it is waiting for
    Show(show::Show),
    /// Ask an instance to stop, and to undo its calls
    Cancel {
        #[command(flatten)]
        target: Target,
        /// Why, for its history
        #[arg(long, value_name = "TEXT", default_value = "an operator asked for it")]
        reason: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Ask an instance that is parked, or whose undo has failed, to try again
    Resume(Target),
    /// End an instance that cannot finish compensating, or is damaged, without its remaining undos
    Abandon {
        #[command(flatten)]
        target: Target,
        /// Why, for its history
        #[arg(long, value_name = "TEXT", default_value = "an operator asked for it")]
        reason: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Debug, clap::Subcommand)]
pub(super) enum Workflows {
    #[command(flatten)]
    Instances(Instances),
    /// Send a message to an instance
    Signal(signal::Signal),
}

impl Instances {
    pub(super) async fn run(self, kind: InstanceKind, console: &Console, bus: &Bus) -> Result {
        let store = &**bus.store();
        match self {
            Self::List(list) => list.run(kind, console, store).await,
            Self::Show(show) => show.run(kind, console, store).await,
            Self::Cancel { target, reason, yes } => {
                let record = target.find(kind, store).await?;
                check_status(&record, "cancel", [Status::Running, Status::Parked])?;
                console.confirm(format!("cancel {}{}", named(&record), undoing(&record)), yes).await?;
                let message = InstanceReport::cancellation(&record, reason);
                ask(console, bus, &record, "cancel", &named(&record), message).await
            }
            Self::Resume(target) => {
                let record = target.find(kind, store).await?;
                check_status(&record, "resume", [Status::Parked, Status::Failed])?;
                ask(console, bus, &record, "resume", &named(&record), InstanceReport::resumption(&record))
                    .await
            }
            Self::Abandon { target, reason, yes } => {
                let record = target.find(kind, store).await?;
                if !is_damaged(&record) {
                    check_status(&record, "abandon", [Status::Compensating, Status::Failed])?;
                }
                console.confirm(format!("abandon {} with its undos not run", named(&record)), yes).await?;
                let message = InstanceReport::abandonment(&record, reason);
                ask(console, bus, &record, "abandon", &named(&record), message).await
            }
        }
    }
}

impl Workflows {
    pub(super) async fn run(self, console: &Console, bus: &Bus) -> Result {
        match self {
            Self::Instances(command) => command.run(InstanceKind::Workflow, console, bus).await,
            Self::Signal(signal) => signal.run(console, bus).await,
        }
    }
}

/// What a cancellation would set off, for the question that comes before it.
fn undoing(record: &Record) -> String {
    let Ok(report) = InstanceReport::of(record) else { return String::new() };
    let past = if report.is_past_no_return() { " (it is past a point of no return)" } else { "" };
    match report.undos().len() {
        0 => past.into(),
        undos => format!("{past} and run its {}", super::text::counted(undos as u64, "undo")),
    }
}
