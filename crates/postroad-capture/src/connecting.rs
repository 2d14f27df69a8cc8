//! One URL for two libraries, so that the replication connection is to the same place, and as safe, as the other.

use std::fmt::Display;

use postroad_core::{Result, faults};
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tokio::time::timeout;
use url::{Url, form_urlencoded};

use crate::Capture;
use crate::source::{PATIENCE, interrupted, refused};

const ROOTS: [&str; 3] = ["sslrootcert", "ssl-root-cert", "ssl-ca"];
const OTHERS: [&str; 8] = ["sslmode", "ssl-mode", "host", "hostaddr", "port", "dbname", "user", "password"];

/// Calls `connect` with sqlx's options, and with a URL for replication that has all of them in its query. Both have the
/// present password.
pub(crate) async fn with<T, F: Future<Output = Result<T>>>(
    capture: &Capture,
    connect: impl FnOnce(PgConnectOptions, String) -> F,
) -> Result<T> {
    let mut password = None;
    if let Some(source) = &capture.password {
        let given = timeout(PATIENCE, source.ask()).await.unwrap_or_else(|_| Err("it gave no answer".into()));
        password =
            Some(given.map_err(|error| interrupted(format!("its password could not be had: {error}")))?);
    }
    let (options, url) = parse(&capture.source, password)?;
    match connect(options, url).await {
        // A password that rotates may be right at the next try.
        Err(error) if capture.password.is_some() => Err(faults::CAPTURE_INTERRUPTED.error(error.message())),
        connected => connected,
    }
}

/// The options of a connection for SQL, and the URL of one for replication.
pub(crate) fn parse(url: &str, password: Option<String>) -> Result<(PgConnectOptions, String)> {
    let unusable =
        |why: &dyn Display| refused(format!("the source is not a usable `postgres://` URL: {why}"));
    let given = Url::parse(url).map_err(|error| unusable(&error))?;
    if !["postgres", "postgresql"].contains(&given.scheme()) {
        return Err(unusable(&"only PostgreSQL can be captured"));
    }
    // It is not named, since it may be a misplaced part of a password.
    if given.query_pairs().any(|(name, _)| !ROOTS.contains(&&*name) && !OTHERS.contains(&&*name)) {
        return Err(unusable(
            &"it takes no parameters but sslmode, sslrootcert, host, port, dbname, user and password",
        ));
    }
    let options = PgConnectOptions::from_url(&given).map_err(|error| unusable(&error))?;
    let options = password.iter().fold(options, |options, password| options.password(password));
    if options.get_socket().is_some() || options.get_host().starts_with('/') {
        return Err(unusable(&"replication needs a host and a port, not a socket"));
    }
    // That is the only way to a password that sqlx took from the environment or the password file.
    let lossy = options.clone().host("host").username("user").database("database").to_url_lossy();
    let password = lossy
        .password()
        .and_then(|encoded| Some(form_urlencoded::parse(encoded.as_bytes()).next()?.0.into_owned()));
    let root = given
        .query_pairs()
        .filter(|(name, _)| ROOTS.contains(&&**name))
        .last()
        .map(|(_, root)| root.into_owned());
    let mode = match options.get_ssl_mode() {
        PgSslMode::Disable => "disable",
        PgSslMode::Allow => "allow",
        PgSslMode::Prefer => "prefer",
        PgSslMode::Require => "require",
        PgSslMode::VerifyCa => "verify-ca",
        PgSslMode::VerifyFull => "verify-full",
    };
    let pairs = [
        ("host", Some(options.get_host().trim_matches(['[', ']']).into())),
        ("port", Some(options.get_port().to_string())),
        ("user", Some(options.get_username().into())),
        ("dbname", Some(options.get_database().unwrap_or(options.get_username()).into())),
        ("password", password),
        ("sslmode", Some(mode.into())),
        ("sslrootcert", root.or(std::env::var("PGSSLROOTCERT").ok())),
    ];
    let mut query = form_urlencoded::Serializer::new(String::from("replication=database&connect_timeout=10"));
    query.extend_pairs(
        pairs.into_iter().filter_map(|(name, value): (&str, Option<String>)| Some((name, value?))),
    );
    Ok((
        options.disable_statement_logging(),
        format!("postgres://host/?{}", query.finish().replace('+', "%20")),
    ))
}
