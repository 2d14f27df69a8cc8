//! Cuts JSON Lines, or the elements of one JSON array, into records that keep their bytes.
//!
//! Values are found by counting brackets and only then checked, so that size and depth are bounded
//! before a parser sees them, and no number is ever converted.

use std::fmt;

use serde::{Deserializer, de};
use serde_json::value::RawValue;

use super::{Format, InputError, MAX_DEPTH, MAX_RECORD, Options, Record, shown, text::Text};

pub(super) struct Values {
    text: Text,
    options: Options,
    place: Place,
}

#[derive(Clone, Copy)]
enum Place {
    Lines,
    BeforeArray,
    InArray,
}

impl Values {
    pub(super) fn open(text: Text, format: Format, options: &Options) -> Result<Self, InputError> {
        if !options.columns.is_empty() {
            let problem =
                "--column is for CSV, and JSON is sent as it is written; drop it, or check --format";
            return Err(InputError::new(1, problem));
        }
        let place = if format == Format::Json { Place::BeforeArray } else { Place::Lines };
        Ok(Self { text, options: options.clone(), place })
    }

    pub(super) fn read(&mut self) -> Result<Option<Record>, InputError> {
        if !self.advance()? {
            return Ok(None);
        }
        let line = self.text.line();
        let body = self.value()?;
        let field = |name: &Option<String>, role| {
            let value = name.as_ref().map(|name| field(&body, name, role, &self.options));
            value.transpose().map_err(|problem| InputError::new(line, problem))
        };
        let (key, id) = (field(&self.options.key_field, "key")?, field(&self.options.id_field, "id")?);
        let subject = field(&self.options.subject_field, "subject")?;
        Ok(Some(Record { line, body, key, id, subject }))
    }

    /// Moves to the start of the next value; false when there is none.
    fn advance(&mut self) -> Result<bool, InputError> {
        let problem = match (self.place, self.skip_space()?) {
            (Place::Lines, None) => return Ok(false),
            (Place::Lines, Some(b',')) => "a comma follows a value; remove it, or put the values in [ and ]",
            (Place::Lines, Some(_)) => return Ok(true),
            (Place::BeforeArray, Some(b'[')) => {
                self.text.take()?;
                self.place = Place::InArray;
                return if self.skip_space()? == Some(b']') { self.advance() } else { Ok(true) };
            }
            (Place::BeforeArray, _) => {
                "expected the [ of a JSON array; remove what is before it, or check --format"
            }
            (Place::InArray, Some(b',')) => {
                self.text.take()?;
                if self.skip_space()? != Some(b']') {
                    return Ok(true);
                }
                "a comma follows the array's last element; remove it"
            }
            (Place::InArray, Some(b']')) => {
                self.text.take()?;
                if self.skip_space()?.is_none() {
                    return Ok(false);
                }
                "text follows the array; remove it, or use --format jsonl if each line is a message"
            }
            (Place::InArray, Some(_)) => "expected , or ] after an element; correct it, or check --format",
            (Place::InArray, None) => "the array is never closed; check whether the file was cut short",
        };
        Err(InputError::new(self.text.line(), problem))
    }

    fn skip_space(&mut self) -> Result<Option<u8>, InputError> {
        while self.text.peek()?.is_some_and(is_space) {
            self.text.take()?;
        }
        self.text.peek()
    }

    fn value(&mut self) -> Result<Vec<u8>, InputError> {
        let line = self.text.line();
        let (mut body, mut nesting) = (Vec::with_capacity(128), Nesting::default());
        while let Some(byte) = self.text.peek()? {
            let is_outside = nesting.depth == 0 && !nesting.in_string && !body.is_empty();
            if is_outside && (is_space(byte) || matches!(byte, b',' | b']')) {
                break;
            }
            self.text.take()?;
            body.push(byte);
            nesting.step(byte);
            if body.len() > MAX_RECORD {
                // A bracket left open on one line runs on into the next, and that is the better error.
                match serde_json::from_slice::<de::IgnoredAny>(&body) {
                    Err(error) if error.is_syntax() && error.line() > 1 => break,
                    _ => return Err(InputError::too_large(line)),
                }
            }
            if nesting.depth > MAX_DEPTH || (nesting.in_string && byte == b'\n') {
                break;
            }
        }
        check(&body, MAX_DEPTH).map_err(|(lines_down, cause)| {
            let place =
                if lines_down > 0 { format!(" on line {}", line + lines_down) } else { String::new() };
            InputError::new(
                line,
                format!("the JSON cannot be sent ({cause}{place}); correct it, or check --format"),
            )
        })?;
        Ok(body)
    }
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Returns the depth after `byte`.
    fn step(&mut self, byte: u8) -> usize {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = byte == b'\\',
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        self.depth
    }
}

/// Checks that `json` is one value. An error has how many lines down the fault is, and its cause.
pub(super) fn check(json: &[u8], max_depth: usize) -> Result<(), (u64, String)> {
    let mut nesting = Nesting::default();
    if json.iter().any(|byte| nesting.step(*byte) > max_depth) {
        return Err((0, format!("the message is nested more than {MAX_DEPTH} deep")));
    }
    serde_json::from_slice::<de::IgnoredAny>(json).map(drop).map_err(|error| {
        // serde_json's own position counts from the value, not from the top of the file.
        let text = error.to_string();
        let cause = text.split(" at line ").next().unwrap_or_default();
        let lines_down = error.line().saturating_sub(1);
        let line = json.split(|byte| *byte == b'\n').nth(lines_down).unwrap_or_default();
        let fault = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
        (lines_down as u64, format!("{cause} at {}", shown(&String::from_utf8_lossy(fault))))
    })
}

/// The key or id in the top-level field `name`.
fn field(body: &[u8], name: &str, role: &str, options: &Options) -> Result<String, String> {
    let problem =
        |what: &str| format!("the {role} field {name:?} {what}; correct it, or check --{role}-field");
    let fields = serde_json::Deserializer::from_slice(body)
        .deserialize_map(Fields)
        .map_err(|_| problem("is missing, as the record is not an object with readable names"))?;
    let mut found: Vec<_> = fields.iter().filter(|(field, _)| field == name).collect();
    if found.is_empty() {
        let name = options.field_name(name);
        found.extend(fields.iter().filter(|(field, _)| options.field_name(field) == name));
    }
    let value = match found[..] {
        [] => return Err(problem("is missing")),
        [(_, value)] => value.get(),
        _ => return Err(problem("is there more than once")),
    };
    match serde_json::from_str::<String>(value) {
        Ok(text) if text.trim().is_empty() => Err(problem("is empty")),
        Ok(text) => Ok(text),
        Err(_) if value.starts_with(|c: char| c == '-' || c.is_ascii_digit()) => Ok(value.to_owned()),
        Err(_) => Err(problem(&format!("is {}, not text or a number", shown(value)))),
    }
}

/// An object's fields in a list, since a map would hide one that is there twice.
struct Fields;

impl<'de> de::Visitor<'de> for Fields {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
