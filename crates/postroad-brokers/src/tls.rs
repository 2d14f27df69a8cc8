//! The TLS that a URL asks for.

use std::sync::Arc;

use postroad_core::BoxError;
pub use rustls::ClientConfig;
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::Address;

impl Address {
    /// Reads the files anew, so that they can rotate.
    pub async fn tls(&self) -> Result<ClientConfig, BoxError> {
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

pub async fn read(file: &str) -> Result<String, BoxError> {
    let text =
        tokio::fs::read_to_string(file).await.map_err(|error| format!("cannot read {file}: {error}"))?;
    Ok(text.trim().to_owned())
}
