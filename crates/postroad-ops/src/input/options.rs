//! What the user can say about a file. Each ambiguity that the reader refuses has its way out here.

use std::str::FromStr;

use encoding_rs::Encoding;

// No doc comment: clap would make it the description of the command that flattens this.
#[derive(Debug, Default, Clone, clap::Args)]
#[group(skip)]
pub(crate) struct Options {
    /// csv, jsonl (one value a line) or json (one array) [default: detected from the content]
    #[arg(long)]
    pub(crate) format: Option<Format>,
    /// Field or column that holds each message's key; messages with one key are handled in order
    #[arg(long, value_name = "NAME")]
    pub(crate) key_field: Option<String>,
    /// Field or column that holds each message's id; an id that was already seen is a duplicate
    #[arg(long, value_name = "NAME")]
    pub(crate) id_field: Option<String>,
    /// Field or column that holds each message's subject, under whose key its whole body is then encrypted
    #[arg(long, value_name = "NAME")]
    pub(crate) subject_field: Option<String>,
    /// Read a CSV column as number, bool, time or json instead of text; repeat for more columns
    #[arg(long = "column", value_name = "NAME:TYPE")]
    pub(crate) columns: Vec<Column>,
    /// Use CSV header names as they are, instead of trimmed and lower-cased with _ for spaces
    #[arg(long)]
    pub(crate) keep_headers: bool,
    /// Also send CSV rows that look like units, totals or a repeated header
    #[arg(long)]
    pub(crate) keep_rows: bool,
    /// Text encoding, such as windows-1250 or shift_jis [default: UTF-8, UTF-16 or Windows-1252]
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    pub(crate) encoding: Option<&'static Encoding>,
    /// CSV separator: one character, or tab [default: detected among , ; | and tab]
    #[arg(long, value_name = "CHAR", value_parser = separator)]
    pub(crate) separator: Option<u8>,
    /// Line of the CSV header, counting from 1; lines above it are skipped [default: detected]
    #[arg(long, value_name = "LINE", value_parser = clap::value_parser!(u64).range(1..))]
    pub(crate) header_line: Option<u64>,
    /// Decimal mark in number columns [default: detected]
    #[arg(long, value_name = "MARK")]
    pub(crate) decimal: Option<Decimal>,
    /// Order of dates like 01/02/2024 in time columns [default: detected]
    #[arg(long, value_name = "ORDER")]
    pub(crate) date_order: Option<DateOrder>,
    /// Offset of times that have none, such as Z or +01:00
    #[arg(long, value_name = "OFFSET", value_parser = utc_offset, allow_hyphen_values = true)]
    pub(crate) utc_offset: Option<String>,
}

impl Options {
    /// The field name that a header, or a name given in an option, stands for.
    pub(super) fn field_name(&self, header: &str) -> String {
        if self.keep_headers {
            return header.to_owned();
        }
        let name = header.split_whitespace().collect::<Vec<_>>().join("_");
        let has_hump =
            name.chars().zip(name.chars().skip(1)).any(|(a, b)| a.is_lowercase() && b.is_uppercase());
        if has_hump && !name.contains('_') { name } else { name.to_lowercase() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Csv,
    Jsonl,
    Json,
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "csv" | "tsv" => Ok(Self::Csv),
            "jsonl" | "ndjson" => Ok(Self::Jsonl),
            "json" => Ok(Self::Json),
            _ => Err(format!("expected csv, jsonl or json, got {text:?}")),
        }
    }
}

/// `NAME:TYPE`, the type of one CSV column.
#[derive(Debug, Clone)]
pub(crate) struct Column {
    pub(super) name: String,
    pub(super) kind: Kind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Kind {
    Text,
    Number,
    Bool,
    Time,
    Json,
}

impl FromStr for Column {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = || format!("expected NAME:number, bool, time, json or text, got {text:?}");
        let (name, kind) = text.rsplit_once(':').filter(|(name, _)| !name.is_empty()).ok_or_else(expected)?;
        let kind = clap::ValueEnum::from_str(kind.trim(), true).map_err(|_| expected())?;
        Ok(Self { name: name.to_owned(), kind })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Decimal {
    #[value(alias = ".")]
    Point,
    #[value(alias = ",")]
    Comma,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum DateOrder {
    DayFirst,
    MonthFirst,
}

fn encoding(label: &str) -> Result<&'static Encoding, String> {
    Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
        format!("expected an encoding such as utf-8, windows-1252 or shift_jis, got {label:?}")
    })
}

pub(super) fn separator(text: &str) -> Result<u8, String> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err(format!("expected one ASCII character other than a quote, or tab, got {text:?}")),
    }
}

fn utc_offset(text: &str) -> Result<String, String> {
    super::cells::offset(text)
        .map(str::to_owned)
        .ok_or_else(|| format!("expected Z or an offset such as +01:00, got {text:?}"))
}
