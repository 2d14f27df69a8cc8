//! What a server must supply: one record that is read, and replaced only if it has not changed.

use std::time::Duration;

use async_trait::async_trait;
use postroad_core::{BoxError, Entropy, Result, faults};

use crate::Election;
use crate::record::Record;

/// For a whole call, with connecting and every request in it.
pub(crate) const DEADLINE: Duration = Duration::from_secs(5);
/// Each lost swap is another's write, and those are a heartbeat apart.
const TRIES: usize = 16;

/// Where one app's record is. It holds no connection, so any runtime may use it.
#[async_trait]
pub(crate) trait Server: Send + Sync {
    async fn connect(&self) -> Result<Box<dyn Register>, BoxError>;
}

#[async_trait]
pub(crate) trait Register: Send + Sync {
    /// The record's text, if there is one. Notes its version.
    async fn read(&mut self) -> Result<Option<String>, BoxError>;

    /// Writes `record` if the last read is still true, of the version or of there being none.
    async fn swap(&mut self, record: &Record) -> Result<bool, BoxError>;
}

/// A connection to an election's server, made when it is needed.
pub(crate) struct Link {
    pub(crate) election: Election,
    idle: Option<Box<dyn Register>>,
}

impl Link {
    pub(crate) fn new(election: &Election) -> Self {
        Self { election: election.clone(), idle: None }
    }

    /// Reads the record and writes the one that `decide` returns, if any, as one atomic step.
    pub(crate) async fn update<T>(
        &mut self,
        mut decide: impl FnMut(Record) -> (Option<Record>, T),
    ) -> Result<T> {
        // Put back only after success, so a connection that failed, hung or was cancelled is not used again.
        let idle = self.idle.take();
        let call = async {
            let mut register = match idle {
                Some(register) => register,
                None => self.election.server.connect().await?,
            };
            for _ in 0..TRIES {
                let found = register.read().await?.as_deref().map(Record::parse).transpose()?;
                let (next, answer) = decide(found.unwrap_or_default());
                let Some(next) = next else { return Ok((register, answer)) };
                if register.swap(&Record { stamp: Entropy::default().bits(), ..next }).await? {
                    return Ok((register, answer));
                }
            }
            Err(BoxError::from("its record keeps changing"))
        };
        let outcome = tokio::time::timeout(DEADLINE, call).await;
        match outcome.unwrap_or_else(|_| Err(format!("no answer within {DEADLINE:?}").into())) {
            Ok((register, answer)) => {
                self.idle = Some(register);
                Ok(answer)
            }
            Err(error) => {
                // An HTTP client says only that a request failed. Why is at the end of the chain.
                let chain = std::iter::successors(Some(&*error as &dyn std::error::Error), |e| e.source());
                let cause = chain.last().map(ToString::to_string).unwrap_or_default();
                let message = format!("the election at {} is unavailable: {cause}", self.election);
                Err(faults::ELECTION_UNAVAILABLE.error(message).because(error))
            }
        }
    }
}
