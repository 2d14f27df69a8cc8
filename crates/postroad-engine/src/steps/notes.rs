//! What a long handler notes on its message. Unlike all else that it does, this is stored at once, and outlasts a
//! failure.

use postroad_core::store::Notes;
use postroad_core::{Error, Result, faults, limits};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::keyring::{Drafts, unreadable};
use crate::messages::decode_json;
use crate::{Json, Step};

fn json(what: &str, value: &impl Serialize, limit: usize) -> Result<Option<String>> {
    let json = Json::raw(value)
        .map_err(|error| faults::INVALID_MESSAGE.error(format!("cannot store {what}: {error}")))?;
    limits::check_size(what, json.get().len(), limit)?;
    Ok(Some(json.get().into()))
}

impl Step {
    /// Stores how far it has come, as JSON of up to 4 KiB, for whoever asks for the message's
    /// [status](crate::MessageHandle::status). Each call is one write.
    pub fn report_progress<T: Serialize>(
        &self,
        progress: &T,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<'_, T> {
        let progress = json("the progress", progress, limits::INLINE_BYTES);
        async move { self.write_notes(Notes { progress: progress?, ..Notes::default() }).await }
    }

    /// Stores up to 1 MiB of JSON that a later attempt gets from [`Step::checkpoint`], after a failure, a crash or a
    /// replay. It does not commit the step's transaction or its sends, so it is for work outside the database.
    pub fn save_checkpoint<T: Serialize>(
        &self,
        checkpoint: &T,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<'_, T> {
        let checkpoint =
            self.is_single().and_then(|()| json("the checkpoint", checkpoint, limits::STATE_BYTES));
        async move { self.write_notes(Notes { checkpoint: checkpoint?, ..Notes::default() }).await }
    }

    /// The checkpoint that was saved last on this message. A batch has none.
    pub async fn checkpoint<T: DeserializeOwned>(&self) -> Result<Option<T>, Error> {
        self.is_single()?;
        let Some(receipt) = self.held.1.first() else { return Ok(None) };
        let notes = self.context.guard(false, self.context.store.notes(receipt.id, Some(*receipt))).await?;
        let Some(json) = notes.checkpoint.map(String::into_bytes) else { return Ok(None) };
        let read = decode_json(&self.context.keys(self.delivery().tenant(), &[&json]).await, &json);
        let what = format!("the checkpoint is not a {}", std::any::type_name::<T>());
        read.map(Some).map_err(|error| unreadable(faults::UNDECODABLE, what, &error))
    }

    fn is_single(&self) -> Result<()> {
        let why =
            "a batch has no checkpoint, since a retry may group its messages otherwise: handle them singly";
        if self.batch { Err(faults::INVALID_MESSAGE.error(why)) } else { Ok(()) }
    }

    async fn write_notes(&self, mut notes: Notes) -> Result<()> {
        let texts =
            notes.progress.iter_mut().chain(&mut notes.checkpoint).map(|it| (self.delivery().tenant(), it));
        Drafts::of(Vec::from_iter(texts)).seal_or_erase(&self.context, None).await?;
        match &self.held {
            (_, receipts) if receipts.is_empty() => Ok(()),
            (node, receipts) => {
                self.context.guard(true, self.context.store.write_notes(*node, receipts, &notes)).await
            }
        }
    }
}
