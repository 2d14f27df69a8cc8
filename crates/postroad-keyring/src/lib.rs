//! Encryption, the keys that it uses, and the providers that guard those.
//!
//! A provider's *root key* wraps the *keys* of a store's ring, the current one of those wraps each subject's *data
//! key*, and that encrypts the subject's values. So rotation rewrites no data, and erasure destroys one row.
//!
//! Serde cannot wait for a key. So a value is first written as a *draft*, under a key that never leaves its process,
//! and [`Keys::seal`] replaces the drafts in a text before that is stored. What is stored stays as it is when it is
//! read: its keys are fetched first, and serde finds them in the thread's [scope](Keys::enter). So no text that
//! Postroad handles, stores or logs ever holds plaintext.
//!
//! This crate is internal and has no stable API: depend on `postroad`.

mod cache;
mod cipher;
#[cfg(feature = "escrow")]
pub mod escrow;
mod file;
mod keyring;
mod keys;
#[cfg(feature = "aws-kms")]
mod kms;
mod ring;
mod rotation;
pub mod scope;
pub mod token;
mod vault;

pub use file::KeyFile;
pub use keyring::{KeyProvider, Keyring};
pub use keys::{Keys, misfit};
pub use ring::ProviderState;
pub use rotation::Reencrypted;
pub use vault::{KeyStore, Vault, Within};
