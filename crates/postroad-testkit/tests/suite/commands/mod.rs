//! The command line and the examples, as real processes.
