//! A string in Redis, swapped by a script that compares it with the one that was read.
//!
//! The key has no time to live, because the token must outlast every term.

use async_trait::async_trait;
use postroad_core::BoxError;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, IntoConnectionInfo, RedisConnectionInfo};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use crate::address::Address;
use crate::record::Record;
use crate::register::{Register, Server};

const SWAP: &str = "
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
return 1";

pub(crate) struct Redis {
    address: Address,
    host: String,
    login: RedisConnectionInfo,
    key: String,
}

struct Key {
    connection: MultiplexedConnection,
    /// Aborts the connection's task when dropped, even if the server hangs.
    _driver: JoinSet<()>,
    key: String,
    last: Option<String>,
}

impl Redis {
    pub(crate) fn open(url: &str, is_tls: bool, name: &str) -> Result<Self, BoxError> {
        let address = Address::parse(url, is_tls, &[])?;
        let host = address.url.host_str().ok_or("it names no host")?.trim_matches(['[', ']']).to_owned();
        // The client's own TLS needs a default rustls provider, so it is told only of the login.
        let mut plain = address.url.clone();
        plain.set_scheme("redis").map_err(|()| "expected redis://HOST")?;
        let login = plain.into_connection_info()?.redis_settings().clone();
        Ok(Self { address, host, login, key: format!("postroad:election:{name}") })
    }

    async fn log_in(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<Box<dyn Register>, BoxError> {
        // The whole call has a deadline, and the client's is only half a second.
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let (connection, driver) =
            MultiplexedConnection::new_with_config(&self.login, stream, config).await?;
        let _driver = JoinSet::from_iter([driver]);
        Ok(Box::new(Key { connection, _driver, key: self.key.clone(), last: None }))
    }
}

#[async_trait]
impl Server for Redis {
    async fn connect(&self) -> Result<Box<dyn Register>, BoxError> {
        let stream = TcpStream::connect((&*self.host, self.address.url.port().unwrap_or(6379))).await?;
        stream.set_nodelay(true)?;
        if !self.address.is_tls {
            return self.log_in(stream).await;
        }
        let connector = TlsConnector::from(std::sync::Arc::new(self.address.tls().await?));
        self.log_in(connector.connect(ServerName::try_from(self.host.clone())?, stream).await?).await
    }
}

#[async_trait]
impl Register for Key {
    async fn read(&mut self) -> Result<Option<String>, BoxError> {
        self.last = redis::cmd("GET").arg(&self.key).query_async(&mut self.connection).await?;
        Ok(self.last.clone())
    }

    async fn swap(&mut self, record: &Record) -> Result<bool, BoxError> {
        let mut swap = redis::cmd("EVAL");
        swap.arg(SWAP).arg(1).arg(&self.key).arg(self.last.as_deref().unwrap_or("")).arg(record.text()?);
        Ok(swap.query_async::<i64>(&mut self.connection).await? == 1)
    }
}
