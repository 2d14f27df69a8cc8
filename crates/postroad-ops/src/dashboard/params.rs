//! The parameters of a request or a link, and a request's body.
//!
//! Every link is relative and every page is one step below the router, so no prefix needs to be known.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Uri, header};
use postroad_core::{Error, Result, faults};
use serde::de::DeserializeOwned;
use url::form_urlencoded;

/// Room for the largest state of an instance, as a form encodes it.
pub(super) const BODY_BYTES: usize = 4 << 20;
const BODY_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub(super) struct Params(pub BTreeMap<String, String>);

/// For a route that takes none.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Nothing {}

impl utoipa::IntoParams for Nothing {
    fn into_params(
        _: impl Fn() -> Option<utoipa::openapi::path::ParameterIn>,
    ) -> Vec<utoipa::openapi::path::Parameter> {
        Vec::new()
    }
}

/// For a route that takes only the id of a message or an instance.
#[derive(serde::Deserialize, serde::Serialize, utoipa::IntoParams, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Id {
    pub id: String,
}

impl Params {
    /// An empty field is one that was left out.
    pub fn parse(encoded: &[u8]) -> Self {
        let given = form_urlencoded::parse(encoded).filter(|(_, value)| !value.is_empty());
        // A browser sends each line break as two characters.
        Self(given.map(|(name, value)| (name.into(), value.replace("\r\n", "\n"))).collect())
    }

    pub fn of(uri: &Uri) -> Self {
        Self::parse(uri.query().unwrap_or_default().as_bytes())
    }

    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn is(&self, name: &str, value: &str) -> bool {
        self.get(name) == value
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        let encoded = self.to_string();
        serde_urlencoded::from_str(&encoded)
            .map_err(|error| bad(format!("the parameters are wrong: {error}")))
    }
}

impl Display for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.0).finish())
    }
}

#[derive(Clone, Debug)]
pub(super) struct Link {
    pub page: &'static str,
    pub params: Params,
}

impl Link {
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        match value.to_string() {
            value if value.is_empty() => self.params.take(name),
            value => self.params.0.insert(name.into(), value),
        };
        self
    }

    pub fn maybe(self, name: &str, value: &Option<impl Display>) -> Self {
        value.iter().fold(self, |link, value| link.with(name, value))
    }
}

impl Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.page, if self.params.0.is_empty() { "" } else { "?" }, self.params)
    }
}

pub(super) fn bad(message: impl Into<String>) -> Error {
    faults::BAD_REQUEST.error(message)
}

/// Reads a parameter that is text in JSON, such as an id or a cursor.
pub(super) fn parsed<T: std::str::FromStr>(name: &str, text: &str) -> Result<T> {
    text.trim().parse().map_err(|_| bad(format!("{text:?} is not a valid `{name}`: copy it from a listing")))
}

pub(super) async fn body(body: Body) -> Result<Bytes> {
    match tokio::time::timeout(BODY_WAIT, axum::body::to_bytes(body, BODY_BYTES)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(_)) => Err(faults::OVER_LIMIT
            .error(format!("the request's body is cut short, or over the limit of {BODY_BYTES} bytes"))),
        Err(_) => Err(bad("the request's body did not arrive in time: send it again")),
    }
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    // One that is not text must not pass for one that is absent.
    headers.get(name).map(|value| std::str::from_utf8(value.as_bytes()).unwrap_or("?"))
}

pub(crate) fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let lines =
        headers.get_all(header::COOKIE).iter().filter_map(|line| std::str::from_utf8(line.as_bytes()).ok());
    lines.flat_map(|line| line.split(';')).find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
}

/// With no `Path`, a cookie holds for the folder of the page that set it, which is the router's.
pub(super) fn set_cookie(name: &str, value: &str, life: Duration, request: &HeaderMap) -> String {
    let is_secure = header(request, "origin").is_some_and(|origin| origin.starts_with("https://"));
    let secure = if is_secure { "; Secure" } else { "" };
    format!("{name}={value}; Max-Age={}; HttpOnly; SameSite=Lax{secure}", life.as_secs())
}

pub(super) fn encoded(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

pub(super) fn decoded(text: &str) -> String {
    form_urlencoded::parse(text.as_bytes()).next().map(|(text, _)| text.into()).unwrap_or_default()
}

/// Where a form asks to return to, made safe: always a page beside this one.
pub(crate) fn way_back(asked: Option<&str>) -> String {
    let asked = asked.unwrap_or_default();
    let (page, query) = asked.split_once('?').unwrap_or((asked, ""));
    if page.is_empty() || !page.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-') {
        return "overview".into();
    }
    format!("{page}{}", Link { page: "", params: Params::parse(query.as_bytes()) })
}
