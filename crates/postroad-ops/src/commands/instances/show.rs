//! All about one instance. What cannot be read is named, and the rest is shown.

use postroad_core::store::{InstanceKind, Record, Store};
use postroad_core::{MessageId, Timestamp};
use postroad_engine::{InstanceReport, Moment, Pending};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::find::Target;
use super::summary::{Summary, correlations};
use crate::commands::console::{Console, Result, print, print_json};
use crate::commands::text::{counted, duration, json_line, labelled, shortened, time};

const HISTORY_LINES: usize = 50;

#[derive(Debug, clap::Args)]
pub(in crate::commands) struct Show {
    #[command(flatten)]
    target: Target,
    /// The whole history with whole bodies, as --json has it, and not its last 50 lines
    #[arg(long)]
    all: bool,
}

#[derive(Serialize)]
struct Shown<'a> {
    #[serde(flatten)]
    summary: Summary<'a>,
    kept_until: Option<String>,
    past_no_return: bool,
    timers: Vec<Value>,
    calls: Vec<Pending>,
    undos: Vec<Pending>,
    history: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    at: String,
    what: String,
    message: Option<MessageId>,
    body: Option<Box<RawValue>>,
}

impl Show {
    pub(super) async fn run(self, kind: InstanceKind, console: &Console, store: &dyn Store) -> Result {
        let record = self.target.find(kind, store).await?;
        let read = InstanceReport::of(&record);
        let (mut summary, report) = (Summary::new(&record, &read), read.as_ref().ok());
        let mut history = Vec::new();
        if let Some(report) = report {
            match report.history(store).await {
                Ok(moments) => history = moments,
                Err(error) => summary.unreadable = Some(error.to_string()),
            }
        }
        if !console.json {
            let mut fields = described(&record, report, store.now().await?);
            fields.push(("unreadable", summary.unreadable));
            fields.extend(self.recounted(history).into_iter().map(|line| ("history", Some(line))));
            return print(labelled(fields));
        }
        let timers = report.map(InstanceReport::timers).unwrap_or_default().into_iter();
        let line = |Moment { at, what, message, body }| Line {
            at: time(at),
            what,
            message,
            body: body.and_then(|body| json_line(body.get())),
        };
        print_json(&Shown {
            summary,
            kept_until: record.until.map(time),
            past_no_return: report.is_some_and(InstanceReport::is_past_no_return),
            timers: timers.map(|(due, name)| json!({ "name": name, "due_at": time(due) })).collect(),
            calls: report.map(InstanceReport::calls).unwrap_or_default(),
            undos: report.map(InstanceReport::undos).unwrap_or_default(),
            history: history.into_iter().map(line).collect(),
        })
    }

    fn recounted(&self, history: Vec<Moment>) -> Vec<String> {
        let skipped = if self.all { 0 } else { history.len().saturating_sub(HISTORY_LINES) };
        let gap = (skipped > 0).then(|| format!("--all shows {}", counted(skipped as u64, "earlier line")));
        let lines = history.into_iter().skip(skipped).map(|Moment { at, what, message, body }| {
            let body = body.filter(|body| body.get() != "null");
            let body = body.map(|body| if self.all { body.get().into() } else { shortened(body.get()) });
            let parts = [Some(time(at)), Some(what), body, message.map(|id| format!("({id})"))];
            Vec::from_iter(parts.into_iter().flatten()).join(" ")
        });
        gap.into_iter().chain(lines).collect()
    }
}

fn described(
    record: &Record,
    report: Option<&InstanceReport<'_>>,
    now: Timestamp,
) -> Vec<(&'static str, Option<String>)> {
    let when = |at: Timestamp| match at <= now {
        true => format!("{}, {} ago", time(at), duration(now.since(at))),
        false => format!("{}, in {}", time(at), duration(at.since(now))),
    };
    let mut fields = vec![
        ("id", Some(record.id.to_string())),
        ("type", Some(record.definition.clone())),
        ("tenant", record.tenant.clone()),
        ("status", Some(record.status.to_string())),
        ("started", Some(when(record.started))),
        ("updated", Some(when(record.updated))),
        (
            "kept until",
            record.until.map(|at| if at == Timestamp::MAX { "for ever".into() } else { when(at) }),
        ),
        ("state", Some(record.state.clone())),
    ];
    let Some(report) = report else { return fields };
    fields.extend(correlations(report).into_iter().map(|text| ("correlation", Some(text))));
    fields.extend([
        ("result", report.result().map(ToString::to_string)),
        ("error", report.error().map(Into::into)),
        ("obstacle", report.obstacle().map(Into::into)),
        ("no return", report.is_past_no_return().then(|| "passed: earlier calls are not undone".into())),
    ]);
    fields.extend(report.waiting_for().into_iter().map(|text| ("waiting for", Some(text))));
    let timers = report.timers().into_iter();
    fields.extend(timers.map(|(due, name)| ("timer", Some(format!("{name} at {}", when(due))))));
    for (label, pending) in [("call", report.calls()), ("undo", report.undos())] {
        fields.extend(pending.into_iter().map(|Pending { id, name, sent }| {
            (label, Some(if sent { format!("{name} ({id})") } else { name }))
        }));
    }
    fields
}
