//! A Lease in Kubernetes, swapped by its `resourceVersion`.
//!
//! A Lease has no field for a token, so the record is an annotation. The `spec` repeats it for `kubectl` and
//! dashboards, and its `renewTime` is never read.

use std::env;
use std::time::SystemTime;

use async_trait::async_trait;
use postroad_brokers::{Address, tls};
use postroad_core::BoxError;
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use serde_json::{Value, json};

use crate::http::{Endpoint, Http};
use crate::record::{DAMAGED, Record};
use crate::register::{Register, Server};

const ANNOTATION: &str = "postroad/election";
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub(crate) struct Kubernetes {
    endpoint: Endpoint,
    /// The pod's own, unless the URL names one.
    namespace: Option<String>,
    name: String,
}

struct Lease {
    http: Http,
    collection: String,
    name: String,
    last: Option<Value>,
}

impl Kubernetes {
    pub(crate) fn open(url: &str, name: &str) -> Result<Self, BoxError> {
        let mut address = Address::parse(url, true, &["token_file"])?;
        let namespace = address.url.path().trim_matches('/').to_owned();
        if !namespace.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-') {
            return Err("its path is not the name of a namespace".into());
        }
        // The pod's token is for its own cluster, so a server that the URL names is never sent it.
        if !address.url.has_host() {
            enter_cluster(&mut address)?;
        } else if namespace.is_empty() {
            return Err("expected kubernetes://HOST:PORT/NAMESPACE, or no host inside a pod".into());
        }
        let namespace = Some(namespace).filter(|namespace| !namespace.is_empty());
        Ok(Self { endpoint: Endpoint::new(address, 443)?, namespace, name: format!("postroad-{name}") })
    }
}

fn enter_cluster(Address { url, .. }: &mut Address) -> Result<(), BoxError> {
    let variable = |name| env::var(name).map_err(|_| format!("it names no host, and {name} is not set"));
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    url.set_host(Some(&if host.contains(':') { format!("[{host}]") } else { host }))?;
    url.set_port(Some(port.parse()?)).map_err(|()| "KUBERNETES_SERVICE_HOST is empty")?;
    // The first of two parameters counts, so these are defaults.
    url.query_pairs_mut()
        .append_pair("ca", &format!("{ACCOUNT}/ca.crt"))
        .append_pair("token_file", &format!("{ACCOUNT}/token"));
    Ok(())
}

#[async_trait]
impl Server for Kubernetes {
    async fn connect(&self) -> Result<Box<dyn Register>, BoxError> {
        let namespace = match &self.namespace {
            Some(namespace) => namespace.clone(),
            None => tls::read(&format!("{ACCOUNT}/namespace")).await?,
        };
        let collection = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases");
        let http = self.endpoint.connect().await?;
        Ok(Box::new(Lease { http, collection, name: self.name.clone(), last: None }))
    }
}

#[async_trait]
impl Register for Lease {
    async fn read(&mut self) -> Result<Option<String>, BoxError> {
        let request = self.http.request(Method::GET, &format!("{}/{}", self.collection, self.name))?;
        self.last = self.http.send(request, &[404]).await?;
        let Some(lease) = &self.last else { return Ok(None) };
        match lease["metadata"]["annotations"][ANNOTATION].as_str() {
            Some(text) => Ok(Some(text.to_owned())),
            // Made in advance, so that the app needs no right to create Leases.
            None if lease["spec"]["holderIdentity"].as_str().is_none_or(str::is_empty) => Ok(None),
            None => Err(DAMAGED.into()),
        }
    }

    async fn swap(&mut self, record: &Record) -> Result<bool, BoxError> {
        let mut lease = json!({
            "metadata": { "name": self.name, "annotations": { ANNOTATION: record.text()? } },
            "spec": spec(record, &self.last.as_ref().unwrap_or(&Value::Null)["spec"]),
        });
        let (request, lost) = match &self.last {
            None => {
                let request = self.http.request(Method::POST, &self.collection)?;
                (request.header(CONTENT_TYPE, "application/json"), &[409][..])
            }
            // A patch keeps others' labels, and unlike an update it cannot bring back a deleted Lease.
            Some(last) => {
                // Without a version the patch would be unconditional.
                let version = last["metadata"]["resourceVersion"].as_str().filter(|text| !text.is_empty());
                lease["metadata"]["resourceVersion"] = version.ok_or(DAMAGED)?.into();
                let request =
                    self.http.request(Method::PATCH, &format!("{}/{}", self.collection, self.name))?;
                (request.header(CONTENT_TYPE, "application/merge-patch+json"), &[404, 409][..])
            }
        };
        Ok(self.http.send(request.body(lease.to_string()), lost).await?.is_some())
    }
}

fn spec(record: &Record, last: &Value) -> Value {
    let Some(term) = &record.term else { return json!({ "holderIdentity": null }) };
    let changes_hands = last["holderIdentity"] != term.holder;
    let transitions = last["leaseTransitions"].as_u64().map_or(0, |n| n.saturating_add(changes_hands.into()));
    let largest = u64::from(i32::MAX.cast_unsigned());
    json!({
        "holderIdentity": term.holder,
        "leaseDurationSeconds": term.timeout_ms.div_ceil(1000).clamp(1, largest),
        "leaseTransitions": transitions.min(largest),
        // The server insists on six decimals.
        "renewTime": format!("{:.6}", jiff::Timestamp::try_from(SystemTime::now()).unwrap_or_default()),
    })
}
