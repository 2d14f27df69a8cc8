//! A string in Redis, swapped by a script that compares it with the one that was read.
//!
//! The key has no time to live, because the token must outlast every term.

use async_trait::async_trait;
use postroad_brokers::{RedisLine, RedisServer};
use postroad_core::BoxError;

use crate::record::Record;
use crate::register::{Register, Server};

const SWAP: &str = "
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
return 1";

pub(crate) struct Redis {
    server: RedisServer,
    key: String,
}

struct Key {
    line: RedisLine,
    key: String,
    last: Option<String>,
}

impl Redis {
    pub(crate) fn open(url: &str, is_tls: bool, name: &str) -> Result<Self, BoxError> {
        Ok(Self { server: RedisServer::open(url, is_tls, &[])?, key: format!("postroad:election:{name}") })
    }
}

#[async_trait]
impl Server for Redis {
    async fn connect(&self) -> Result<Box<dyn Register>, BoxError> {
        Ok(Box::new(Key { line: self.server.connect().await?, key: self.key.clone(), last: None }))
    }
}

#[async_trait]
impl Register for Key {
    async fn read(&mut self) -> Result<Option<String>, BoxError> {
        self.last = redis::cmd("GET").arg(&self.key).query_async(&mut self.line.connection).await?;
        Ok(self.last.clone())
    }

    async fn swap(&mut self, record: &Record) -> Result<bool, BoxError> {
        let mut swap = redis::cmd("EVAL");
        swap.arg(SWAP).arg(1).arg(&self.key).arg(self.last.as_deref().unwrap_or("")).arg(record.text()?);
        Ok(swap.query_async::<i64>(&mut self.line.connection).await? == 1)
    }
}
