//! Every test that needs a store or a process, in one binary so that it links once.

mod agents;
mod commands;
mod databases;
mod elections;
mod engine;
mod instances;
mod log;
mod manual;
mod overload;
mod tenants;
