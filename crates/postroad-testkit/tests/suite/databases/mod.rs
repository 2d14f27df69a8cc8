//! The stores: their contract, and how databases fail.
