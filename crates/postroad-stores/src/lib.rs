//! The stores that implement Postroad's contract: memory, SQLite and PostgreSQL.
//!
//! This crate is internal and has no stable API: depend on `postroad`.

mod copies;
mod errors;
pub mod memory;
mod options;
#[cfg(feature = "postgres")]
mod postgres;
mod removals;
mod scratch;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod sql;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::sync::Arc;

pub use errors::classify;
pub use options::StoreOptions;
use postroad_core::store::{SharedStore, StoreKind};
use postroad_core::{Monitor, Result, faults};
pub use scratch::Scratch;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub use sql::Migration;

/// Opens a store that is ready for use, migrating it if the options allow.
pub async fn open(options: &StoreOptions, monitor: &Monitor) -> Result<SharedStore> {
    let store = connect(options, monitor).await?;
    let ready = async {
        let pending = store.pending_migrations().await?;
        if pending.is_empty() {
            Ok(())
        } else if options.migrate {
            store.migrate(None).await.map(drop)
        } else {
            let message = format!("{options} lacks migrations {pending:?}: run `postroad migrate`");
            Err(faults::MIGRATIONS_PENDING.error(message))
        }
    };
    if let Err(error) = ready.await {
        store.close().await;
        return Err(error);
    }
    Ok(store)
}

/// Connects to a store, whatever its schema. It is created only if the options allow migrating.
#[cfg_attr(not(any(feature = "sqlite", feature = "postgres")), expect(unused_variables))]
pub async fn connect(options: &StoreOptions, monitor: &Monitor) -> Result<SharedStore> {
    match options.kind()? {
        StoreKind::Memory => Ok(Arc::new(memory::Memory::open(options)?)),
        #[cfg(feature = "sqlite")]
        StoreKind::Sqlite => Ok(sql::SqlStore::new(sqlite::Sqlite::open(options).await?, options, monitor)),
        #[cfg(feature = "postgres")]
        StoreKind::Postgres => {
            Ok(sql::SqlStore::new(postgres::Postgres::open(options, monitor).await?, options, monitor))
        }
        #[cfg(not(all(feature = "sqlite", feature = "postgres")))]
        kind => {
            let feature = format!("{kind:?}").to_lowercase();
            Err(options
                .unusable(format!("this build lacks that store: turn on postroad's feature `{feature}`")))
        }
    }
}
