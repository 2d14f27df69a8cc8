//! Describing the far end of a relay or a listener.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use postroad_brokers::{Format, MemoryQueue, Terms, Transport, Trouble};
use postroad_core::after;
use postroad_stores::{StoreOptions, archive_location};
use tokio::time::timeout_at;

use super::store::OtherStore;
use crate::context::Context;

/// A broker's queue, stream or topic, a webhook, or a queue of another store. A URL alone converts into it.
///
/// ```
/// use postroad::{Endpoint, Format};
///
/// let sales = Endpoint::new("amqp://broker?exchange=Sales").format(Format::nservicebus()).declare(false);
/// ```
#[derive(Clone)]
#[must_use]
pub struct Endpoint {
    place: Place,
    pub(super) format: Format,
    declare: bool,
    timeout: Duration,
    claims: Option<(String, usize)>,
}

#[derive(Clone)]
enum Place {
    Url(String),
    Custom(Arc<dyn Transport>),
}

impl Endpoint {
    /// A mistake in the URL is reported when the app starts.
    pub fn new(url: impl Into<String>) -> Self {
        Self::at(Place::Url(url.into()))
    }

    /// On a transport of your own.
    pub fn custom(transport: impl Transport) -> Self {
        Self::at(Place::Custom(Arc::new(transport)))
    }

    /// A queue of another store, where a URL cannot say all about that store.
    pub fn store(store: impl Into<StoreOptions>, queue: impl Into<String>) -> Self {
        Self::custom(OtherStore { options: store.into(), queue: queue.into() })
    }

    fn at(place: Place) -> Self {
        Self {
            place,
            format: Format::default(),
            declare: true,
            timeout: Duration::from_secs(30),
            claims: None,
        }
    }

    /// [`Format::postroad`] by default.
    pub fn format(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// Whether to create the queues, streams and bindings that are missing, or only to check for them. On by default.
    pub fn declare(self, declare: bool) -> Self {
        Self { declare, ..self }
    }

    /// How long a call to it may take before that is an outage. 30 s by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Leaves each body of over `bytes` in a folder or under `s3://BUCKET/PREFIX`, and sends only its name. The
    /// listener needs the same location. Nothing is removed from there.
    pub fn claim_check(self, location: impl Into<String>, bytes: usize) -> Self {
        Self { claims: Some((location.into(), bytes)), ..self }
    }

    /// Its address, with no secret in it.
    #[doc(hidden)]
    pub fn describe(&self, listens: bool) -> Result<String, String> {
        Ok(self.transport(listens)?.describe())
    }

    #[doc(hidden)]
    pub fn transport(&self, listens: bool) -> Result<Arc<dyn Transport>, String> {
        match &self.place {
            Place::Custom(transport) => Ok(transport.clone()),
            Place::Url(url) => match OtherStore::of(url) {
                Some(store) => store.map(|store| Arc::new(store) as _),
                None => postroad_brokers::open(url, listens).map_err(|error| error.to_string()),
            }
            .map_err(|why| format!("cannot use its URL: {why}")),
        }
    }

    /// Checks it, and connects to nothing.
    pub(super) fn open(&self, name: &str, listens: bool) -> Result<Opened, String> {
        if self.timeout.is_zero() {
            return Err("its timeout must be above zero".into());
        }
        let located = |(given, bytes): &(String, usize)| match archive_location(given) {
            Ok(location) => Ok((location, *bytes)),
            Err(error) => Err(error.message().replace("an archive", "large bodies")),
        };
        let (mut terms, transport) = (Terms::new(name), self.transport(listens)?);
        (terms.declare, terms.timeout) = (self.declare, self.timeout.min(Duration::from_secs(86_400)));
        if transport.binding() == postroad_brokers::Binding::Store
            && (self.format != Format::postroad() || self.claims.is_some())
        {
            return Err("a store takes no format and no claim check".into());
        }
        let claims = self.claims.as_ref().map(located).transpose()?;
        Ok(Opened { transport, format: self.format.clone(), terms, claims })
    }
}

macro_rules! urls {
    ($($text:ty),*) => {$(
        impl From<$text> for Endpoint {
            fn from(url: $text) -> Self {
                Self::new(url)
            }
        }
    )*};
}

urls!(&str, &String, String);

impl From<MemoryQueue> for Endpoint {
    fn from(queue: MemoryQueue) -> Self {
        Self::custom(queue)
    }
}

#[cfg(feature = "http")]
impl From<postroad_brokers::HttpInbox> for Endpoint {
    fn from(inbox: postroad_brokers::HttpInbox) -> Self {
        Self::custom(inbox)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({})", self.describe(false).or_else(|_| self.describe(true)).unwrap_or_default())
    }
}

#[derive(Clone)]
pub(super) struct Opened {
    pub transport: Arc<dyn Transport>,
    pub format: Format,
    pub terms: Terms,
    /// Where large bodies are left, and how large they are.
    pub claims: Option<(String, usize)>,
}

impl Opened {
    pub fn terms(&self, context: &Context) -> Terms {
        let mut terms = self.terms.clone();
        terms.monitor = context.monitor.clone();
        terms
    }

    /// Gives a call its deadline, and a moment more in which the transport can say what it was waiting for.
    pub async fn timed<T>(&self, call: impl Future<Output = Result<T, Trouble>>) -> Result<T, Trouble> {
        let deadline = self.terms.timeout;
        let result = timeout_at(after(deadline + Duration::from_secs(2)), call).await;
        result.unwrap_or_else(|_| Err(Trouble::away(format!("it did not answer within {deadline:?}"))))
    }
}
