//! The replication connection. Its library blocks in places, so those calls get a thread of their own.

use pg_walstream::{
    LogicalReplicationMessage, LogicalReplicationParser, PgReplicationConnection, ReplicationError,
};
use postroad_core::{Error, Result};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::source::{FORMATS, PATIENCE, interrupted, refused};

pub(crate) struct Replication {
    /// Absent while a thread has it.
    connection: Option<PgReplicationConnection>,
    parser: LogicalReplicationParser,
    never: CancellationToken,
}

pub(crate) enum Frame {
    Data(Box<LogicalReplicationMessage>),
    /// Every transaction that committed before `end` has been sent.
    Keepalive {
        end: u64,
        wants_reply: bool,
    },
}

fn failed(error: ReplicationError) -> Error {
    use ReplicationError::{Authentication, Config, PermanentConnection, Protocol};
    match &error {
        Authentication(_) | PermanentConnection(_) | Config(_) => {
            refused(format!("the source refuses replication: {error}"))
        }
        Protocol(why) if why.contains("exceeds maximum") => {
            refused(format!("a row is too large to capture: {why}"))
        }
        _ => interrupted(error),
    }
}

/// Not Tokio's pool, whose runtime would not end while a slot waits for a transaction.
async fn on_thread<T: Send + 'static>(
    call: impl FnOnce() -> pg_walstream::Result<T> + Send + 'static,
) -> Result<T> {
    let (answer, answered) = oneshot::channel();
    std::thread::Builder::new().spawn(move || _ = answer.send(call())).map_err(interrupted)?;
    answered.await.map_err(interrupted)?.map_err(failed)
}

async fn patiently<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(PATIENCE, call).await.map_err(|_| interrupted(format!("no answer within {PATIENCE:?}")))?
}

impl Replication {
    pub async fn connect(url: String) -> Result<Self> {
        let connection = on_thread(move || {
            let mut connection = PgReplicationConnection::connect(&url)?;
            // It holds the exported snapshot, and it is the other connection that waits for a frozen capture.
            let settings = format!(
                "{FORMATS}; set idle_in_transaction_session_timeout = 0; set idle_session_timeout = 0; set wal_sender_timeout = '60s'"
            );
            settings.split(';').try_for_each(|setting| connection.exec(setting.trim()).map(drop))?;
            Ok(connection)
        });
        let (connection, parser) =
            (Some(patiently(connection).await?), LogicalReplicationParser::with_protocol_version(1));
        Ok(Self { connection, parser, never: CancellationToken::new() })
    }

    async fn call<T: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut PgReplicationConnection) -> pg_walstream::Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut connection = self.connection.take().ok_or_else(|| interrupted("the connection is gone"))?;
        let (connection, answer) =
            on_thread(move || call(&mut connection).map(|answer| (connection, answer))).await?;
        self.connection = Some(connection);
        Ok(answer)
    }

    /// The server's timeline, and the last position that it shares with an `earlier` one.
    pub async fn timeline(&mut self, earlier: u64) -> Result<(u64, u64)> {
        let ask = move |connection: &mut PgReplicationConnection| {
            let timeline: u64 =
                connection.identify_system()?.get_value(0, 1).and_then(|id| id.parse().ok()).unwrap_or(0);
            if timeline <= earlier.max(1) {
                return Ok((timeline, if timeline == earlier { u64::MAX } else { 0 }));
            }
            let history =
                connection.exec(&format!("TIMELINE_HISTORY {timeline}"))?.get_value(0, 1).unwrap_or_default();
            let fork = history
                .lines()
                .find_map(|line| line.strip_prefix(&format!("{earlier}\t"))?.split('\t').next());
            Ok((timeline, fork.map_or(Ok(0), pg_walstream::parse_lsn)?))
        };
        patiently(self.call(ask)).await
    }

    /// Returns where the slot begins, and the name of the snapshot that is as of then. It waits for every transaction
    /// that is writing.
    pub async fn create_slot(&mut self, slot: &str, fails_over: bool) -> Result<(u64, String)> {
        let sql = format!(
            "CREATE_REPLICATION_SLOT {slot} LOGICAL pgoutput (SNAPSHOT 'export'{})",
            if fails_over { ", FAILOVER" } else { "" }
        );
        self.call(move |connection| {
            let made = connection.exec(&sql)?;
            Ok((
                pg_walstream::parse_lsn(&made.get_value(0, 1).unwrap_or_default())?,
                made.get_value(0, 2).unwrap_or_default(),
            ))
        })
        .await
    }

    pub async fn start(&mut self, slot: &str, lsn: u64) -> Result<()> {
        let slot = slot.to_owned();
        let options = move |connection: &mut PgReplicationConnection| {
            connection.start_replication(&slot, lsn, &[("proto_version", "1"), ("publication_names", &slot)])
        };
        patiently(self.call(options)).await
    }

    fn open(connection: &mut Option<PgReplicationConnection>) -> Result<&mut PgReplicationConnection> {
        connection.as_mut().ok_or_else(|| interrupted("the connection is gone"))
    }

    /// Nothing is lost if this is dropped.
    pub async fn next(&mut self) -> Result<Frame> {
        let bytes =
            Self::open(&mut self.connection)?.get_copy_data_async(&self.never).await.map_err(failed)?;
        let frame = match bytes.first() {
            // Two positions and a time come first.
            Some(b'w') if bytes.len() > 25 => self
                .parser
                .parse_wal_message_bytes(bytes.slice(25..))
                .map(|parsed| Frame::Data(Box::new(parsed.message))),
            _ => pg_walstream::parse_keepalive_message(&bytes)
                .map(|alive| Frame::Keepalive { end: alive.wal_end, wants_reply: alive.reply_requested }),
        };
        frame.map_err(|error| refused(format!("the source sent what cannot be read: {error}")))
    }

    /// Lets the source forget what is before a position.
    pub async fn confirm(&mut self, lsn: u64, wants_reply: bool) -> Result<()> {
        let sent = Self::open(&mut self.connection)?.send_standby_status_update(lsn, lsn, lsn, wants_reply);
        patiently(async { sent.await.map_err(failed) }).await
    }
}

impl Drop for Replication {
    fn drop(&mut self) {
        let connection = self.connection.take();
        let _ = std::thread::Builder::new().spawn(move || drop(connection));
    }
}
