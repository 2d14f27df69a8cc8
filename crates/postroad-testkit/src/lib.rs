//! What Postroad's tests stand on: throwaway servers and stores, the conformance suite, and the simulator.

pub mod conformance;
pub mod servers;
pub mod simulation;
mod stores;
mod waiting;

pub use stores::{Kind, TestStore};
pub use waiting::{eventually, patiently};
