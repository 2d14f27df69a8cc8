//! Tenants, and the stores beside the main one.
//!
//! A message is written where its sender's transaction is. A node that reads one whose home is another store relays
//! it and does not run it. So no sender, and no stale register, can make a step open the wrong database.

mod directory;
mod nudges;
pub(crate) mod relay;
mod site;
mod tenant;
mod unsent;

pub(crate) use directory::{Directory, Opener, STORE_AGENT};
use postroad_core::{InstanceId, Meta, Notice};
pub(crate) use site::{LONGEST_REST, Role, Site};
pub use tenant::Tenant;
pub use unsent::Unsent;

/// The instance whose id says where a message belongs. A tenant's message leaves its tenant's store only for the
/// instance that caused it, or as a notice, which starts nothing.
pub(crate) fn destined_for(meta: &Meta, name: &str, tenant: Option<&str>) -> Option<InstanceId> {
    let id = meta.to.as_ref()?.instance()?;
    let caused = meta.instance.as_ref().is_some_and(|origin| origin.id == id);
    (tenant.is_none() || caused || name == Notice::NAME).then_some(id)
}
