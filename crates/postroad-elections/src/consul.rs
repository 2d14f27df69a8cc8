//! A key in Consul, swapped by its `ModifyIndex`.
//!
//! It uses no session: one may outlive its TTL by as much again, and carries no token.

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use postroad_brokers::Address;
use postroad_core::BoxError;
use reqwest::Method;

use crate::http::{Endpoint, Http};
use crate::record::{DAMAGED, Record};
use crate::register::{Register, Server};

pub(crate) struct Consul {
    endpoint: Endpoint,
    path: String,
}

struct Key {
    http: Http,
    path: String,
    /// Consul takes 0 to mean that the key must not exist.
    index: u64,
}

impl Consul {
    pub(crate) fn open(url: &str, is_tls: bool, name: &str) -> Result<Self, BoxError> {
        let address = Address::parse(url, is_tls, &["token", "token_file"])?;
        let prefix = match address.url.path().trim_matches('/') {
            "" => "postroad/election",
            prefix => prefix,
        };
        let path = format!("/v1/kv/{prefix}/{name}");
        Ok(Self { endpoint: Endpoint::new(address, if is_tls { 8501 } else { 8500 })?, path })
    }
}

#[async_trait]
impl Server for Consul {
    async fn connect(&self) -> Result<Box<dyn Register>, BoxError> {
        Ok(Box::new(Key { http: self.endpoint.connect().await?, path: self.path.clone(), index: 0 }))
    }
}

#[async_trait]
impl Register for Key {
    async fn read(&mut self) -> Result<Option<String>, BoxError> {
        // A deposed server's old token would look like a restore.
        let request = self.http.request(Method::GET, &format!("{}?consistent", self.path))?;
        let Some(entries) = self.http.send(request, &[404]).await? else {
            self.index = 0;
            return Ok(None);
        };
        self.index = entries[0]["ModifyIndex"].as_u64().ok_or(DAMAGED)?;
        let value = BASE64_STANDARD.decode(entries[0]["Value"].as_str().ok_or(DAMAGED)?)?;
        Ok(Some(String::from_utf8(value).map_err(|_| DAMAGED)?))
    }

    async fn swap(&mut self, record: &Record) -> Result<bool, BoxError> {
        let request = self.http.request(Method::PUT, &format!("{}?cas={}", self.path, self.index))?;
        Ok(self.http.send(request.body(record.text()?), &[]).await?.is_some_and(|answer| answer == true))
    }
}
