//! What is done with events inside a transaction: a step's, a reader's or the user's.

use async_trait::async_trait;
use postroad_core::events::{Appending, Stream, Written};
use postroad_core::readers::ReaderRow;
use postroad_core::store::*;
use postroad_core::{MessageId, Result};

use super::{READERS, appends, documents, pages};
use crate::sql::commits::StepTransaction;
use crate::sql::params;

#[async_trait]
impl EventWork for StepTransaction<'_> {
    fn connection(&mut self) -> &mut AnyConnection {
        self.0.connection()
    }

    async fn era(&mut self) -> Result<Option<Era>> {
        super::era(&mut *self.0).await
    }

    async fn append(&mut self, appends: &[Appending]) -> Result<Vec<Written>> {
        appends::append(&mut *self.0, appends).await
    }

    async fn tails(&mut self, streams: &[MessageId]) -> Result<Vec<Tail>> {
        appends::tails(&mut *self.0, streams).await
    }

    async fn stream(&mut self, stream: &Stream, after: u64, limit: usize) -> Result<StreamPage> {
        pages::stream(&mut *self.0, stream, after, limit).await
    }

    async fn lock_reader(&mut self, name: &str, lock: ReaderLock) -> Result<Vec<ReaderRow>> {
        self.0.lock_reader(name, lock).await?;
        self.0.query(&format!("{READERS} where name = $1 order by part"), params![name]).await
    }

    async fn put_reader(&mut self, rows: &[ReaderRow]) -> Result<bool> {
        for ReaderRow { name, part, version, state } in rows {
            let sql = match version {
                0 => "insert into postroad.readers values ($1, $2, $3 + 1, $4) on conflict do nothing",
                _ => {
                    "update postroad.readers set version = $3 + 1, state = $4 where name = $1 and part = $2 and version = $3"
                }
            };
            if self.0.execute(sql, params![&**name, *part, *version, &**state]).await? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn remove_reader(&mut self, name: &str) -> Result<()> {
        self.0.execute("delete from postroad.readers where name = $1", params![name]).await.map(drop)
    }

    async fn documents(&mut self, folder: &Folder, keys: &[Key], lock: bool) -> Result<Vec<(Key, String)>> {
        documents::get(&mut *self.0, folder, keys, lock).await
    }

    async fn put_documents(&mut self, folder: &Folder, documents: &[(Key, Option<String>)]) -> Result<()> {
        documents::put(&mut *self.0, folder, documents).await
    }

    async fn shadow(&mut self, act: Shadow, id: i64, tables: &[String]) -> Result<()> {
        self.0.shadow(act, id, tables).await
    }

    async fn refresh(&mut self, view: &str) -> Result<()> {
        self.0.refresh(view).await
    }
}

#[async_trait]
impl Borrowed for StepTransaction<'_> {
    async fn keep(self: Box<Self>) -> Result<()> {
        self.0.finish(None).await
    }
}
