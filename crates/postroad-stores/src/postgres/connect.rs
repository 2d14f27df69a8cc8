//! What is known about the server, and how to connect to it.

use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::Duration;

use postroad_core::{Brake, Entropy, Error, Monitor, Result, faults};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::{ConnectOptions, Connection, PgConnection, Row};
use tokio::sync::watch;

use super::budget::{Budget, Share};
use super::errands::Requests;
use crate::StoreOptions;
use crate::sql::{failed, timed};

/// What sqlx understands. It would only log any other, value and all.
const SQLX_PARAMETERS: &str = "sslmode ssl-mode sslrootcert ssl-root-cert ssl-ca sslcert ssl-cert sslkey ssl-key \
                               host hostaddr port dbname user password application_name options";

/// How long a guest may take to accept a connection. It has one of the budget's meanwhile.
const GUEST_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Server {
    /// With a URL that has only sqlx's parameters left.
    options: StoreOptions,
    schema: String,
    /// The only schema in which a step's own SQL finds tables.
    pub search_path: Option<String>,
    pub share: Arc<Share>,
    pub monitor: Monitor,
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
    pub async fn probe(options: &StoreOptions, monitor: &Monitor) -> Result<Self> {
        let (base, parameters) = options.parts();
        let (mut schema, mut search_path, mut pooler) = ("postroad".to_owned(), None, None);
        let mut kept = Vec::new();
        for (key, value) in parameters {
            match key.as_str() {
                "schema" => schema = value,
                "search_path" => search_path = Some(value),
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
                        "unknown parameter {key:?}; expected one of: schema search_path pooler {SQLX_PARAMETERS}"
                    )));
                }
            }
        }
        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        for (name, value) in [("schema", Some(&schema)), ("search_path", search_path.as_ref())] {
            if value.is_some_and(|value| !(1..=58).contains(&value.len()) || !value.chars().all(plain)) {
                return Err(options.unusable(format!(
                    "`{name}` must be 1 to 58 lower-case letters, digits or underscores"
                )));
            }
        }
        let (own, budget) =
            (options.at(base, &kept), options.budget.clone().unwrap_or_else(|| Budget::new(options)));
        let address =
            PgConnectOptions::from_str(&own.url).map(|url| format!("{}:{}", url.get_host(), url.get_port()));
        let mut server = Self {
            share: Arc::new(budget.share(&address.unwrap_or_default(), options.brake.is_some())),
            monitor: monitor.clone(),
            options: own,
            schema,
            search_path,
            deadline: options.deadline,
            pooled: false,
            sender: format!("{:x}", Entropy::default().bits()),
            node: AtomicI64::new(0),
            generation: watch::Sender::new(0),
            requests: Requests::default(),
        };
        let checked = async {
            // Whatever it pushes out of the budget is closed as it is dropped.
            let _permit = server.share.acquire(false).await.permit;
            server.patiently(Box::pin(server.check(pooler))).await
        };
        let checked = timed(options.deadline, "a connection", checked).await;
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
                // A refusal of the option, and not of the client or the database.
                Err(sqlx::Error::Database(error))
                    if pooler.is_none()
                        && !matches!(error.code().as_deref(), Some("53300" | "55000" | "3D000")) =>
                {
                    options.connect().await
                }
                result => result,
            }
            .map_err(failed)?;
        let sql = "select current_setting('server_version_num')::integer, current_setting('server_encoding'),
                   current_setting('postroad.direct', true) is not distinct from 'on',
                   least(current_setting('max_connections')::integer
                             - current_setting('superuser_reserved_connections')::integer,
                         (select nullif(rolconnlimit, -1) from pg_roles where rolname = session_user)),
                   (select nullif(datconnlimit, -1) from pg_database where datname = current_database())";
        let row = sqlx::raw_sql(sql).fetch_one(&mut connection).await.map_err(failed)?;
        let read =
            || Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?, row.try_get(3)?, row.try_get(4)?));
        let (version, encoding, direct, allowed, here): (i32, String, bool, i32, Option<i32>) =
            read().map_err(failed)?;
        // One guest's own limit is none for the others on its server.
        let allowed = here.filter(|_| self.brake().is_none()).map_or(allowed, |here| here.min(allowed));
        let _ = connection.close().await;
        if version < 150_000 || encoding != "UTF8" {
            let found = format!("it is PostgreSQL {} with encoding {encoding}", version / 10_000);
            return Err(faults::STORE_UNSUPPORTED.error(format!("{found}; use 15 or later with UTF8")));
        }
        let pooled = pooler.unwrap_or(!direct);
        match self.options.server_connections {
            Some(chosen) => self.share.limit_server(chosen, true),
            // A pooler's clients are not the server's connections.
            None if pooled => {}
            None => self.share.limit_server(allowed.max(0) as usize / 2, false),
        }
        Ok(pooled)
    }

    /// Present for a guest.
    pub fn brake(&self) -> Option<&Brake> {
        self.options.brake.as_deref()
    }

    /// Waits for a new connection, and tells the budget how that went.
    async fn patiently<T>(&self, connecting: impl Future<Output = Result<T>>) -> Result<T> {
        let patience = self.brake().map_or(self.deadline, |_| self.deadline.min(GUEST_PATIENCE));
        let answered = timed(patience, "a connection", async { Ok(connecting.await) }).await;
        self.share.connected(answered.as_ref().ok().map(Result::is_ok));
        answered?
    }

    /// Lets the number of steps follow how long their commits take.
    pub fn committed(&self, took: Duration) {
        if let Some(limit) = self.share.committed(took) {
            let message =
                format!("a commit to {} took {took:.0?}: only {limit} steps at once for now", self.options);
            self.monitor.report("", &faults::STORE_SLOW.error(message));
        }
    }

    /// Built anew for each connection, so that it has the present password and certificates.
    pub async fn connect_options(&self) -> Result<PgConnectOptions> {
        let mut options = PgConnectOptions::from_str(&self.options.url)
            .map_err(|error| faults::BAD_STORE_URL.error(format!("the URL is not valid: {error}")))?;
        if matches!(options.get_ssl_mode(), PgSslMode::VerifyCa) {
            // In this mode sqlx takes the process's provider, and panics if there is none and two could be.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        if let Some(source) = &self.options.password {
            let password = source.ask().await.map_err(|error| {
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
        self.patiently(Box::pin(connected)).await.map_err(|error: Error| {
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
