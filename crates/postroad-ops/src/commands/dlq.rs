//! `postroad dlq`. The copies of a published message share its id, so one id can name several dead letters.

use postroad_core::store::{Filter, Shelf, Store};
use postroad_core::{MessageId, faults};

use super::bulk::{Change, Consent};
use super::console::{Console, Result, Table, print, print_json, say};
use super::listing::{Body, Listed, Listing};
use super::selection::{Selection, check_queue};
use super::text::{labelled, shortened};

#[derive(Debug, clap::Subcommand)]
pub(super) enum Dlq {
    /// List dead letters, oldest first
    List {
        #[command(flatten)]
        selection: Selection,
        /// Show at most this many [default: all]
        #[arg(long, short = 'n', value_name = "COUNT")]
        limit: Option<usize>,
    },
    /// Show a dead letter's body, its headers and each attempt's error
    Show {
        #[arg(value_name = "ID", value_parser = id, required = true)]
        ids: Vec<MessageId>,
        #[command(flatten)]
        selection: Selection,
    },
    /// Put dead letters back in their queues, with fresh attempts
    Replay(Bulk),
    /// Remove dead letters for good
    Purge(Bulk),
}

#[derive(Debug, clap::Args)]
pub(super) struct Bulk {
    /// Only those with these ids [default: all that the options pick]
    #[arg(value_name = "ID", value_parser = id)]
    ids: Vec<MessageId>,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    consent: Consent,
}

fn id(text: &str) -> Result<MessageId, &'static str> {
    text.parse().map_err(|_| "expected a UUID, as in the first column of `postroad dlq list`")
}

impl Dlq {
    pub(super) async fn run(self, console: &Console, store: &dyn Store) -> Result {
        let (change, Bulk { ids, selection, consent }) = match self {
            Self::List { selection, limit } => {
                return list(console, store, &selection.filter(store).await?, limit).await;
            }
            Self::Show { ids, selection } => {
                return show(console, store, &filters(store, ids, selection).await?).await;
            }
            Self::Replay(bulk) => (Change::Replay, bulk),
            Self::Purge(bulk) => (Change::Purge, bulk),
        };
        let targets = filters(store, ids, selection).await?.into_iter().map(|filter| (Shelf::Dead, filter));
        change.apply(console, store, "dead letter", targets.collect(), &consent).await
    }
}

/// One filter for each id, all of which must match, so that a wrong one stops the command before it acts.
async fn filters(store: &dyn Store, ids: Vec<MessageId>, selection: Selection) -> Result<Vec<Filter>> {
    let filter = selection.filter(store).await?;
    if ids.is_empty() {
        check_queue(store, filter.queue.as_deref()).await?;
        return Ok(vec![filter]);
    }
    let mut filters = Vec::<Filter>::new();
    for id in ids {
        let filter = Filter { id: Some(id), ..filter.clone() };
        if store.count(Shelf::Dead, &filter).await?.count == 0 {
            let message = format!("no dead letter matches {id}: `postroad dlq list` lists them");
            return Err(faults::NOT_FOUND.error(message).into());
        }
        if filters.iter().all(|earlier| earlier.id != filter.id) {
            filters.push(filter);
        }
    }
    Ok(filters)
}

async fn list(console: &Console, store: &dyn Store, filter: &Filter, limit: Option<usize>) -> Result {
    let mut listing = Listing::new(store, Shelf::Dead, filter).await?;
    let header = ["ID", "QUEUE", "TYPE", "KEY", "DIED", "ATTEMPTS", "LAST ERROR"];
    let mut table = Table::new(console.json, &header);
    let (mut found, limit) = (0, limit.unwrap_or(usize::MAX));
    while let Some(m) = listing.next().await? {
        found += 1;
        if found > limit {
            break;
        }
        let key = shortened(m.key.as_deref().unwrap_or("-")) + if m.holds_key { " (held)" } else { "" };
        let error = shortened(m.errors.last().map_or("-", |failed| &failed.error));
        table.row(&m, &[&m.id, &m.queue, &m.name, &key, &m.due, &m.attempts, &error])?;
    }
    if found == 0 {
        check_queue(store, filter.queue.as_deref()).await?;
    }
    table.finish("dead letters")?;
    if found > limit {
        say("there are more: raise --limit to see them");
    }
    Ok(())
}

async fn show(console: &Console, store: &dyn Store, filters: &[Filter]) -> Result {
    let mut gap = "";
    for filter in filters {
        let mut listing = Listing::new(store, Shelf::Dead, filter).await?;
        while let Some(letter) = listing.next().await? {
            if console.json { print_json(&letter) } else { print(format!("{gap}{}", described(letter))) }?;
            gap = "\n";
        }
    }
    Ok(())
}

fn described(m: Listed) -> String {
    let mut fields = vec![
        ("id", Some(m.id.to_string())),
        ("given id", m.given_id),
        ("type", Some(m.name)),
        ("queue", Some(m.queue)),
        ("subscription", m.subscription),
        ("key", m.key),
        ("holds key", m.holds_key.then(|| "yes: its later messages wait".into())),
        ("tenant", m.tenant),
        ("sent", Some(m.sent_at)),
        ("died", Some(m.due)),
        ("expires", m.expires_at),
        ("conversation", m.conversation.map(|id| id.to_string())),
        ("caused by", m.causation.map(|id| id.to_string())),
        ("unreadable", m.unreadable_meta),
    ];
    fields.extend(m.headers.iter().map(|(name, value)| ("header", Some(format!("{name}={value}")))));
    fields.push(("content type", Some(m.content_type)));
    let body = if matches!(m.body, Body::Hex(_)) { "body in hex" } else { "body" };
    fields.push((body, Some(m.body.text().into())));
    fields.extend(m.errors.iter().map(|failed| {
        let fault = format!(" [{} {}]", failed.fault, failed.fault_name.unwrap_or("unknown"));
        ("attempt", Some(format!("{} at {}: {}{fault}", failed.attempt, failed.at, failed.error)))
    }));
    labelled(fields)
}
