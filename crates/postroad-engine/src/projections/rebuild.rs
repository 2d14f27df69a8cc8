//! What only the first agent of a reader does: it makes a rebuild's tables, switches to them, and tidies up.

use postroad_core::readers::{RECORD, ReaderState};
use postroad_core::store::{EventWork, Folder, Shadow, Transaction};
use postroad_core::{Error, Result, faults, hash, limits};
use tokio::time::Instant;

use super::Definition;
use super::batch::opened;
use super::definition::{position, shard_of};
use super::fold::{Pass, Work, passes};
use super::records::{self, IDLE, undo};
use super::worker::Worker;
use crate::agents::commit;
use crate::context::Context;
use crate::events::log_page;
use crate::steps::Output;

const CLEARED_AT_ONCE: usize = 5_000;

pub(super) fn shadow_id(name: &str, generation: i64) -> i64 {
    hash(&[name, &generation.to_string()])
}

/// Works on the tables of a generation, if there is one and the definition has any.
pub(super) async fn shadow(
    work: &mut dyn EventWork,
    Definition { name, tables, .. }: &Definition,
    act: Shadow,
    generation: Option<i64>,
) -> Result<()> {
    match generation.filter(|_| !tables.is_empty()) {
        Some(generation) => work.shadow(act, shadow_id(name, generation), tables).await,
        None => Ok(()),
    }
}

/// Removes some documents of these folders, and returns whether that were all.
pub(super) async fn clear(context: &Context, folders: &[Folder]) -> Result<bool> {
    for folder in folders {
        if context.guard(true, context.store.clear(folder, CLEARED_AT_ONCE)).await? == CLEARED_AT_ONCE {
            return Ok(false);
        }
    }
    Ok(true)
}

#[derive(Clone, Copy)]
enum Chore {
    /// Removes what is left of a generation.
    Tidy(i64),
    Prepare(i64),
    Switch(i64),
    Grow,
    /// Begins the rebuild that makes anew what an erasure has dropped.
    FillGaps,
}

impl Worker {
    fn chore(&self, state: &ReaderState, head: u64) -> Option<Chore> {
        let (ReaderState { record, checkpoints, .. }, near) = (state, self.definition.batch as u64);
        let is_troubled = checkpoints.iter().any(|checkpoint| checkpoint.trouble.is_some());
        let Some(rebuild) = &record.rebuild else {
            // A shard divides at any time, but streams can change shards only between equal checkpoints.
            let (now, wanted) = (record.shards, self.definition.shards);
            let is_level =
                checkpoints.iter().all(|checkpoint| checkpoint.position == checkpoints[0].position);
            let grows = wanted > now && !is_troubled && (wanted.is_multiple_of(now) || is_level);
            let other = grows.then_some(Chore::Grow).or(record.has_gaps.then_some(Chore::FillGaps));
            return record.litter.first().copied().map(Chore::Tidy).or(other);
        };
        if !rebuild.prepared {
            return Some(
                record.litter.first().copied().map_or(Chore::Prepare(rebuild.generation), Chore::Tidy),
            );
        }
        // The other agents are seldom level at one moment, so the switch applies their last events itself.
        let slack =
            |shard: usize| if shard.is_multiple_of(self.definition.shards as usize) { 0 } else { near };
        let is_ready = checkpoints
            .iter()
            .enumerate()
            .all(|(shard, checkpoint)| checkpoint.position <= checkpoint.rebuilt + slack(shard))
            && (!record.inline || is_troubled || head <= state.position() + near);
        (is_ready && state.open_errors() == 0).then_some(Chore::Switch(rebuild.generation))
    }

    pub async fn tend(&mut self, head: u64) -> Result<bool> {
        let chore =
            self.chore(&self.state, head).filter(|_| self.setback.is_none_or(|(_, at)| at <= Instant::now()));
        let Some(chore) = chore else { return Ok(false) };
        let name = &self.definition.name;
        if let Chore::Tidy(generation) = chore
            && !clear(&self.context, &[Folder::view(name, generation), Folder::errors(name, generation)])
                .await?
        {
            return Ok(true);
        }
        let result = self.alone(chore, head).await;
        self.doubt();
        let Err(error) = result else {
            self.setback = None;
            return Ok(true);
        };
        let failures = self.setback.map_or(1, |(failures, _)| failures + 1);
        self.setback = Some((failures, self.retry_at(failures)));
        // A lock that could not be had once is nothing to page anyone for.
        if passes(&error) && failures < 5 || self.state.record.rebuild.is_none() {
            return Err(error);
        }
        self.set_obstacle(0, Some(error)).await.map(|()| false)
    }

    async fn alone(&self, chore: Chore, head: u64) -> Result<()> {
        let (context, definition) = (&self.context, &self.definition);
        let idle = definition.timeout.saturating_add(IDLE);
        let (mut transaction, mut state) = records::alone(context, &definition.name, idle).await?;
        if state.record != self.state.record || self.chore(&state, head).is_none() {
            return transaction.rollback().await;
        }
        let mut output = Output::default();
        match self.carry_out(chore, &mut transaction, &mut state, &mut output).await {
            Ok(()) => records::save(context, self.lease.as_ref(), transaction, &state, output).await,
            Err(error) if error.is(faults::STEP_TIMED_OUT) || error.is(faults::STEP_PANICKED) => Err(error),
            Err(error) => undo(transaction, error).await,
        }
    }

    async fn carry_out(
        &self,
        chore: Chore,
        transaction: &mut Box<dyn Transaction>,
        state: &mut ReaderState,
        output: &mut Output,
    ) -> Result<()> {
        let (work, definition, record) = (&mut **transaction, &self.definition, &mut state.record);
        match chore {
            Chore::Tidy(generation) => {
                record.litter.retain(|other| *other != generation);
                shadow(work, definition, Shadow::Drop, Some(generation)).await
            }
            Chore::Prepare(generation) => {
                record
                    .rebuild
                    .iter_mut()
                    .for_each(|rebuild| (rebuild.prepared, rebuild.obstacle) = (true, None));
                shadow(work, definition, Shadow::Create, Some(generation)).await
            }
            Chore::Switch(generation) => {
                record.litter.push(record.generation);
                (record.generation, record.rebuild) = (generation, None);
                shadow(work, definition, Shadow::Switch, Some(generation)).await?;
                self.level(work, state, output).await?;
                shadow(work, definition, Shadow::Drop, Some(generation)).await
            }
            Chore::FillGaps => {
                state.begin_rebuild(self.now());
                Ok(())
            }
            Chore::Grow => {
                for shard in record.shards..definition.shards {
                    let mut checkpoint = state.checkpoints[(shard % record.shards) as usize].clone();
                    checkpoint.version = 0;
                    state.checkpoints.push(checkpoint);
                }
                record.shards = definition.shards;
                Ok(())
            }
        }
    }

    /// Applies to the new version all that the old one had and it lacks, so that nobody sees it go back.
    async fn level(
        &self,
        work: &mut dyn EventWork,
        state: &mut ReaderState,
        output: &mut Output,
    ) -> Result<()> {
        let ReaderState { record, checkpoints, .. } = state;
        let head = if record.inline { self.context.head().await? } else { 0 };
        let gaps = checkpoints.iter().map(|checkpoint| (checkpoint.rebuilt, checkpoint.position.max(head)));
        let gap = gaps.filter(|(from, to)| from < to).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let (mut after, end) = gap.unwrap_or_default();
        let era = work.era().await?;
        while after < end {
            let page = log_page(&self.context, era, after, self.definition.batch).await?;
            after = page.last().map_or(u64::MAX, position);
            let mut events = Vec::from_iter(page.into_iter().filter_map(|stored| {
                let (checkpoint, at) =
                    (&checkpoints[shard_of(&stored.stream, record.shards)], position(&stored));
                let is_lacking = checkpoint.rebuilt < at && at <= checkpoint.position.max(head);
                is_lacking
                    .then(|| self.sift(stored, (at > checkpoint.position).then_some(record.generation)))
                    .flatten()
            }));
            self.context.unlock_events(&mut events, None).await;
            let pass = Pass::new(&self.context, &self.definition, record);
            pass.apply(Work::Open(work), output, &events, None).await.map_err(|failed| failed.error)?;
        }
        for checkpoint in checkpoints.iter_mut().filter(|checkpoint| checkpoint.position < head) {
            (checkpoint.position, checkpoint.moved, checkpoint.trouble) = (head, self.now(), None);
        }
        Ok(())
    }

    /// Notes why the rebuild cannot go on, or that it can. It only shares the lock, since that may be the obstacle.
    pub async fn set_obstacle(&mut self, shard: usize, error: Option<Error>) -> Result<()> {
        let (name, text) =
            (&self.definition.name, error.as_ref().map(|error| limits::error_text(error.message())));
        if let (Some(error), Some(why)) = (&error, &text) {
            let message = format!("the rebuild of {name:?} cannot go on: {why}");
            self.context.monitor.count_error(error);
            self.context.monitor.report(name, &faults::SWITCH_BLOCKED.error(message));
        }
        let mut state = self.state.clone();
        let Some(rebuild) = state.record.rebuild.as_mut().filter(|rebuild| rebuild.obstacle != text) else {
            return Ok(());
        };
        rebuild.obstacle = text;
        let mut transaction = opened(self.begin(shard, None)).await?;
        if let Err(error) = records::put(&mut *transaction, &[state.row(RECORD)], None).await {
            return undo(transaction, error).await;
        }
        commit(&self.context, self.lease.as_ref(), transaction, Output::default()).await?;
        self.reload().await
    }
}
