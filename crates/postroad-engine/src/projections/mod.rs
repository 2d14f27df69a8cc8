//! What follows the log: projections, views and readers; and materialized views and captures, which share their record.
//!
//! Each has a record and a checkpoint for each shard. Its agent applies a batch of events and moves the checkpoint
//! in one transaction, under a shared lock. Whoever changes the record takes that lock alone.

mod batch;
mod builders;
mod definition;
mod erased;
mod fold;
mod handle;
mod handler;
pub(crate) mod inline;
mod lane;
mod passed;
mod rebuild;
mod records;
mod refresh;
mod running;
mod status;
mod steering;
mod tap;
mod view;
mod worker;

pub use builders::{Materialized, Projection, Reader};
pub(crate) use definition::Definition;
pub(crate) use erased::{drop_documents, fence_views};
pub use fold::Fold;
pub use handle::ProjectionHandle;
pub use handler::{AnyEvent, EventHandler, EventInput, EventMethod, Refresher};
pub use passed::PassedEvent;
pub(crate) use running::{AGENT, agents, declare_all, drive, run, until_idle};
pub(crate) use status::statuses;
pub use status::{ProjectionState, ProjectionStatus, RebuildStatus};
pub use tap::Tap;
pub use view::View;
