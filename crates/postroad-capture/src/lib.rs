//! Change capture.
