//! Reads the files that `postroad send` takes: JSON Lines, a JSON array or CSV.
//!
//! Reading streams, and holds one record and one chunk of text at a time. What a file leaves open
//! (encoding, separator, header, decimal mark, date order) is settled from evidence in it or by an
//! option. Evidence against an earlier choice is an error, so an error can follow good records: a
//! caller must not act on any record before it has seen the last.

mod cells;
mod json;
mod layout;
mod options;
mod rows;
mod table;
#[cfg(test)]
mod tests;
mod text;

use std::{fmt, io::Read};

pub(crate) use options::{Format, Options};
use text::Text;

const MAX_RECORD: usize = 16 << 20;
const MAX_DEPTH: usize = 127;

/// One message's worth of a file.
#[derive(Debug)]
pub(crate) struct Record {
    /// Where the record starts, counting from 1.
    pub(crate) line: u64,
    /// One JSON value.
    pub(crate) body: Vec<u8>,
    pub(crate) key: Option<String>,
    pub(crate) id: Option<String>,
    pub(crate) subject: Option<String>,
}

/// Why a file cannot be read: the line, the cause and the way out.
#[derive(Debug)]
pub(crate) struct InputError {
    line: u64,
    problem: String,
}

impl InputError {
    fn new(line: u64, problem: impl Into<String>) -> Self {
        Self { line, problem: problem.into() }
    }

    fn too_large(line: u64) -> Self {
        Self::new(
            line,
            "the record is over 16 MiB; look for an unclosed quote or bracket, or make it smaller",
        )
    }
}

impl fmt::Display for InputError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.problem)
    }
}

impl std::error::Error for InputError {}

/// The records of a file, in order. Ends after the first error.
pub(crate) struct Records(State);

enum State {
    Table(Box<table::Table>),
    Json(Box<json::Values>),
    Ended,
}

/// Starts reading `source`. This call and the iterator block on it.
pub(crate) fn records(source: Box<dyn Read + Send>, options: &Options) -> Result<Records, InputError> {
    let mut text = Text::open(source, options.encoding)?;
    if text.is_blank() {
        return Ok(Records(State::Ended));
    }
    Ok(Records(match options.format.unwrap_or_else(|| detect(text.sample())) {
        Format::Csv => State::Table(Box::new(table::Table::open(text, options)?)),
        format => State::Json(Box::new(json::Values::open(text, format, options)?)),
    }))
}

fn detect(sample: &str) -> Format {
    // JSON under a comment or a code fence is broken JSON, and must not pass for a table with a title.
    let is_remark = |line: &str| ["#", "//", "/*", "```"].iter().any(|mark| line.starts_with(mark));
    let first = sample.split(['\n', '\r']).map(str::trim).find(|line| !line.is_empty() && !is_remark(line));
    match first.and_then(|line| line.bytes().next()) {
        Some(b'{') => Format::Jsonl,
        Some(b'[') => Format::Json,
        _ => Format::Csv,
    }
}

impl Iterator for Records {
    type Item = Result<Record, InputError>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = match &mut self.0 {
            State::Table(table) => table.read(),
            State::Json(values) => values.read(),
            State::Ended => Ok(None),
        };
        if !matches!(next, Ok(Some(_))) {
            self.0 = State::Ended;
        }
        next.transpose()
    }
}

/// A value from the file as an error shows it: short, and with control characters escaped.
fn shown(value: &str) -> String {
    match value.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &value[..end]),
        None => format!("{value:?}"),
    }
}
