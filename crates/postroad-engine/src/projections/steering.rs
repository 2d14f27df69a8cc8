//! What an operator can tell a reader.

use postroad_core::readers::{ReaderKind, ReaderState};
use postroad_core::store::{Folder, Shadow};
use postroad_core::{Result, Timestamp, faults};

use super::handle::unfit;
use super::rebuild::{clear, shadow_id};
use super::records::{self, IDLE, Note};
use super::running::place_of;
use super::{PassedEvent, ProjectionHandle, passed};
use crate::agents::commit;
use crate::context::Context;
use crate::events::log_page;
use crate::steps::Output;

impl ProjectionHandle {
    async fn steer(
        &self,
        change: impl FnMut(&mut ReaderState, Timestamp) -> Result<Option<Note>> + Send,
    ) -> Result<()> {
        let (context, name) = self.place().await?;
        let steered = Box::pin(records::steer(&context, &name, change)).await;
        steered.inspect_err(|error| context.monitor.count_error(error))
    }

    /// When this returns, it applies nothing more, inline or for a rebuild, until it is resumed.
    pub async fn pause(&self) -> Result<()> {
        self.steer(|state, _| {
            state.record.paused = true;
            Ok(None)
        })
        .await
    }

    pub async fn resume(&self) -> Result<()> {
        self.steer(|ReaderState { record, checkpoints, .. }, now| {
            if std::mem::take(&mut record.paused) && record.kind != ReaderKind::Materialized {
                checkpoints.iter_mut().for_each(|checkpoint| checkpoint.moved = now);
            }
            Ok(None)
        })
        .await
    }

    /// Passes the event at which it is failing, and records that, with the reason. A rebuild tries that event too,
    /// and does not count it as an error.
    pub async fn skip(&self, position: u64, why: &str) -> Result<PassedEvent> {
        let shard_at = |state: &ReaderState| {
            let fails =
                |c: &postroad_core::readers::Checkpoint| c.trouble.is_some() && c.position + 1 == position;
            let shard = state.checkpoints.iter().position(fails).filter(|_| state.record.kind.follows());
            shard.ok_or_else(|| {
                unfit(
                    state,
                    &format!("is not failing at position {position}: see `postroad projections list`"),
                )
            })
        };
        let (context, name) = self.place().await?;
        shard_at(&records::load(&context, &name).await?.ok_or_else(|| records::missing(&context, &name))?)?;
        let event = Box::pin(log_page(&context, None, position - 1, 1)).await?.swap_remove(0);
        let skipped = PassedEvent::new(&event, why, records::now(&context).await?);
        let noted = self.steer(|state, now| {
            let shard = shard_at(state)?;
            let checkpoint = &mut state.checkpoints[shard];
            (checkpoint.position, checkpoint.moved, checkpoint.trouble) = (position, now, None);
            Ok(Some((Folder::skips(&name), passed::key(position), skipped.stored())))
        });
        noted.await.map(|()| skipped)
    }

    /// Has its agents build it anew from the first event, beside the live version, and then switch to that.
    /// A materialized view is refreshed at once.
    pub async fn rebuild(&self) -> Result<()> {
        self.steer(|state, started| {
            match (state.record.kind, &state.record.rebuild) {
                (ReaderKind::Materialized, _) => state.record.generations += 1,
                (ReaderKind::Projection | ReaderKind::View, None) => state.begin_rebuild(started),
                (_, None) => return Err(unfit(state, "cannot be rebuilt, since what it has done cannot be replaced")),
                (_, Some(_)) => return Err(faults::ALREADY_REBUILDING.error(format!("{:?} is being rebuilt", state.name))),
            }
            Ok(None)
        })
        .await
    }

    /// Ends a rebuild. The live version stays as it is.
    pub async fn cancel_rebuild(&self) -> Result<()> {
        self.steer(|state, _| {
            let rebuild = state.record.rebuild.take().ok_or_else(|| unfit(state, "is not being rebuilt"))?;
            state.record.has_gaps |= rebuild.fills_gaps;
            state.record.litter.extend(rebuild.prepared.then_some(rebuild.generation));
            Ok(None)
        })
        .await
    }

    /// Lets a rebuild switch without the events that it has so far failed to apply, and returns how many they are.
    pub async fn accept_errors(&self) -> Result<u64> {
        let mut errors = 0;
        let accepted = self.steer(|state, _| {
            errors = state.errors();
            let refused = unfit(state, "is not being rebuilt");
            state.record.rebuild.as_mut().ok_or(refused)?.accepted = errors;
            Ok(None)
        });
        accepted.await.map(|()| errors)
    }

    /// Forgets one that no node has any more: its checkpoint, and a view's documents. Your tables stay as they are.
    pub async fn remove(&self) -> Result<()> {
        let (context, name) = self.place().await?;
        let state = records::load(&context, &name).await?.ok_or_else(|| records::missing(&context, &name))?;
        if state.record.kind == ReaderKind::Capture {
            return Err(unfit(
                &state,
                "has a slot in its source: remove both with `postroad capture --remove`",
            ));
        }
        let board = context.main().store.board(name.rsplit_once('/').unwrap_or_default().0, None).await?;
        if board.agents.keys().chain(board.leases.keys()).any(|uri| place_of(uri, &name).is_some()) {
            return Err(unfit(
                &state,
                "would begin again from the first event: first deploy its app without it",
            ));
        }
        Box::pin(remove(&context, &name)).await
    }
}

pub(super) async fn remove(context: &Context, name: &str) -> Result<()> {
    let (mut transaction, ReaderState { record, .. }) = records::alone(context, name, IDLE).await?;
    let mut folders = vec![Folder::skips(name)];
    for generation in record
        .litter
        .into_iter()
        .chain(record.rebuild.map(|rebuild| rebuild.generation))
        .chain([record.generation])
    {
        folders.extend([Folder::view(name, generation), Folder::errors(name, generation)]);
        transaction.shadow(Shadow::Drop, shadow_id(name, generation), &[]).await?;
    }
    transaction.remove_reader(name).await?;
    commit(context, None, transaction, Output::default()).await?;
    while !clear(context, &folders).await? {}
    Ok(())
}
