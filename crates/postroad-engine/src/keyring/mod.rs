//! Encryption as the engine sees it: protected fields, where texts are sealed and their keys fetched, and erasure.

mod erasure;
mod handle;
mod protected;
mod sealing;
mod sources;
mod sweeping;
mod tending;
mod witnesses;

use std::sync::Arc;

pub use erasure::{Erasure, SubjectHandle};
pub use handle::{KeyStatus, KeyringHandle};
use postroad_core::store::{SharedStore, StoreKind};
use postroad_core::{BoxError, Error, Fault, Monitor, faults};
use postroad_keyring::{KeyStore, Keyring, Vault};
use postroad_stores::StoreOptions;
pub use protected::Protected;
pub(crate) use sealing::Drafts;
pub(crate) use sources::{Made, note_sources};
pub(crate) use tending::tend;

/// The faults of a value that cannot be read. They keep their names, whatever was reading it.
pub(crate) const UNREADABLE: [&Fault; 4] =
    [faults::KEYS_UNAVAILABLE, faults::UNDECRYPTABLE, faults::STILL_ENCRYPTED, faults::SUBJECT_ERASED];

pub(crate) fn vault(
    store: &SharedStore,
    options: &StoreOptions,
    monitor: &Monitor,
    is_test: bool,
) -> Arc<Vault> {
    let (keyring, apart) = options.keys();
    let is_passing = apart.is_none() && (is_test || store.kind() == StoreKind::Memory);
    let keyring =
        keyring.cloned().unwrap_or_else(if is_passing { Keyring::in_memory } else { Keyring::default });
    let source = match apart.map(|apart| (apart.clone().as_main(), monitor.clone())) {
        None => KeyStore::Main(store.clone()),
        Some(apart) => KeyStore::Apart(Box::new(move || {
            let (options, monitor) = apart.clone();
            Box::pin(async move { postroad_stores::open(&options, &monitor).await })
        })),
    };
    Vault::new(keyring, source, monitor)
}

/// The error of reading some text: with the keyring's fault if it has one, and otherwise with `fault`.
pub(crate) fn unreadable(fault: &'static Fault, what: impl std::fmt::Display, error: &BoxError) -> Error {
    match error.downcast_ref::<Error>().filter(|error| UNREADABLE.contains(&error.fault())) {
        Some(error) => error.fault().error(format!("{what}: {}", error.message())),
        None => fault.error(format!("{what}: {error}")),
    }
}
