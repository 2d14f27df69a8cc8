//! Writes one CSV cell as a JSON value of its column's type.
//!
//! A number is rewritten digit by digit and never passes through a float. A file has one decimal mark
//! and one date order: each value is read both ways, and the first that reads only one way settles it.

use jiff::{
    Timestamp,
    civil::{Date, Time},
    fmt::strtime::BrokenDownTime,
};

use super::{
    MAX_DEPTH, Options, json,
    options::{DateOrder, Decimal, Kind},
};

pub(super) struct Conventions {
    pub(super) decimal: Option<Decimal>,
    date_order: Option<DateOrder>,
    utc_offset: Option<String>,
}

impl Conventions {
    pub(super) fn new(options: &Options) -> Self {
        Self {
            decimal: options.decimal,
            date_order: options.date_order,
            utc_offset: options.utc_offset.clone(),
        }
    }

    /// An error is the end of a sentence that starts with the cell.
    pub(super) fn write(&mut self, kind: Kind, cell: &str, out: &mut Vec<u8>) -> Result<(), String> {
        let value = cell.trim();
        match kind {
            Kind::Text => write_text(cell, out),
            _ if value.is_empty() => out.extend_from_slice(b"null"),
            Kind::Number => out.extend_from_slice(self.number(value)?.as_bytes()),
            Kind::Bool => out.extend_from_slice(boolean(value)?.as_bytes()),
            Kind::Time => write_text(&self.time(value)?.to_string(), out),
            Kind::Json => {
                // The row's own object is one level.
                json::check(value.as_bytes(), MAX_DEPTH - 1)
                    .map_err(|(_, cause)| format!("is not JSON that can be sent ({cause}); {CORRECT_IT}"))?;
                out.extend_from_slice(value.as_bytes());
            }
        }
        Ok(())
    }

    fn number(&mut self, cell: &str) -> Result<String, String> {
        let read = |mark| number(cell, mark);
        settle(&mut self.decimal, [Decimal::Point, Decimal::Comma], read).map_err(|doubt| match doubt {
            Doubt::Neither => format!("is not a number; {CORRECT_IT}"),
            Doubt::Both => "has a decimal mark or a thousands mark; choose with --decimal point|comma".into(),
            Doubt::Other => {
                "has another decimal mark than the file is read with; correct it, or choose with \
                             --decimal point|comma"
                    .into()
            }
        })
    }

    fn time(&mut self, cell: &str) -> Result<Timestamp, String> {
        if let Ok(instant) = cell.parse() {
            return Ok(instant);
        }
        let not_a_time = || format!("is not a time such as 2024-01-31T09:30:00Z; {CORRECT_IT}");
        let orders = [DateOrder::DayFirst, DateOrder::MonthFirst];
        let (date, rest) =
            settle(&mut self.date_order, orders, |order| date(cell, order)).map_err(|doubt| match doubt {
                Doubt::Neither => not_a_time(),
                Doubt::Both => "could be two dates; choose with --date-order day-first|month-first".into(),
                Doubt::Other => "has another date order than the file is read with; correct it, or choose \
                                 with --date-order day-first|month-first"
                    .into(),
            })?;
        let (time, rest) = time_of_day(rest.trim_start_matches([' ', ',', 'T'])).ok_or_else(not_a_time)?;
        let offset = match rest.trim() {
            "" => {
                self.utc_offset.as_deref().ok_or("has no UTC offset; give one, as in --utc-offset +01:00")?
            }
            written => offset(written).ok_or_else(not_a_time)?,
        };
        format!("{date}T{time}{offset}").parse().map_err(|_| not_a_time())
    }
}

const CORRECT_IT: &str = "correct it, or drop its --column to send it as text";

pub(super) fn write_text(text: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, text).expect("a string can always be written to memory");
}

enum Doubt {
    Neither,
    Both,
    /// Reads only in the way that the file does not use.
    Other,
}

fn settle<Way: Copy, T: PartialEq>(
    known: &mut Option<Way>,
    ways: [Way; 2],
    read: impl Fn(Way) -> Option<T>,
) -> Result<T, Doubt> {
    if let Some(way) = *known {
        let doubt =
            || if ways.into_iter().any(|way| read(way).is_some()) { Doubt::Other } else { Doubt::Neither };
        return read(way).ok_or_else(doubt);
    }
    let (way, value) = match ways.map(read) {
        [None, None] => return Err(Doubt::Neither),
        [Some(one), Some(other)] => return if one == other { Ok(one) } else { Err(Doubt::Both) },
        [Some(value), None] => (ways[0], value),
        [None, Some(value)] => (ways[1], value),
    };
    *known = Some(way);
    Ok(value)
}

fn boolean(cell: &str) -> Result<&'static str, String> {
    match cell.to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "1" => Ok("true"),
        "false" | "f" | "no" | "n" | "0" => Ok("false"),
        _ => Err(format!("is not true, false, yes, no, 1 or 0; {CORRECT_IT}")),
    }
}

/// The JSON number that `cell` is when its decimal mark is `mark`.
fn number(cell: &str, mark: Decimal) -> Option<String> {
    let (point, thousands) = if mark == Decimal::Point { ('.', ',') } else { (',', '.') };
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let negated = (cell.strip_prefix(['-', '−']))
        .or_else(|| cell.strip_suffix('-'))
        .or_else(|| cell.strip_prefix('(')?.strip_suffix(')'));
    let size = negated.or_else(|| cell.strip_prefix('+')).unwrap_or(cell);
    let (size, exponent) = size.split_at(size.find(['e', 'E']).unwrap_or(size.len()));
    if let Some(power) = exponent.get(1..) {
        let power = power.strip_prefix(['+', '-']).unwrap_or(power);
        (!power.is_empty() && is_digits(power)).then_some(())?;
    }
    let (whole, fraction) = size.split_once(point).unwrap_or((size, ""));
    let mut digits = whole.to_owned();
    if let Some(gap) = whole.chars().find(|c| [thousands, ' ', '\u{a0}', '\u{202f}', '\'', '’'].contains(c))
    {
        let (first, rest) = whole.split_once(gap)?;
        let leads = (1..=3).contains(&first.len()) && !first.starts_with('0');
        (leads && exponent.is_empty() && rest.split(gap).all(|group| group.len() == 3)).then_some(())?;
        digits.retain(|c| c != gap);
    }
    (is_digits(&digits) && is_digits(fraction) && digits.len() + fraction.len() > 0).then_some(())?;
    let sign = if negated.is_some() { "-" } else { "" };
    let whole = Some(digits.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
    let point = if fraction.is_empty() { "" } else { "." };
    Some(format!("{sign}{whole}{point}{fraction}{exponent}"))
}

/// The date that `cell` starts with, and the rest of the cell.
fn date(cell: &str, order: DateOrder) -> Option<(Date, &str)> {
    let ordered = match order {
        DateOrder::DayFirst => ["%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y"],
        DateOrder::MonthFirst => ["%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y"],
    };
    let named = ["%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"];
    ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"].into_iter().chain(ordered).chain(named).find_map(|format| {
        let (parsed, end) = BrokenDownTime::parse_prefix(format, cell).ok()?;
        // A year of two digits leaves the century open, and could as well be the day.
        let date = parsed.to_date().ok().filter(|date| date.year() >= 1000)?;
        let rest = cell.get(end..).filter(|rest| rest.is_empty() || rest.starts_with([' ', ',', 'T']))?;
        Some((date, rest))
    })
}

fn time_of_day(text: &str) -> Option<(Time, &str)> {
    if text.is_empty() {
        return Some((Time::midnight(), text));
    }
    ["%H:%M:%S%.f", "%H:%M"].into_iter().find_map(|format| {
        let (parsed, end) = BrokenDownTime::parse_prefix(format, text).ok()?;
        let (time, rest) = (parsed.to_time().ok()?, text.get(end..)?.trim_start());
        let noon = match rest.get(..2) {
            Some("AM" | "am") => 0,
            Some("PM" | "pm") => 12,
            _ => return Some((time, rest)),
        };
        (1..=12).contains(&time.hour()).then_some(())?;
        Some((time.with().hour(time.hour() % 12 + noon).build().ok()?, &rest[2..]))
    })
}

/// `text` as the end of an RFC 3339 time, if it is a UTC offset.
pub(super) fn offset(text: &str) -> Option<&str> {
    if ["Z", "UTC", "GMT"].iter().any(|utc| text.eq_ignore_ascii_case(utc)) {
        return Some("Z");
    }
    let parses = format!("2000-01-01T00:00:00{text}").parse::<Timestamp>().is_ok();
    (parses && text.starts_with(['+', '-'])).then_some(text)
}
