//! Makes a JSON object of each CSV row, with its fields in column order.

use std::collections::HashSet;

use super::{
    InputError, MAX_RECORD, Options, Record,
    cells::{self, Conventions},
    layout::{self, Layout},
    options::{Decimal, Kind},
    rows::Row,
    shown,
    text::Text,
};

const TOTALS: [&str; 8] = ["total", "totals", "grand total", "sum", "summe", "gesamt", "totale", "totaal"];

pub(super) struct Table {
    text: Text,
    separator: u8,
    header: Row,
    fields: Vec<Field>,
    key: Option<usize>,
    id: Option<usize>,
    subject: Option<usize>,
    conventions: Conventions,
    keep_rows: bool,
    row: Row,
    /// Of the first row. It can differ from the header's by empty cells at the end, but not from row to
    /// row: a stray separator that shifts cells into an empty last column would go unseen.
    width: Option<usize>,
}

struct Field {
    /// Empty for a column that the header does not name.
    name: String,
    /// `"name":`
    label: Vec<u8>,
    kind: Option<Kind>,
}

impl Table {
    pub(super) fn open(mut text: Text, options: &Options) -> Result<Self, InputError> {
        let Layout { separator, header, sample } = layout::find(&mut text, options)?;
        let at_header = |problem| InputError::new(header.line, problem);
        let mut fields = fields(&header, options).map_err(at_header)?;
        for column in &options.columns {
            let index = position(&fields, &column.name, "--column", options).map_err(at_header)?;
            if fields[index].kind.replace(column.kind).is_some_and(|kind| kind != column.kind) {
                return Err(at_header(format!("--column gives {:?} two types; keep one", column.name)));
            }
        }
        let find = |name: &Option<String>, option| {
            name.as_ref().map(|name| position(&fields, name, option, options)).transpose().map_err(at_header)
        };
        let (key, id) = (find(&options.key_field, "--key-field")?, find(&options.id_field, "--id-field")?);
        let subject = find(&options.subject_field, "--subject-field")?;

        // A later row often settles what the first leaves open, as 25/03 does for 01/02.
        let mut conventions = Conventions::new(options);
        for row in &sample {
            for (index, field) in fields.iter().enumerate().take(row.width()) {
                if let Some(kind) = field.kind {
                    let _ = conventions.write(kind, row.cell(index), &mut Vec::new());
                }
            }
        }
        // Where the comma is the decimal mark, it is not the separator.
        if separator == b',' {
            conventions.decimal.get_or_insert(Decimal::Point);
        }
        let (keep_rows, row) = (options.keep_rows, Row::default());
        Ok(Self {
            text,
            separator,
            header,
            fields,
            key,
            id,
            subject,
            conventions,
            keep_rows,
            row,
            width: None,
        })
    }

    pub(super) fn read(&mut self) -> Result<Option<Record>, InputError> {
        if !self.row.read(&mut self.text, self.separator)? {
            return Ok(None);
        }
        let line = self.row.line;
        if let Some(what) = self.not_data() {
            let problem = format!("the row looks like {what}; remove it, or send it too with --keep-rows");
            return Err(InputError::new(line, problem));
        }
        let record = self.record().map_err(|problem| InputError::new(line, problem))?;
        if record.body.len() > MAX_RECORD { Err(InputError::too_large(line)) } else { Ok(Some(record)) }
    }

    fn not_data(&self) -> Option<&'static str> {
        let row = &self.row;
        if self.keep_rows {
            return None;
        }
        if row.filled().eq(self.header.filled()) {
            return Some("the header again");
        }
        if self.fields.len() == 1 {
            return None;
        }
        if self.width.is_none() && row.filled().all(is_unit) {
            return Some("units");
        }
        let label = row.filled().next()?.trim_end_matches(':');
        let is_total = TOTALS.iter().any(|total| label.eq_ignore_ascii_case(total))
            && row.filled().skip(1).all(|cell| !cell.contains(char::is_alphabetic));
        is_total.then_some("totals")
    }

    fn record(&mut self) -> Result<Record, String> {
        let row = &self.row;
        let expected = self.width.unwrap_or(row.width().max(self.fields.len()));
        if row.width() != expected {
            return Err(format!(
                "expected {expected} cells, found {} from {} on; look for a missing cell or an unquoted {:?}, \
                 or check --separator and --header-line",
                row.width(),
                shown(row.cell(0)),
                self.separator as char
            ));
        }
        self.width = Some(expected);
        let mut body = Vec::with_capacity(128);
        for index in 0..row.width() {
            let cell = row.cell(index);
            match self.fields.get(index).filter(|field| !field.name.is_empty()) {
                Some(field) => {
                    body.push(if body.is_empty() { b'{' } else { b',' });
                    body.extend_from_slice(&field.label);
                    self.conventions.write(field.kind.unwrap_or(Kind::Text), cell, &mut body).map_err(
                        |problem| format!("{} in column {} {problem}", shown(cell), shown(&field.name)),
                    )?;
                }
                None if cell.is_empty() => {}
                None => {
                    return Err(format!(
                        "{} is in column {}, which the header on line {} does not name; name it, quote cells \
                         that hold {:?}, or check --separator and --header-line",
                        shown(cell),
                        index + 1,
                        self.header.line,
                        self.separator as char
                    ));
                }
            }
        }
        body.push(b'}');
        let required = |index: usize, role| match row.cell(index) {
            cell if cell.trim().is_empty() => Err(format!(
                "the {role} column {} is empty; give it a value",
                shown(&self.fields[index].name)
            )),
            cell => Ok(cell.to_owned()),
        };
        let key = self.key.map(|index| required(index, "key")).transpose()?;
        let id = self.id.map(|index| required(index, "id")).transpose()?;
        let subject = self.subject.map(|index| required(index, "subject")).transpose()?;
        Ok(Record { line: row.line, body, key, id, subject })
    }
}

/// The header's fields, without the unnamed ones at its end.
fn fields(header: &Row, options: &Options) -> Result<Vec<Field>, String> {
    let (mut fields, mut seen) = (Vec::new(), HashSet::new());
    for index in 0..header.width() {
        let written = if header.cell(index).is_empty() { "" } else { header.written(index) };
        let name = options.field_name(written);
        if !name.is_empty() && !seen.insert(name.clone()) {
            return Err(format!(
                "two columns are named {}; rename one, or check --keep-headers and --header-line",
                shown(&name)
            ));
        }
        let mut label = Vec::new();
        cells::write_text(&name, &mut label);
        label.push(b':');
        fields.push(Field { name, label, kind: None });
    }
    while fields.pop_if(|field| field.name.is_empty()).is_some() {}
    Ok(fields)
}

fn position(fields: &[Field], name: &str, option: &str, options: &Options) -> Result<usize, String> {
    let name = options.field_name(name);
    fields.iter().position(|field| field.name == name && !name.is_empty()).ok_or_else(|| {
        let names: Vec<_> = fields.iter().take(30).map(|field| shown(&field.name)).collect();
        format!(
            "{option} names {name:?}, but the header has {}; use one of those, or check --separator and \
             --header-line",
            names.join(", ")
        )
    })
}

/// `$`, `-`, `(kg)` or `[m/s]`.
fn is_unit(cell: &str) -> bool {
    let is_bracketed = cell.starts_with(['(', '[']) && cell.ends_with([')', ']']);
    let is_symbol = cell.chars().all(|c| "-%$€£¥°".contains(c));
    is_symbol || (is_bracketed && !cell.contains(|c: char| c.is_ascii_digit() || c == '"') && cell.len() > 2)
}
