//! Leaders, agents and leases. What depends on how long things take runs on virtual time.

mod capacity;
mod chaos;
pub mod crew;
mod fencing;
mod leading;
mod leases;
mod placing;
mod restores;
mod running;
