//! When a schedule's occurrences are.

use std::fmt;
use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::tz::TimeZone;
use postroad_core::Timestamp;
use serde::{Deserialize, Serialize};

const SHORTEST: Duration = Duration::from_secs(1);
const PATTERN_BYTES: usize = 1_000;

/// It is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Rule {
    Cron { pattern: String, zone: String },
    Every(Duration),
}

/// A rule that has been checked.
pub(super) enum Times {
    Cron(Box<Cron>, TimeZone),
    /// With the time that it counts from.
    Every(Duration, Timestamp),
}

impl Rule {
    pub fn times(&self, since: Timestamp) -> Result<Times, String> {
        let (pattern, zone) = match self {
            Self::Every(interval) if *interval >= SHORTEST => return Ok(Times::Every(*interval, since)),
            Self::Every(interval) => {
                return Err(format!("its interval is {interval:?}; expected a second or more"));
            }
            Self::Cron { pattern, zone } => (pattern, zone),
        };
        if pattern.len() > PATTERN_BYTES {
            return Err(format!("its cron pattern is longer than {PATTERN_BYTES} bytes"));
        }
        let parser = CronParser::builder().year(Year::Disallowed).fixed_time_rule(FixedTimeRule::NoWildcard);
        let cron = parser.build().parse(pattern).map_err(|error| {
            format!("{pattern:?} is not a cron pattern like \"30 2 * * MON-FRI\", with or without seconds: {error}")
        })?;
        let zone = TimeZone::get(zone).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
            format!("there is no time zone {zone:?}; expected an IANA name, like \"Europe/Oslo\"")
        })?;
        let times = Times::Cron(Box::new(cron), zone);
        times
            .after(since)
            .map(|_| times)
            .ok_or_else(|| format!("the cron pattern {pattern:?} matches no day"))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cron { pattern, zone } => write!(f, "{pattern} in {zone}"),
            Self::Every(interval) => {
                write!(
                    f,
                    "every {:#}",
                    jiff::SignedDuration::try_from(*interval).unwrap_or(jiff::SignedDuration::MAX)
                )
            }
        }
    }
}

impl Times {
    /// The first occurrence that is later than `time`.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let next = match self {
            Self::Every(interval, since) => {
                let step = i64::try_from(interval.as_micros()).ok()?;
                let steps = (time.micros() - since.micros()).max(0) / step + 1;
                steps.checked_mul(step)?.checked_add(since.micros())?
            }
            Self::Cron(cron, zone) => {
                let from = jiff::Timestamp::from_second(time.micros() / 1_000_000)
                    .ok()?
                    .to_zoned_datetime(zone.clone());
                cron.find_next_occurrence(&from, false).ok()?.timestamp().as_microsecond()
            }
        };
        Some(Timestamp::from(next)).filter(|next| time < *next && *next < Timestamp::MAX)
    }

    /// The last occurrence up to `now`, given one. It bisects, since there may be millions between them.
    pub fn latest(&self, mut known: Timestamp, now: Timestamp) -> Timestamp {
        let mut none_after = now;
        while let Some(next) = self.after(known).filter(|next| *next <= none_after) {
            let middle = next.plus(none_after.since(next) / 2);
            match self.after(middle).filter(|later| *later <= none_after) {
                Some(later) => known = later,
                None => (known, none_after) = (next, middle),
            }
        }
        known
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Timestamp {
        text.parse::<jiff::Timestamp>().unwrap().as_microsecond().into()
    }

    fn cron(pattern: &str, zone: &str) -> Result<Times, String> {
        Rule::Cron { pattern: pattern.into(), zone: zone.into() }.times(at("2026-01-01T00:00Z"))
    }

    fn assert_next(pattern: &str, zone: &str, from: &str, expected: &[&str]) {
        let times = cron(pattern, zone).unwrap();
        let found = std::iter::successors(Some(at(from)), |time| times.after(*time)).skip(1);
        let expected = Vec::from_iter(expected.iter().map(|text| at(text)));
        assert_eq!(Vec::from_iter(found.take(expected.len())), expected, "{pattern}");
    }

    #[test]
    fn a_time_of_day_that_is_skipped_comes_as_the_gap_ends_and_one_that_is_repeated_comes_once() {
        let oslo = |pattern, from, expected| assert_next(pattern, "Europe/Oslo", from, expected);
        oslo("30 2 * * *", "2026-03-28T12:00Z", &["2026-03-29T03:00+02", "2026-03-30T02:30+02"]);
        oslo("15,45 2,3 * * *", "2026-03-28T12:00Z", &["2026-03-29T03:00+02", "2026-03-29T03:15+02"]);
        oslo("30 2 * * *", "2026-10-24T12:00Z", &["2026-10-25T02:30+02", "2026-10-26T02:30+01"]);
        oslo("30 2 * * *", "2026-10-25T02:10+01", &["2026-10-26T02:30+01"]);
        assert_next("0 0 * * *", "America/Santiago", "2026-09-05T12:00Z", &["2026-09-06T01:00-03"]);
    }

    #[test]
    fn a_pattern_with_a_wildcard_in_its_time_follows_the_clock() {
        let oslo = |from, expected| assert_next("30 * * * *", "Europe/Oslo", from, expected);
        oslo("2026-03-29T01:00+01", &["2026-03-29T01:30+01", "2026-03-29T03:30+02"]);
        oslo("2026-10-25T02:00+02", &["2026-10-25T02:30+02", "2026-10-25T02:30+01", "2026-10-25T03:30+01"]);
    }

    #[test]
    fn weekdays_are_numbered_as_in_crontab() {
        for (days, first) in
            [("0", "04"), ("7", "04"), ("sun", "04"), ("1", "05"), ("6-7", "03"), ("5", "02")]
        {
            assert_next(
                &format!("0 9 * * {days}"),
                "UTC",
                "2026-01-01T12:00Z",
                &[&format!("2026-01-{first}T09:00Z")],
            );
        }
        for (days, first) in [("L * *", "31"), ("17W * *", "16"), ("* * FRI#2", "09")] {
            assert_next(
                &format!("0 9 {days}"),
                "UTC",
                "2026-01-01T12:00Z",
                &[&format!("2026-01-{first}T09:00Z")],
            );
        }
        assert_next("@daily", "UTC", "2026-01-01T12:00Z", &["2026-01-02T00:00Z"]);
        assert_next("0 9 3 * 5", "UTC", "2026-01-01T12:00Z", &["2026-01-02T09:00Z", "2026-01-03T09:00Z"]);
        assert_next("*/20 0 9 * * *", "UTC", "2026-01-01T09:00:00.7Z", &["2026-01-01T09:00:20Z"]);
    }

    #[test]
    fn a_rule_that_cannot_be_kept_says_why() {
        for (pattern, zone, why) in [
            ("* * * *", "UTC", "is not a cron pattern"),
            ("0 0 0 1 1 * 2030", "UTC", "is not a cron pattern"),
            ("61 * * * *", "UTC", "is not a cron pattern"),
            ("*/0 * * * é", "UTC", "is not a cron pattern"),
            ("0 0 30 2 *", "UTC", "matches no day"),
            ("0 0 * * *", "Europe/Olso", "no time zone"),
            ("0 0 * * *", "Etc/Unknown", "no time zone"),
        ] {
            assert!(cron(pattern, zone).is_err_and(|error| error.contains(why)), "{pattern} {zone}");
        }
        assert!(Rule::Every(Duration::ZERO).times(Timestamp::default()).is_err());
        assert_eq!(Rule::Every(Duration::MAX).times(Timestamp::default()).unwrap().after(0.into()), None);
    }

    #[test]
    fn the_latest_occurrence_is_the_one_that_counting_reaches() {
        let start = at("2026-10-24T00:00Z");
        let every = Times::Every(Duration::from_secs(5_400), start);
        for times in
            [cron("*/7 2 * * *", "Europe/Oslo").unwrap(), cron("30 2 * * *", "Europe/Oslo").unwrap(), every]
        {
            let all =
                Vec::from_iter(std::iter::successors(times.after(start), |time| times.after(*time)).take(60));
            for pair in all.windows(2) {
                assert_eq!(times.latest(all[0], pair[1]), pair[1]);
                assert_eq!(times.latest(all[0], pair[1].minus(Duration::from_micros(1))), pair[0]);
            }
        }
    }
}
