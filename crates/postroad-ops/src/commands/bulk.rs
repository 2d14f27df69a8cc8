//! Replaying and purging: count, ask, and then work in short transactions on only what was counted.

use postroad_core::store::{Filter, Shelf, Store, Wake};
use serde_json::json;

use super::console::{Console, Result, progress, say};
use super::text::counted;

const BATCH: usize = 500;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(super) struct Consent {
    /// Count what matches, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    Replay,
    Purge,
}

impl Change {
    /// Changes the `thing`s that `targets` pick.
    pub(super) async fn apply(
        self,
        console: &Console,
        store: &dyn Store,
        thing: &str,
        mut targets: Vec<(Shelf, Filter)>,
        consent: &Consent,
    ) -> Result {
        let (verb, past) = if self == Self::Replay { ("replay", "replayed") } else { ("purge", "purged") };
        let mut matched = 0;
        for (shelf, filter) in &mut targets {
            let tally = store.count(*shelf, filter).await?;
            filter.through = Some(tally.last_position);
            matched += tally.count;
        }
        let queue = targets.first().and_then(|(_, filter)| filter.queue.as_ref());
        let place = queue.map(|queue| format!(" of queue {queue:?}")).unwrap_or_default();
        let some = |count| format!("{}{place}", counted(count, thing));

        let mut changed = 0;
        if matched > 0 && !consent.dry_run {
            console.confirm(format!("{verb} {}", some(matched)), consent.yes).await?;
            if let Err(error) = self.in_batches(store, &targets, matched, &mut changed).await {
                say(format!("{past} {} in {} before an error", some(changed), console.place()));
                return Err(error);
            }
        }
        let sentence = match consent.dry_run {
            true => format!("would {verb} {}", some(matched)),
            false => format!("{past} {}", some(changed)),
        };
        console.done(sentence, json!({ "matched": matched, past: changed, "dry_run": consent.dry_run }))
    }

    async fn in_batches(
        self,
        store: &dyn Store,
        targets: &[(Shelf, Filter)],
        matched: u64,
        changed: &mut u64,
    ) -> Result {
        let bar = progress(Some(matched));
        for (shelf, filter) in targets {
            loop {
                let count = match self {
                    Self::Replay => store.replay(filter, BATCH).await?,
                    Self::Purge => store.purge(*shelf, filter, BATCH).await?,
                };
                // A short batch is not the end: it may have lost rows to a node.
                if count == 0 {
                    break;
                }
                store.announce(Wake::MESSAGES | Wake::HOLDS | Wake::TIMERS | Wake::PURGED);
                *changed += count as u64;
                bar.set_message(format!("{changed} of {matched}"));
                bar.set_position(*changed);
            }
        }
        Ok(())
    }
}
