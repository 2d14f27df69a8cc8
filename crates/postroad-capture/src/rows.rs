//! Tables, and their rows as JSON.

use postroad_core::Result;
use serde_json::{Map, Value};
use sqlx::postgres::PgRow;
use sqlx::{Row as _, ValueRef};

use crate::source::{quoted, refused};

pub(crate) type Row = Map<String, Value>;

const BOOLEAN: u32 = 16;
const INTEGERS: [u32; 3] = [20, 21, 23];

pub(crate) struct Column {
    pub name: String,
    /// The id of its type.
    pub kind: u32,
    pub is_key: bool,
}

pub(crate) struct Table {
    pub id: u32,
    /// For messages, and for statements.
    pub name: String,
    pub sql: String,
    pub columns: Vec<Column>,
}

impl Column {
    /// From PostgreSQL's text for it.
    pub fn value(&self, text: Option<&[u8]>) -> Result<Value> {
        let Some(text) = text else { return Ok(Value::Null) };
        let text = str::from_utf8(text)
            .map_err(|_| refused(format!("a value of the column {:?} is not UTF-8", self.name)))?;
        Ok(match self.kind {
            BOOLEAN => (text == "t").into(),
            kind if INTEGERS.contains(&kind) => text.parse::<i64>().map_or_else(|_| text.into(), Value::from),
            _ => text.into(),
        })
    }
}

/// The list of a `select`.
pub(crate) fn select<'a>(columns: impl IntoIterator<Item = &'a Column>) -> String {
    Vec::from_iter(columns.into_iter().map(|column| quoted(&column.name))).join(", ")
}

/// A row that was selected as text.
pub(crate) fn selected<'a>(columns: impl IntoIterator<Item = &'a Column>, row: &PgRow) -> Result<Row> {
    let value = |(place, column): (usize, &Column)| {
        let raw = row.try_get_raw(place).ok().filter(|raw| !raw.is_null());
        Ok((column.name.clone(), column.value(raw.and_then(|raw| raw.as_bytes().ok()))?))
    };
    columns.into_iter().enumerate().map(value).collect()
}

impl Table {
    pub fn new(id: u32, schema: &str, name: &str, columns: Vec<Column>) -> Self {
        Self {
            id,
            name: format!("{schema}.{name}"),
            sql: format!("{}.{}", quoted(schema), quoted(name)),
            columns,
        }
    }

    /// Takes its key from the columns that it has by now: by their names, or if one has been renamed, by their places.
    pub fn take_keys(&mut self, present: &[Column]) {
        let keys = || present.iter().filter(|column| column.is_key);
        let by_name = keys().all(|key| self.columns.iter().any(|column| column.name == key.name));
        for (place, column) in self.columns.iter_mut().enumerate() {
            let by_place = || present.get(place).is_some_and(|now| now.is_key && now.kind == column.kind);
            column.is_key = if by_name { keys().any(|key| key.name == column.name) } else { by_place() };
        }
    }

    pub fn key(&self, row: &Row) -> Row {
        let keys = self.columns.iter().filter(|column| column.is_key);
        keys.filter_map(|column| Some((column.name.clone(), row.get(&column.name)?.clone()))).collect()
    }
}
