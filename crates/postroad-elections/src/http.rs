//! JSON over HTTP with a bearer token, as Consul and Kubernetes speak it.

use postroad_brokers::{Address, tls};
use postroad_core::BoxError;
use reqwest::{Client, Method, RequestBuilder, redirect};
use serde_json::Value;
use url::Url;

/// More than either server stores under one name.
const LARGEST_ANSWER: usize = 4 << 20;

#[derive(Clone)]
pub(crate) struct Endpoint {
    address: Address,
    origin: Url,
}

pub(crate) struct Http {
    endpoint: Endpoint,
    client: Client,
}

impl Endpoint {
    pub(crate) fn new(address: Address, default_port: u16) -> Result<Self, BoxError> {
        let url = &address.url;
        if !url.username().is_empty() || url.password().is_some() {
            return Err("it takes a token, and no user or password".into());
        }
        let scheme = if address.is_tls { "https" } else { "http" };
        let (host, port) = (url.host_str().ok_or("it names no host")?, url.port().unwrap_or(default_port));
        Ok(Self { origin: Url::parse(&format!("{scheme}://{host}:{port}"))?, address })
    }

    pub(crate) async fn connect(&self) -> Result<Http, BoxError> {
        // The token goes to the server that the URL names, and to no other.
        let builder = Client::builder().no_proxy().redirect(redirect::Policy::none());
        let client = builder.tls_backend_preconfigured(self.address.tls().await?).build()?;
        Ok(Http { endpoint: self.clone(), client })
    }
}

impl Http {
    pub(crate) fn request(&self, method: Method, path: &str) -> Result<RequestBuilder, BoxError> {
        Ok(self.client.request(method, self.endpoint.origin.join(path)?))
    }

    /// The answer, or `None` if its status is one of the `expected` refusals.
    pub(crate) async fn send(
        &self,
        mut request: RequestBuilder,
        expected: &[u16],
    ) -> Result<Option<Value>, BoxError> {
        if let Some(token) = self.endpoint.address.parameter("token") {
            request = request.bearer_auth(token);
        } else if let Some(file) = self.endpoint.address.parameter("token_file") {
            // Each time, because a service account's token is replaced before it expires.
            request = request.bearer_auth(tls::read(&file).await?);
        }
        let (mut response, mut body) = (request.send().await?, Vec::new());
        while let Some(chunk) = response.chunk().await? {
            body.extend_from_slice(&chunk);
            if body.len() > LARGEST_ANSWER {
                return Err("its answer is too long".into());
            }
        }
        match response.status() {
            status if status.is_success() => Ok(Some(serde_json::from_slice(&body)?)),
            status if expected.contains(&status.as_u16()) => Ok(None),
            status => {
                Err(format!("it answers {status}: {:.400}", String::from_utf8_lossy(&body).trim()).into())
            }
        }
    }
}
