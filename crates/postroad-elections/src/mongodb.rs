//! A document in MongoDB, swapped by an update that matches the record that was read.

use std::time::Duration;

use async_trait::async_trait;
use mongodb::bson::{Document, doc};
use mongodb::error::{ErrorKind, WriteFailure};
use mongodb::options::{ClientOptions, ConnectionString, ReadConcern, ReadPreference, WriteConcern};
use mongodb::{Client, Collection};
use postroad_core::BoxError;

use crate::record::{DAMAGED, Record};
use crate::register::{DEADLINE, Register, Server};

const DUPLICATE_KEY: i32 = 11000;

pub(crate) struct MongoDb {
    url: ConnectionString,
    name: String,
}

struct Entry {
    collection: Collection<Document>,
    name: String,
    last: Option<String>,
}

impl MongoDb {
    pub(crate) fn open(url: &str, name: &str) -> Result<Self, BoxError> {
        // The driver's error may quote a password that it took for a host or an option.
        let url = ConnectionString::parse(url).map_err(|_| {
            "MongoDB's driver refuses it: check its options, and percent-encode the user and the password"
        })?;
        Ok(Self { url, name: name.to_owned() })
    }
}

#[async_trait]
impl Server for MongoDb {
    async fn connect(&self) -> Result<Box<dyn Register>, BoxError> {
        let mut options = ClientOptions::parse(self.url.clone()).await?;
        // Whatever the URL says: with less, a failover could take back a token that was given out.
        options.write_concern = Some(WriteConcern::majority());
        options.read_concern = Some(ReadConcern::majority());
        options.selection_criteria = Some(ReadPreference::Primary.into());
        // Just within the call's deadline, so that the error says why no server would do.
        options.server_selection_timeout = Some(DEADLINE - Duration::from_millis(500));
        let database = options.default_database.clone().unwrap_or_else(|| "postroad".to_owned());
        let collection = Client::with_options(options)?.database(&database).collection("postroad_elections");
        Ok(Box::new(Entry { collection, name: self.name.clone(), last: None }))
    }
}

#[async_trait]
impl Register for Entry {
    async fn read(&mut self) -> Result<Option<String>, BoxError> {
        let found = self.collection.find_one(doc! { "_id": &self.name }).await?;
        let record = found.map(|found| found.get_str("record").map(str::to_owned));
        self.last = record.transpose().map_err(|_| DAMAGED)?;
        Ok(self.last.clone())
    }

    async fn swap(&mut self, record: &Record) -> Result<bool, BoxError> {
        let text = record.text()?;
        if let Some(last) = &self.last {
            let unchanged = doc! { "_id": &self.name, "record": last };
            let update = self.collection.update_one(unchanged, doc! { "$set": { "record": text } });
            return Ok(update.await?.matched_count == 1);
        }
        let Err(error) = self.collection.insert_one(doc! { "_id": &self.name, "record": text }).await else {
            return Ok(true);
        };
        match &*error.kind {
            ErrorKind::Write(WriteFailure::WriteError(failure)) if failure.code == DUPLICATE_KEY => Ok(false),
            _ => Err(error.into()),
        }
    }
}
