//! `postroad migrate`.

use postroad_core::store::{Store, StoreKind};
use postroad_core::{Monitor, faults};
use postroad_stores::{StoreOptions, connect};
use serde_json::json;

use super::console::{Console, Result, Stop, print, print_json, say};

#[derive(Debug, clap::Args)]
pub(super) struct Migrate {
    /// Change nothing, and fail if migrations are pending
    #[arg(long, conflicts_with_all = ["print", "to"])]
    check: bool,
    /// Change nothing, and print the SQL of the pending migrations
    #[arg(long, conflicts_with = "to")]
    print: bool,
    /// Go up or down to this version; 0 removes Postroad's tables, and every message with them
    #[arg(long, value_name = "VERSION", value_parser = clap::value_parser!(i64).range(0..))]
    to: Option<i64>,
    /// Do not ask before rolling back
    #[arg(long, short)]
    yes: bool,
}

impl Migrate {
    pub(super) async fn run(self, console: &Console) -> Result {
        let (only_reads, monitor) = (self.check || self.print, Monitor::default());
        let options = console.lasting_store()?.migrate(!only_reads && self.to != Some(0));
        let folder;
        let store = match connect(&options, &monitor).await {
            // A file that does not exist lacks what an empty one lacks, and must not be created by a look.
            Err(error)
                if only_reads && error.is(faults::NOT_FOUND) && options.kind()? == StoreKind::Sqlite =>
            {
                folder = tempfile::tempdir()
                    .map_err(|error| Stop::Failed(format!("cannot make a temporary folder: {error}")))?;
                let empty =
                    StoreOptions::new(format!("sqlite://{}", folder.path().join("empty.db").display()));
                connect(&empty, &monitor).await?
            }
            store => store?,
        };
        let result = match (self.check, self.print) {
            (true, _) => check(console, &*store).await,
            (_, true) => print_script(console, &*store).await,
            _ => self.apply(console, &*store).await,
        };
        store.close().await;
        result
    }

    async fn apply(&self, console: &Console, store: &dyn Store) -> Result {
        if let Some(to) = self.to {
            let version = match store.pending_migrations().await?.first() {
                Some(next) => next - 1,
                // With nothing pending this changes nothing, and tells the version.
                None => store.migrate(None).await?.0,
            };
            if to < version {
                let lost = if to == 0 { "every message" } else { "what only later versions hold" };
                console
                    .confirm(format!("roll back from version {version} to {to} and lose {lost}"), self.yes)
                    .await?;
            }
        }
        let (from, to) = store.migrate(self.to).await?;
        let sentence = match from == to {
            true => format!("the schema is already at version {to}"),
            false => format!("migrated from version {from} to {to}"),
        };
        console.done(sentence, json!({ "from": from, "to": to }))
    }
}

async fn check(console: &Console, store: &dyn Store) -> Result {
    let pending = store.pending_migrations().await?;
    // A closed pipe must not turn the verdict into success.
    let printed = if console.json { print_json(&json!({ "pending": pending })) } else { Ok(()) };
    if !pending.is_empty() {
        let message = format!("{} lacks migrations {pending:?}: run `postroad migrate`", console.store);
        return Err(faults::MIGRATIONS_PENDING.error(message).into());
    }
    say(format!("{} is up to date", console.store));
    printed
}

async fn print_script(console: &Console, store: &dyn Store) -> Result {
    let sql = store.migration_script().await?;
    if console.json {
        print_json(&json!({ "sql": sql }))
    } else if sql.is_empty() {
        say(format!("{} is up to date", console.store));
        Ok(())
    } else {
        print(sql.trim_end())
    }
}
