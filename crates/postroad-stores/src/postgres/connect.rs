//! What is known about the server, and how to connect to it.

use std::str::FromStr;
use std::sync::atomic::AtomicI64;
use std::time::Duration;

use postroad_core::{Entropy, Error, Result, faults};
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Connection, PgConnection, Row};
use tokio::sync::watch;

use super::errands::Requests;
use crate::StoreOptions;
use crate::sql::{failed, timed};

/// What sqlx understands. It would only log any other, value and all.
const SQLX_PARAMETERS: &str = "sslmode ssl-mode sslrootcert ssl-root-cert ssl-ca sslcert ssl-cert sslkey ssl-key \
                               host hostaddr port dbname user password application_name options";

#[derive(Debug)]
pub(super) struct Server {
    /// With a URL that has only sqlx's parameters left.
    options: StoreOptions,
    schema: String,
    pub deadline: Duration,
    /// Any two transactions may run in different server sessions.
    pub pooled: bool,
    /// Tells this process's notifications from others'.
    pub sender: String,
    /// The node that this process is, or 0. Connections carry it in their names.
    pub node: AtomicI64,
    /// Grows when a connection shows that all the others may be dead or lead to an old primary.
    pub generation: watch::Sender<u64>,
    pub requests: Requests,
}

impl Server {
    pub async fn probe(options: &StoreOptions) -> Result<Self> {
        let (base, parameters) = options.parts();
        let (mut schema, mut pooler) = ("postroad".to_owned(), None);
        let mut kept = Vec::new();
        for (key, value) in parameters {
            match key.as_str() {
                "schema" => schema = value,
                "pooler" => {
                    pooler =
                        Some(value.parse().map_err(|_| options.unusable("`pooler` must be true or false"))?);
                }
                known
                    if SQLX_PARAMETERS.split(' ').any(|name| name == known)
                        || known.starts_with("options[") =>
                {
                    kept.push((key, value));
                }
                _ => {
                    return Err(options.unusable(format!(
                        "unknown parameter {key:?}; expected one of: schema pooler {SQLX_PARAMETERS}"
                    )));
                }
            }
        }
        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        if !(1..=58).contains(&schema.len()) || !schema.chars().all(plain) {
            return Err(
                options.unusable("`schema` must be 1 to 58 lower-case letters, digits or underscores")
            );
        }
        let mut server = Self {
            options: options.at(base, &kept),
            schema,
            deadline: options.deadline,
            pooled: false,
            sender: format!("{:x}", Entropy::default().bits()),
            node: AtomicI64::new(0),
            generation: watch::Sender::new(0),
            requests: Requests::default(),
        };
        let checked = timed(options.deadline, "a connection", server.check(pooler)).await;
        server.pooled = checked.map_err(|error| {
            error.fault().error(format!("cannot open {options}: {}", error.message())).because(error)
        })?;
        Ok(server)
    }

    /// Checks the server, and finds whether a pooler is in the way: one refuses or drops a start-up option
    /// that it does not know.
    async fn check(&self, pooler: Option<bool>) -> Result<bool> {
        let options = self.connect_options().await?;
        let marked = options.clone().options([("postroad.direct", "on")]);
        let mut connection =
            match if pooler.is_none() { marked.connect().await } else { options.connect().await } {
                Err(sqlx::Error::Database(_)) if pooler.is_none() => options.connect().await,
                result => result,
            }
            .map_err(failed)?;
        let sql = "select current_setting('server_version_num')::integer, current_setting('server_encoding'),
                   current_setting('postroad.direct', true) is not distinct from 'on'";
        let row = sqlx::raw_sql(sql).fetch_one(&mut connection).await.map_err(failed)?;
        let read =
            || Ok((row.try_get::<i32, _>(0)?, row.try_get::<String, _>(1)?, row.try_get::<bool, _>(2)?));
        let (version, encoding, direct) = read().map_err(failed)?;
        let _ = connection.close().await;
        if version < 150_000 || encoding != "UTF8" {
            let found = format!("it is PostgreSQL {} with encoding {encoding}", version / 10_000);
            return Err(faults::STORE_UNSUPPORTED.error(format!("{found}; use 15 or later with UTF8")));
        }
        Ok(pooler.unwrap_or(!direct))
    }

    /// Built anew for each connection, so that it has the present password and certificates.
    pub async fn connect_options(&self) -> Result<PgConnectOptions> {
        let mut options = PgConnectOptions::from_str(&self.options.url)
            .map_err(|error| faults::BAD_STORE_URL.error(format!("the URL is not valid: {error}")))?;
        if let Some(source) = &self.options.password {
            let password = source().await.map_err(|error| {
                faults::STORE_UNAVAILABLE.error(format!("could not get the password: {error}")).because(error)
            })?;
            options = options.password(&password);
        }
        // PgBouncer refuses `extra_float_digits`, and a named statement may not be there in the next transaction.
        Ok(options.extra_float_digits(None).statement_cache_capacity(if self.pooled { 0 } else { 256 }))
    }

    pub async fn connect(&self) -> Result<PgConnection> {
        let connected = async {
            let mut connection = self.connect_options().await?.connect().await.map_err(failed)?;
            // From here on sqlx takes the connection to be in a transaction, so a handler's own `begin` makes
            // a savepoint. We send BEGIN and COMMIT ourselves, together with other statements.
            std::mem::forget(connection.begin().await.map_err(failed)?);
            sqlx::raw_sql("rollback").execute(&mut connection).await.map_err(failed)?;
            Ok(connection)
        };
        // The login worked at the start, so whatever stops it now is an outage, not a message's failure.
        connected.await.map_err(|error: Error| {
            faults::STORE_UNAVAILABLE.error(format!("could not connect: {}", error.message())).because(error)
        })
    }

    pub fn channel(&self) -> String {
        format!("{}.wake", self.schema)
    }

    pub fn translate(&self, sql: &str) -> String {
        let sql = sql.replace("'postroad.wake'", "'@schema.wake'").replace("postroad.", "\"@schema\".");
        sql.replace("@schema", &self.schema)
    }
}
