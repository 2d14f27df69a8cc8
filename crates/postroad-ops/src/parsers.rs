//! The parsers of the commands by themselves, for a fuzzer.

use std::io::Cursor;

use clap::Parser;

use crate::commands::serve::Config;
use crate::input::{Options, records};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: Options,
}

/// The bodies that `postroad send` finds in a file, up to its first error.
pub fn file(flags: &str, file: &[u8]) -> Vec<Vec<u8>> {
    let flags = Flags::try_parse_from(["send"].into_iter().chain(flags.split_whitespace())).ok();
    let records = flags.and_then(|flags| records(Box::new(Cursor::new(file.to_vec())), &flags.options).ok());
    records.into_iter().flatten().flatten().map(|record| record.body).collect()
}

/// What `postroad serve --check` makes of a file.
pub fn configuration(file: &[u8]) -> Result<(), String> {
    let config = Config::parse(file.into())?;
    let store = config.store.as_deref().unwrap_or("memory://").into();
    config.app(&store)?.0.validate().map_err(|error| format!("{store}: {error}"))
}
