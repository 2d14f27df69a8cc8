//! The URL of a server whose client takes none, and the TLS that it asks for.

use std::sync::Arc;

use postroad_core::BoxError;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use url::Url;

const TLS_PARAMETERS: [&str; 3] = ["ca", "cert", "key"];

#[derive(Clone)]
pub(crate) struct Address {
    pub(crate) url: Url,
    pub(crate) is_tls: bool,
}

impl Address {
    /// Refuses parameters that are not `known`. No error quotes the URL, since any part may be a secret.
    pub(crate) fn parse(url: &str, is_tls: bool, known: &[&str]) -> Result<Self, BoxError> {
        let address = Self { url: Url::parse(url)?, is_tls };
        if address.url.fragment().is_some() || address.url.path().contains('@') {
            return Err("percent-encode the special characters in it".into());
        }
        let known = [known, if is_tls { &TLS_PARAMETERS } else { &[] }].concat();
        if address.url.query_pairs().any(|(name, _)| !known.contains(&&*name)) {
            return Err(format!("its scheme takes only the parameters {known:?}").into());
        }
        if address.parameter("cert").is_some() != address.parameter("key").is_some() {
            return Err("give both `cert` and `key`, or neither".into());
        }
        Ok(address)
    }

    pub(crate) fn parameter(&self, name: &str) -> Option<String> {
        self.url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    /// Reads the files anew, so that they can rotate.
    pub(crate) async fn tls(&self) -> Result<ClientConfig, BoxError> {
        let mut roots = RootCertStore::empty();
        match self.parameter("ca") {
            Some(file) => certificates(&file).await?.into_iter().try_for_each(|ca| roots.add(ca))?,
            None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
        }
        // Named, because rustls has no default provider in an application that links two.
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let builder = builder.with_root_certificates(roots);
        let Some((cert, key)) = self.parameter("cert").zip(self.parameter("key")) else {
            return Ok(builder.with_no_client_auth());
        };
        let key = PrivateKeyDer::from_pem_slice(read(&key).await?.as_bytes())
            .map_err(|_| format!("{key} holds no private key"))?;
        Ok(builder.with_client_auth_cert(certificates(&cert).await?, key)?)
    }
}

async fn certificates(file: &str) -> Result<Vec<CertificateDer<'static>>, BoxError> {
    let found = CertificateDer::pem_slice_iter(read(file).await?.as_bytes()).collect::<Result<Vec<_>, _>>();
    Ok(found.ok().filter(|found| !found.is_empty()).ok_or_else(|| format!("{file} holds no certificate"))?)
}

pub(crate) async fn read(file: &str) -> Result<String, BoxError> {
    let text =
        tokio::fs::read_to_string(file).await.map_err(|error| format!("cannot read {file}: {error}"))?;
    Ok(text.trim().to_owned())
}
