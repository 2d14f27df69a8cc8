//! The signatures of Standard Webhooks.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use postroad_core::BoxError;
use sha2::Sha256;

use crate::Frame;

pub(super) const ID: &str = "webhook-id";
pub(super) const TIMESTAMP: &str = "webhook-timestamp";
pub(super) const SIGNATURE: &str = "webhook-signature";
const SKEW: Duration = Duration::from_secs(300);

/// There are several while one replaces another.
#[derive(Clone, Debug, Default)]
pub struct Secrets(Vec<Hmac<Sha256>>);

impl Secrets {
    pub fn of(secrets: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, BoxError> {
        let keyed = |secret: &str| {
            let key = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap_or(secret)).ok();
            let keyed = key
                .filter(|key| (24..=64).contains(&key.len()))
                .and_then(|key| Hmac::new_from_slice(&key).ok());
            keyed.ok_or("a secret is whsec_ and then 24 to 64 bytes in base64")
        };
        Ok(Self(secrets.into_iter().map(|secret| keyed(secret.as_ref())).collect::<Result<_, _>>()?))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn macs(&self, id: &str, timestamp: &str, body: &[u8]) -> impl Iterator<Item = Hmac<Sha256>> {
        let head = format!("{id}.{timestamp}.");
        self.0.iter().map(move |key| key.clone().chain_update(&head).chain_update(body))
    }

    pub fn sign(&self, id: &str, timestamp: &str, body: &[u8]) -> String {
        let signed =
            self.macs(id, timestamp, body).map(|mac| BASE64_STANDARD.encode(mac.finalize().into_bytes()));
        Vec::from_iter(signed.map(|signature| format!("v1,{signature}"))).join(" ")
    }

    /// `now` is in seconds since 1970.
    pub fn verify(&self, frame: &Frame, now: i64) -> Result<(), &'static str> {
        let [Some(id), Some(timestamp), Some(signatures)] =
            [ID, TIMESTAMP, SIGNATURE].map(|name| frame.header(name))
        else {
            return Err("it lacks webhook-id, webhook-timestamp or webhook-signature");
        };
        if !timestamp.parse().is_ok_and(|then: i64| then.abs_diff(now) <= SKEW.as_secs()) {
            return Err("its webhook-timestamp is over five minutes from this clock");
        }
        let given = signatures
            .split(' ')
            .take(16)
            .filter_map(|it| BASE64_STANDARD.decode(it.strip_prefix("v1,")?).ok());
        let given = Vec::from_iter(given);
        let is_given =
            |mac: Hmac<Sha256>| given.iter().any(|signature| mac.clone().verify_slice(signature).is_ok());
        if self.macs(id, timestamp, &frame.body).any(is_given) {
            Ok(())
        } else {
            Err("its signature is wrong")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIGNED: &str = "v1,V1OCJypmZTcdh+tJ4lUf0E8LEvTUioQuah8CaQK3eDM=";

    #[test]
    fn a_signature_covers_the_id_the_time_and_the_body() {
        let secrets =
            Secrets::of([format!("whsec_{}", BASE64_STANDARD.encode("postroad-example-key-024"))]).unwrap();
        assert_eq!(secrets.sign("msg_7", "1772357400", br#"{"cents":5}"#), SIGNED);
        let verify = |id: &str, body: &str, now| {
            let mut frame = Frame::new(body);
            let headers =
                [(ID, id), (TIMESTAMP, "1772357400"), (SIGNATURE, &format!("v1a,x v1,AAAA {SIGNED}"))];
            frame.headers.extend(headers.map(|(name, value)| (name.into(), value.into())));
            secrets.verify(&frame, now).is_ok()
        };
        assert!(verify("msg_7", r#"{"cents":5}"#, 1_772_357_700));
        assert!(!verify("msg_7", r#"{"cents":5}"#, 1_772_357_701));
        assert!(!verify("msg_8", r#"{"cents":5}"#, 1_772_357_400));
        assert!(!verify("msg_7", r#"{"cents":6}"#, 1_772_357_400));
    }
}
