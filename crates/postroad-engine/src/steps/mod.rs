//! A step: a message comes in, a handler runs, and its effects commit together or not at all.

mod delivery;
mod ending;
mod execute;
mod failure;
mod handler;
mod notes;
mod output;
mod policy;
mod step;

pub use delivery::Delivery;
pub(crate) use ending::{Heard, Obstacle, Subject, conclude};
pub(crate) use execute::{CONFLICT_RERUNS, Executed, check_sends, execute, panic_text};
pub(crate) use failure::Class;
pub use failure::{Classify, Failure, Result};
pub(crate) use handler::{Call, DynMiddleware, answer, decode, erase, subject_of};
pub use handler::{Handler, Input, Method, Middleware, Next};
pub(crate) use output::Output;
pub use policy::{OnDeadLetter, Policy};
pub use step::Step;
pub(crate) use step::connection_of;
