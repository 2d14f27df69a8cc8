//! The stores: their contract, and how databases fail.

mod contract;
