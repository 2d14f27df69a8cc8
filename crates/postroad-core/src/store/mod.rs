//! The contract between the engine and a store.
//!
//! A store speaks in batches and holds no policy. Every call is atomic, has a deadline, and may be repeated
//! after its answer was lost. Only the store's clock decides what is due.

mod agents;
mod census;
mod cluster;
mod events;
mod examination;
mod groups;
mod inspection;
mod instances;
mod keys;
mod messages;
mod permits;
mod reading;
mod records;
mod tenants;
mod tracking;
mod upkeep;

use std::sync::Arc;

pub use agents::*;
pub use census::*;
pub use cluster::*;
pub use events::*;
pub use examination::*;
pub use groups::*;
pub use inspection::*;
pub use instances::*;
pub use keys::*;
pub use messages::*;
pub use permits::*;
pub use reading::*;
pub use records::*;
pub use tenants::*;
pub use tracking::*;
pub use upkeep::*;

macro_rules! store {
    ($($part:ident)*) => {
        pub trait Store: $($part +)* std::fmt::Debug {}

        impl<S: $($part +)* std::fmt::Debug> Store for S {}
    };
}

store! { Messages Reading Cluster Agents Inspection Instances Tenants Upkeep Census Examination Records Permits Groups Tracking Events KeyTables }

pub type SharedStore = Arc<dyn Store>;
