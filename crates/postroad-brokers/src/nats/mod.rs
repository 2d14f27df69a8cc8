//! NATS JetStream.
//!
//! Nothing is published with `Nats-Msg-Id`: the stream would drop a second copy on another subject, or a replay.

mod consumer;
mod publisher;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use async_nats::{Client, ConnectOptions, Event};
use async_trait::async_trait;
use postroad_core::BoxError;
use serde_json::{Value, json};

use crate::{Address, Binding, Receiver, Sender, Terms, Transport, Trouble};

pub(crate) struct Nats {
    address: Address,
    subject: String,
}

/// A client that is used only until it first loses its connection.
#[derive(Clone)]
struct Line {
    client: Client,
    is_broken: Arc<AtomicBool>,
}

fn is_subject(subject: &str) -> bool {
    !subject.contains(|c: char| c.is_whitespace() || c.is_control())
        && subject.len() <= 1024
        && subject.split('.').all(|token| !token.is_empty())
}

/// Whether `wide` matches every subject that `narrow` does.
fn covers(wide: &str, narrow: &str) -> bool {
    let mut narrow = narrow.split('.');
    for token in wide.split('.') {
        match (token, narrow.next()) {
            (">", Some(_)) => return true,
            (_, Some(other)) if token == other || (token == "*" && other != ">") => {}
            _ => return false,
        }
    }
    narrow.next().is_none()
}

impl Nats {
    pub fn open(url: &str, listens: bool) -> Result<Self, BoxError> {
        let parameters = ["subject", "stream", "group", "replicas", "credentials"];
        let address = Address::parse(url, url.starts_with("natss:"), &parameters)?;
        let subject = address.host().and(address.required("subject"))?;
        let is_name = |name: String| is_subject(&name) && !name.contains(['.', '*', '>', '/', '\\']);
        if !is_subject(&subject)
            || !["stream", "group"].iter().flat_map(|it| address.parameter(it)).all(is_name)
        {
            return Err(
                "its subject can have no blanks, and its stream and group no dots or wildcards".into()
            );
        }
        if !listens && subject.split('.').any(|token| ["*", ">"].contains(&token)) {
            return Err("a relay's subject can have no wildcard".into());
        }
        address.choice("replicas", &["1", "3", "5"])?;
        Ok(Self { address, subject })
    }

    async fn connect(&self, terms: &Terms) -> Result<Line, Trouble> {
        let (address, is_broken) = (&self.address, Arc::new(AtomicBool::new(false)));
        let broken = is_broken.clone();
        let mut options = ConnectOptions::new().name(&terms.name).max_reconnects(1).request_timeout(None);
        options = options.connection_timeout(terms.timeout).event_callback(move |event| {
            broken.fetch_or(
                matches!(event, Event::Disconnected | Event::Closed | Event::SlowConsumer(_)),
                SeqCst,
            );
            async {}
        });
        // Even if it is not asked for: the server may insist, and the client's own needs a default rustls provider.
        options = options.tls_client_config(address.tls().await?);
        options = if address.is_tls { options.require_tls(true) } else { options.tls_optional() };
        options = match (address.parameter("credentials"), address.login()) {
            (Some(file), _) => options.credentials(&crate::tls::read(&file).await?)?,
            (None, Some((token, password))) if password.is_empty() => options.token(token),
            (None, Some((user, password))) => options.user_and_password(user, password),
            (None, None) => options,
        };
        let (host, port) = (address.url.host_str().unwrap_or_default(), address.url.port().unwrap_or(4222));
        Ok(Line { client: options.connect(format!("nats://{host}:{port}")).await?, is_broken })
    }

    /// The name of the stream that has its subject.
    async fn stream(&self, line: &Line, terms: &Terms) -> Result<String, Trouble> {
        let found = line.ask("STREAM.NAMES", json!({ "subject": self.subject })).await?;
        let found = found.ok_or("JetStream is off")?;
        let names =
            Vec::from_iter(found["streams"].as_array().into_iter().flatten().filter_map(Value::as_str));
        if let Some(chosen) = self.address.parameter("stream").filter(|name| names.contains(&&**name)) {
            return Ok(chosen);
        } else if let Some(name) = names.first() {
            // A consumer reads one stream. If that has only part of a wildcard, others may come to have the rest.
            let info = line.ask(&format!("STREAM.INFO.{name}"), Value::Null).await?.unwrap_or_default();
            let mut subjects = info["config"]["subjects"].as_array().into_iter().flatten();
            if subjects.any(|wide| covers(wide.as_str().unwrap_or_default(), &self.subject)) {
                return Ok((*name).into());
            }
            let why = format!("the streams {names:?} each have only part of {:?}", self.subject);
            return Err(
                format!("{why}: give each a listener with `stream=`, or make one stream of them").into()
            );
        }
        if !terms.declare {
            let subject = &self.subject;
            return Err(format!(
                "no stream has the subject {subject:?}: create one, or let Postroad declare it"
            )
            .into());
        }
        let name = self.address.parameter("stream").unwrap_or_else(|| Terms::new(&self.subject).name);
        let replicas: u8 = self.address.choice("replicas", &["1", "3", "5"])?.parse()?;
        let stream = json!({
            "name": name, "subjects": [self.subject], "storage": "file", "num_replicas": replicas,
            // When the stream is full, the newest message waits in its store, and the oldest is not dropped.
            "discard": "new",
        });
        line.ask(&format!("STREAM.CREATE.{name}"), stream).await?;
        Ok(name)
    }
}

impl Line {
    fn is_open(&self) -> bool {
        !self.is_broken.load(SeqCst)
    }

    /// The result of a call, unless the connection is lost first. The client would go on waiting.
    async fn while_open<T>(&self, call: impl Future<Output = T>) -> Result<T, Trouble> {
        let lost = async {
            while self.is_open() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            biased;
            result = call => Ok(result),
            () = lost => Err(Trouble::hung_up("the connection is lost")),
        }
    }

    /// Calls JetStream's API. `None` if what it names is not there.
    async fn ask(&self, operation: &str, request: Value) -> Result<Option<Value>, Trouble> {
        let body = if request.is_null() { String::new() } else { request.to_string() };
        let answer =
            self.while_open(self.client.request(format!("$JS.API.{operation}"), body.into())).await?;
        let answer = answer.map_err(|error| format!("JetStream does not answer: {error}"))?;
        let answer: Value = serde_json::from_slice(&answer.payload)?;
        match (answer["error"]["code"].as_u64(), answer["error"]["description"].as_str()) {
            (None, _) => Ok(Some(answer)),
            (Some(404), _) => Ok(None),
            (_, why) => Err(format!("JetStream refuses {operation}: {}", why.unwrap_or_default()).into()),
        }
    }
}

#[async_trait]
impl Transport for Nats {
    fn describe(&self) -> String {
        self.address.shown(&["subject"])
    }

    async fn sender(&self, terms: &Terms) -> Result<Box<dyn Sender>, Trouble> {
        let line = self.connect(terms).await?;
        if !terms.replies_only {
            self.stream(&line, terms).await?;
        }
        Ok(Box::new(publisher::Publisher { line, subject: self.subject.as_str().into() }))
    }

    async fn receiver(&self, terms: &Terms) -> Result<Box<dyn Receiver>, Trouble> {
        let line = self.connect(terms).await?;
        let stream = self.stream(&line, terms).await?;
        let name = self.address.parameter("group").unwrap_or_else(|| terms.name.clone());
        Ok(Box::new(consumer::Consumer::start(line, stream, name, &self.subject, terms.declare).await?))
    }

    fn binding(&self) -> Binding {
        Binding::Nats
    }

    fn address(&self) -> Option<String> {
        Some(self.subject.clone())
    }
}

/// Such headers are orders to the stream: to drop a duplicate, or even all that it has.
fn is_the_servers(header: &str) -> bool {
    header.get(..5).is_some_and(|start| start.eq_ignore_ascii_case("nats-"))
}
