//! `memory://NAME`: records that last as long as the process, for tests and the simulator.

use std::collections::BTreeMap;
use std::sync::Mutex;

use async_trait::async_trait;
use postroad_core::{BoxError, lock};

use crate::election::record_name;
use crate::record::Record;
use crate::register::{Register, Server};

static RECORDS: Mutex<BTreeMap<String, Option<String>>> = Mutex::new(BTreeMap::new());

/// Replaces or deletes the record of `app` at `memory://{place}`, as an accident would on a real server.
pub fn overwrite(place: &str, app: &str, text: Option<&str>) {
    lock(&RECORDS).insert(Memory::open(place, &record_name(app)).key, text.map(str::to_owned));
}

#[derive(Clone)]
pub(crate) struct Memory {
    key: String,
    last: Option<String>,
}

impl Memory {
    pub(crate) fn open(place: &str, name: &str) -> Self {
        Self { key: format!("{place}/{name}"), last: None }
    }
}

#[async_trait]
impl Server for Memory {
    async fn connect(&self) -> Result<Box<dyn Register>, BoxError> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait]
impl Register for Memory {
    async fn read(&mut self) -> Result<Option<String>, BoxError> {
        self.last = lock(&RECORDS).get(&self.key).cloned().flatten();
        Ok(self.last.clone())
    }

    async fn swap(&mut self, record: &Record) -> Result<bool, BoxError> {
        let mut records = lock(&RECORDS);
        let stored = records.entry(self.key.clone()).or_default();
        let unchanged = *stored == self.last;
        if unchanged {
            *stored = Some(record.text()?);
        }
        Ok(unchanged)
    }
}
