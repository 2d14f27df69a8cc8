//! Elections outside the store: one suite for every server, and what is special to each.

mod conformance;
mod kubernetes;
mod leading;
mod outages;
mod rig;
mod urls;
