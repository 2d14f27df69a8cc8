//! The governor.

mod backlogs;
mod databases;
mod failures;
mod limits;
