//! HTTP: webhooks out, and a router or a server for those that come in.
//!
//! The query of a URL is its server's, so Postroad's own parameters stand after the `#`.

mod inbox;
mod signing;
mod webhook;

use async_trait::async_trait;
use postroad_core::BoxError;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use url::Url;

pub use self::inbox::HttpInbox;
pub use self::signing::Secrets;
use crate::{Address, Binding, Receiver, Sender, Terms, Transport, Trouble};

pub(crate) struct Http {
    url: Url,
    /// With the parameters as its query.
    options: Address,
    secrets: Secrets,
}

impl Http {
    pub fn open(url: &str, listens: bool) -> Result<Self, BoxError> {
        let mut url = Url::parse(url)?;
        let (mut options, is_tls) = (url.clone(), url.scheme() == "https");
        // A secret is base64, whose plus would be a blank in a query.
        options.set_query(url.fragment().map(|fragment| fragment.replace('+', "%2B")).as_deref());
        [&mut url, &mut options].into_iter().for_each(|url| url.set_fragment(None));
        options.set_path("");
        let known = ["secret", if listens { "unsigned" } else { "token" }];
        let options = Address::parse(options.as_str(), is_tls, &known)?;
        let secrets = Secrets::of(options.parameters("secret"))?;
        if listens && is_tls {
            return Err(
                "Postroad serves plain HTTP: put a proxy in front, or mount an `HttpInbox` in your server"
                    .into(),
            );
        }
        let is_local = options
            .host()?
            .parse()
            .map_or(options.host()? == "localhost", |ip: std::net::IpAddr| ip.is_loopback());
        if listens
            && secrets.is_empty()
            && !is_local
            && options.choice("unsigned", &["refuse", "accept"])? != "accept"
        {
            return Err("anyone could send to it: add #secret=whsec_…, or #unsigned=accept".into());
        }
        Ok(Self { url, options, secrets })
    }
}

#[async_trait]
impl Transport for Http {
    /// A webhook's path is often its secret.
    fn describe(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    async fn sender(&self, terms: &Terms) -> Result<Box<dyn Sender>, Trouble> {
        Ok(Box::new(webhook::Webhook::new(self, terms).await?))
    }

    async fn receiver(&self, terms: &Terms) -> Result<Box<dyn Receiver>, Trouble> {
        let socket = TcpListener::bind((self.options.host()?, self.url.port().unwrap_or(80))).await?;
        let (inbox, mut server) = (HttpInbox::with(self.secrets.clone()), JoinSet::new());
        let (path, posts) = (self.url.path().to_owned(), inbox.handler());
        // Not as a route, which would read braces and colons in the path as its own.
        let router = axum::Router::new().fallback_service(posts).layer(axum::middleware::from_fn(
            move |request: axum::extract::Request, next: axum::middleware::Next| {
                let is_here = request.uri().path() == path;
                async move {
                    if is_here { Ok(next.run(request).await) } else { Err(axum::http::StatusCode::NOT_FOUND) }
                }
            },
        ));
        server.spawn(async move { axum::serve(socket, router).await });
        inbox.take(terms, server)
    }

    fn binding(&self) -> Binding {
        Binding::Http
    }
}
