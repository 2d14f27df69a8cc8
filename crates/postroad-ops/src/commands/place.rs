//! Which store a command works in: the main one, unless its arguments point to a tenant's.

use clap::{Arg, ArgMatches};
use postroad_core::{Error, InstanceId, faults};
use postroad_engine::Bus;
use postroad_stores::StoreOptions;

use super::console::{Result, say};

/// The commands that can work in a tenant store.
const COMMANDS: [&str; 16] = [
    "doctor",
    "why",
    "trace",
    "status",
    "peek",
    "dlq",
    "queues",
    "messages",
    "groups",
    "removals",
    "sagas",
    "workflows",
    "schedules",
    "events",
    "projections",
    "migrate",
];

#[derive(Debug, Default)]
pub(super) struct Place {
    pub store: Option<String>,
    tenant: Option<String>,
    instance: Option<InstanceId>,
}

impl Place {
    /// Gives `--in` to the commands that take it.
    pub fn offer(parent: clap::Command) -> clap::Command {
        let option =
            Arg::new("in").long("in").value_name("STORE").global(true).help_heading("Global options");
        let option = option.help("Work in this tenant store, as `postroad tenants list` names it");
        parent.mut_subcommands(|command| match COMMANDS.contains(&command.get_name()) {
            true => command.arg(option.clone()),
            false => command,
        })
    }

    /// Reads the innermost subcommand's `--in`, `--tenant` and instance, whichever it has.
    pub fn of(mut matches: &ArgMatches) -> Self {
        if !matches.subcommand_name().is_some_and(|name| COMMANDS.contains(&name)) {
            return Self::default();
        }
        while let Some((_, inner)) = matches.subcommand() {
            matches = inner;
        }
        let text = |name| matches.try_get_one::<String>(name).ok().flatten().cloned();
        Self {
            store: text("in"),
            tenant: text("tenant"),
            instance: text("instance").and_then(|id| id.parse().ok()),
        }
    }

    /// Whether the user has said nothing of where to look.
    pub fn is_unsaid(&self) -> bool {
        self.store.is_none() && self.tenant.is_none() && self.instance.is_none()
    }

    pub async fn bus(&self, main: &Bus) -> Result<Bus> {
        if let Some(store) = &self.store {
            let found = main.in_store(store).await;
            return Ok(found
                .map_err(|error| if error.is(faults::NOT_FOUND) { no_such_store(store) } else { error })?);
        }
        let mut bus = main.clone();
        if let Some(tenant) = &self.tenant {
            match main.tenant(tenant).await {
                // The main store may have dead letters of a tenant that is not listed.
                Err(error) if error.is(faults::UNKNOWN_TENANT) => {
                    say(format!(
                        "warning: the tenant {tenant:?} is not listed, so this looks in the main store"
                    ));
                }
                theirs => bus = main.in_store(theirs?.store_name()).await?,
            }
        }
        match self.instance {
            Some(instance) => Ok(bus.of_instance(instance).await?),
            None => Ok(bus),
        }
    }
}

pub(super) fn no_such_store(name: &str) -> Error {
    // It may be a URL in the wrong place.
    let name = StoreOptions::new(name).to_string();
    faults::NOT_FOUND.error(format!("there is no store {name:?}: `postroad tenants list` names them"))
}
