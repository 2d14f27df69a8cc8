//! Text and times as headers can carry them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use postroad_core::Timestamp;

/// As CloudEvents has it.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');
const WIRE_DATE: &str = "%Y-%m-%d %H:%M:%S:%6f Z";

pub(super) fn escaped(text: &str) -> Cow<'_, str> {
    utf8_percent_encode(text, ESCAPED).into()
}

pub(super) fn unescaped(text: &str) -> String {
    crate::contract::text(&Vec::from_iter(percent_decode_str(text)))
}

/// Whether every transport carries it unchanged as the value of a header.
pub(super) fn is_plain(text: &str) -> bool {
    !text.is_empty() && text.trim() == text && text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

pub(super) fn is_json(content_type: &str) -> bool {
    content_type.split(';').next().is_some_and(|kind| kind.trim().eq_ignore_ascii_case("application/json"))
}

/// A JSON object with nothing but printable ASCII.
pub fn ascii_json(object: &BTreeMap<String, String>) -> String {
    let mut ascii = String::new();
    for unit in serde_json::to_string(object).unwrap_or_default().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => ascii.push(byte.into()),
            _ => ascii.push_str(&format!("\\u{unit:04x}")),
        }
    }
    ascii
}

fn instant(time: Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_microsecond(time.micros()).unwrap_or(jiff::Timestamp::MAX)
}

pub(super) fn iso(time: Timestamp) -> String {
    instant(time).to_string()
}

/// As Wolverine and NServiceBus write a time.
pub(super) fn wire_date(time: Timestamp) -> String {
    instant(time).strftime(WIRE_DATE).to_string()
}

/// Either of those. With no offset it is in UTC.
pub(super) fn time(text: &str) -> Option<Timestamp> {
    let civil = || DateTime::strptime(WIRE_DATE, text).or_else(|_| text.parse()).ok();
    let instant = text.parse().ok().or_else(|| TimeZone::UTC.to_timestamp(civil()?).ok())?;
    Some(jiff::Timestamp::as_microsecond(instant).into())
}
