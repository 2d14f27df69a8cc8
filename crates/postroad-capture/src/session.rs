//! One attempt at running a capture: it takes its turn, finds or makes its position, and follows the log.

use std::convert::Infallible;
use std::time::Duration;

use postroad_core::readers::SourcePosition;
use postroad_core::{Error, Result, faults};
use postroad_engine::{Bus, Lease, Tap};
use tokio::time::{interval, sleep};

use crate::connecting;
use crate::outbox::Outbox;
use crate::replication::Replication;
use crate::rows::Table;
use crate::source::{SESSION, Source, interrupted, refused};
use crate::{Capture, IfGone, following, snapshot};

/// What a failed attempt had found out.
#[derive(Default)]
pub(crate) struct Attempt {
    /// This or an earlier one has seen its record, so if that is missing it was removed.
    is_known: bool,
    had_turn: bool,
    held: Option<u64>,
}

impl Attempt {
    /// Stores the error for operators, unless that would disturb another process that is getting on.
    pub async fn note(&self, capture: &Capture, bus: &Bus, error: &Error) -> Result<()> {
        if error.is_transient() || error.is(faults::LEASE_LOST) {
            return Ok(());
        }
        Tap::find(bus, &capture.name).await?;
        let mut tap = Tap::open(bus, &capture.name, None).await?;
        if self.had_turn || tap.is_still() { tap.stand(Some(error), self.held).await } else { Ok(()) }
    }
}

/// That of its publication too. No two captures have the same, though they have one name in two stores.
pub(crate) fn slot_name(name: &str, tap: &Tap) -> String {
    let plain =
        name.chars().take(40).map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' });
    format!("postroad_{}_{:08x}", String::from_iter(plain), tap.generation())
}

pub(crate) async fn run(
    capture: &Capture,
    bus: &Bus,
    lease: Option<&Lease>,
    attempt: &mut Attempt,
) -> Result<Infallible> {
    (attempt.had_turn, attempt.held) = (false, None);
    if attempt.is_known {
        Tap::find(bus, &capture.name).await?;
    }
    let mut source = Source::connect(capture, SESSION).await?;
    let (version, mut tables) = (source.check().await?, Vec::<Table>::new());
    for name in &capture.tables {
        let table = source.table(name).await?;
        tables.extend(tables.iter().all(|other| other.id != table.id).then_some(table));
    }
    let mut tap = Tap::open(bus, &capture.name, lease).await?;
    let slot = slot_name(&capture.name, &tap);
    attempt.is_known = true;
    check_kept(capture, &mut source, &tap, &tables).await?;
    while !source.lock(&slot).await? {
        let waiting = interrupted(format!("another process has the slot {slot}, so this one stands by"));
        Tap::monitor(bus).report(&capture.name, &waiting);
        sleep(Duration::from_millis(500)).await;
    }
    attempt.had_turn = true;
    source.free_slot(&slot).await?;
    loop {
        attempt.held = source.slot(&slot).await?.map(|slot| slot.held);
        tap.reload().await?;
        // This also fences out whoever had the turn before.
        tap.stand(None, attempt.held).await?;
        if !tap.is_paused() {
            break;
        }
        sleep(Duration::from_secs(1)).await;
    }

    check_kept(capture, &mut source, &tap, &tables).await?;
    let (mut outbox, system) = (Outbox::new(capture, bus, tap), source.system().await?);
    let names = Vec::from_iter(tables.iter().map(|table| table.name.clone()));
    let mut wants_snapshot = capture.snapshot || outbox.position.owes_snapshot;
    let mut replication = connecting::with(capture, |_, url| Replication::connect(url)).await?;
    let (timeline, fork) = replication.timeline(outbox.position.timeline).await?;
    let reached = outbox.position.lsn.max(outbox.position.partial.unwrap_or_default().0);
    // It is stored, since the log will grow past the position again.
    if outbox.position.system == system && !outbox.position.is_void && fork.min(source.end().await?) < reached
    {
        outbox.position.is_void = true;
        outbox.flush().await?;
    }
    if outbox.position.lsn > 0
        && let Some(why) = gone(&mut source, &outbox.position, &system, &tables).await?
    {
        let gone = format!("the position of the capture {:?} is gone, since {why}", capture.name);
        match capture.if_gone {
            IfGone::Stop => return Err(faults::POSITION_GONE.error(gone)),
            IfGone::Earliest => Tap::monitor(bus).report(
                &capture.name,
                &faults::POSITION_GONE.error(format!("{gone}: it takes a fresh snapshot")),
            ),
            IfGone::Latest => Tap::monitor(bus).report(
                &capture.name,
                &faults::CHANGES_LOST.error(format!("data loss: {gone}, and it goes on from now")),
            ),
        }
        (outbox.position.lsn, wants_snapshot) = (0, capture.if_gone == IfGone::Earliest);
    }
    if let Some(added) = names
        .iter()
        .find(|name| capture.snapshot && outbox.position.lsn > 0 && !outbox.position.tables.contains(name))
    {
        return Err(refused(format!(
            "{added} was not in the snapshot of the capture {:?}: give it a capture of its own",
            capture.name
        )));
    }
    if outbox.position.lsn == 0 {
        if wants_snapshot {
            source.check_readable(&tables).await?;
        }
        let (slot, tables) = (slot.clone(), names.clone());
        outbox.position = SourcePosition {
            system,
            slot,
            tables,
            owes_snapshot: wants_snapshot,
            ..SourcePosition::default()
        };
        outbox.flush().await?;
    }
    source.publish(&slot, &tables, version).await?;
    (outbox.position.tables, outbox.position.timeline) = (names, timeline);
    if outbox.position.lsn == 0 {
        source.drop_slot(&slot).await?;
        source.check_room().await?;
        let (lsn, exported) = create_slot(&mut source, &mut replication, &mut outbox, version >= 17).await?;
        if wants_snapshot {
            snapshot::send(&mut source, &mut outbox, &tables, &exported, lsn).await?;
        }
        (outbox.position.lsn, outbox.position.owes_snapshot) = (lsn, false);
    }
    outbox.flush().await?;
    replication.start(&slot, outbox.position.lsn).await?;
    tracing::info!(target: "postroad", capture = capture.name, slot, lsn = pg_walstream::format_lsn(outbox.position.lsn), "capturing");
    following::follow(source, replication, outbox, &tables).await
}

/// Refuses to give up a table unasked, as a second capture that has the same name would.
async fn check_kept(capture: &Capture, source: &mut Source, tap: &Tap, tables: &[Table]) -> Result<()> {
    let Some(position) = tap.position().filter(|position| position.lsn > 0) else { return Ok(()) };
    source.left_out(&position.slot, tables, &capture.without).await?.map_or(Ok(()), |table| {
        Err(refused(format!(
            "the capture {:?} also has {table}, whose changes would be lost: name that too, or give this one \
             another name, or stop capturing it with --without {table}",
            capture.name
        )))
    })
}

async fn create_slot(
    source: &mut Source,
    replication: &mut Replication,
    outbox: &mut Outbox<'_>,
    fails_over: bool,
) -> Result<(u64, String)> {
    let (slot, mut pulse) = (outbox.position.slot.clone(), interval(Tap::PULSE));
    let mut creating = std::pin::pin!(replication.create_slot(&slot, fails_over));
    pulse.tick().await;
    loop {
        tokio::select! {
            made = &mut creating => return made,
            _ = pulse.tick() => {
                let waiting = interrupted("a new slot waits until each transaction that was writing has ended");
                Tap::monitor(outbox.bus).report(&outbox.capture.name, &waiting);
                source.end().await?;
                outbox.tap.stand(Some(&waiting), None).await?;
            }
        }
    }
}

/// Why the source cannot give all the changes after a position, if it cannot.
pub(crate) async fn gone(
    source: &mut Source,
    position: &SourcePosition,
    system: &str,
    tables: &[Table],
) -> Result<Option<String>> {
    let SourcePosition { slot: name, lsn, .. } = position;
    Ok(match (source.slot(name).await?, source.published(name).await?) {
        _ if position.system != system => Some("the source is another database".into()),
        (None, _) => Some(format!("its slot {name} is no longer there")),
        (Some(slot), _) if slot.is_lost => {
            Some(format!("its slot {name} was invalidated, as by max_slot_wal_keep_size"))
        }
        (Some(slot), _) if slot.confirmed > *lsn => {
            Some(format!("its slot {name} has moved past it, as after a restore of the store"))
        }
        _ if position.is_void => {
            Some("the source has gone back to before it, by a restore or a failover".into())
        }
        (_, None) => Some(format!("its publication {name} was dropped or altered")),
        (_, Some(ids)) => {
            let left =
                tables.iter().find(|table| position.tables.contains(&table.name) && !ids.contains(&table.id));
            left.map(|table| format!("{} has left its publication, as when a table is made anew", table.name))
        }
    })
}
