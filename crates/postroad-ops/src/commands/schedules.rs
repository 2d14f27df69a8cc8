//! `postroad schedules`.

use postroad_core::store::{InstanceFilter, InstanceKind, Record, Store};
use postroad_engine::{Bus, InstanceReport, Outgoing, Schedule, ScheduleReport};
use serde_json::json;

use super::console::{Console, Result, Stop, Table};
use super::instances::ask::{addressed, ask, is_damaged};
use super::instances::find::{definitions, find, of_tenant};
use super::instances::list::Records;
use super::text::{shortened, time};

#[derive(Debug, clap::Subcommand)]
pub(super) enum Schedules {
    /// List schedules, with their next and last occurrences
    List {
        /// Only those of this tenant
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
    },
    /// Ask a schedule to send nothing until it is resumed
    Pause(Named),
    /// Ask a paused schedule to go on, from its next occurrence
    Resume(Named),
    /// Ask a schedule for one more occurrence, now
    Trigger(Named),
    /// Ask a schedule to end; one that is declared in code comes back when a node starts
    Remove {
        #[command(flatten)]
        schedule: Named,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(super) struct Named {
    /// NAME, APP/NAME, or its generated id
    name: String,
    /// The tenant that it belongs to
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
}

impl Named {
    async fn find(&self, store: &dyn Store) -> Result<Record> {
        let (kind, mut name) = (InstanceKind::Schedule, &*self.name);
        let mut definitions = definitions(kind, store).await?;
        if let Some((app, short)) = name.split_once('/') {
            let of_app = |definition: &String| definition.split('/').next() == Some(app);
            if definitions.iter().any(of_app) {
                definitions.retain(of_app);
                name = short;
            }
        }
        find(store, kind, name, &definitions, self.tenant.as_deref()).await
    }
}

impl Schedules {
    pub(super) async fn run(self, console: &Console, bus: &Bus) -> Result {
        let store = &**bus.store();
        let (schedule, verb, order): (_, _, fn(&str) -> Outgoing) = match &self {
            Self::List { tenant } => return list(console, store, tenant.clone()).await,
            Self::Pause(schedule) => (schedule, "pause", Schedule::pause),
            Self::Resume(schedule) => (schedule, "resume", Schedule::resume),
            Self::Trigger(schedule) => (schedule, "trigger", Schedule::trigger),
            Self::Remove { schedule, .. } => (schedule, "remove", Schedule::remove),
        };
        let record = schedule.find(store).await?;
        let report = ScheduleReport::of(&record);
        let name = report.as_ref().map_or(&schedule.name, |report| &report.name);
        let name = format!("the schedule {name:?}{}", of_tenant(record.tenant.as_deref()));
        let refused = |why| Err(Stop::Failed(format!("{name} is {why}: see `postroad schedules list`")));
        match self {
            // A node need not read its rule to remove it.
            Self::Remove { yes, .. } => console.confirm(format!("remove {name}"), yes).await?,
            order => match (order, report?.paused) {
                (Self::Pause(_), true) => return refused("paused already"),
                (Self::Resume(_), false) => return refused("not paused, or not yet"),
                _ => {}
            },
        }
        let message = match is_damaged(&record) {
            // Every other order has been refused by now.
            true => InstanceReport::abandonment(&record, "it was removed".into()),
            // The order needs no name, since it is addressed anew.
            false => addressed(order(""), &record),
        };
        ask(console, bus, &record, verb, &name, message).await
    }
}

async fn list(console: &Console, store: &dyn Store, tenant: Option<String>) -> Result {
    let filter = InstanceFilter { kind: Some(InstanceKind::Schedule), tenant, ..InstanceFilter::default() };
    let mut records = Records::new(store, filter);
    let mut table =
        Table::new(console.json, &["SCHEDULE", "TENANT", "RULE", "SENDS", "STATE", "NEXT", "LAST"]);
    while let Some(record) = records.next().await? {
        let tenant = shortened(record.tenant.as_deref().unwrap_or("-"));
        let s = match ScheduleReport::of(&record) {
            Ok(report) => report,
            Err(error) => {
                let data =
                    json!({ "id": record.id, "tenant": record.tenant, "unreadable": error.to_string() });
                table.row(&data, &[&record.id, &tenant, &"?", &"?", &error.fault().name()])?;
                continue;
            }
        };
        let [next, last] = [s.next, s.last].map(|at| at.map(time));
        let data = json!({
            "id": record.id, "name": s.name, "tenant": record.tenant, "rule": s.rule, "sends": s.message,
            "missed": s.missed, "overlap": s.overlap, "paused": s.paused, "running": s.running,
            "next_at": next, "last_at": last,
        });
        let state = match (s.paused, s.running) {
            (true, _) => "paused",
            (_, true) => "running",
            _ => "waiting",
        };
        let [next, last] = [next, last].map(|at| at.unwrap_or("-".into()));
        table.row(&data, &[&s.name, &tenant, &shortened(&s.rule), &s.message, &state, &next, &last])?;
    }
    table.finish("schedules")
}
