//! Encoding and decoding, with what is encrypted.

use postroad_core::{BoxError, Meta, faults};
use postroad_keyring::{Keys, scope};
use serde::de::DeserializeOwned;

use super::{Codec, Message};

/// The first of some subjects that is not a message's own, if that names one.
fn stranger<'a, M: Message>(message: &M, subjects: &'a [String]) -> Option<(String, &'a String)> {
    let own = subjects.first().and_then(|_| message.subject())?;
    subjects.iter().find(|subject| **subject != own).map(|other| (own, other))
}

/// Its protected fields are drafts.
pub(crate) fn encode_body<M: Message>(message: &M) -> Result<Vec<u8>, BoxError> {
    let (body, subjects) = scope::writing(|| M::Codec::encode(message));
    if !subjects.is_empty() && M::Codec::CONTENT_TYPE != Meta::JSON {
        return Err("protected fields need JSON: with another codec, encrypt the whole body".into());
    }
    match stranger(message, &subjects) {
        Some((own, other)) => {
            Err(format!("its subject is {own:?}, and it has a protected field of {other:?}").into())
        }
        None => body,
    }
}

/// A fault of the keyring's is an [`Error`](postroad_core::Error).
pub(crate) fn decode_body<M: Message>(keys: &Keys, body: &[u8], content_type: &str) -> Result<M, BoxError> {
    let (message, reading) = keys.read(body, content_type, M::Codec::decode)?;
    if let Some((own, other)) = stranger(&message, &reading.subjects) {
        return Err(faults::UNDECRYPTABLE
            .error(format!("it is about {own:?}, and has a field of {other:?}"))
            .into());
    }
    // Postroad's own types carry the bodies of others as they are.
    if reading.has_passed_fields() && !M::NAME.starts_with("postroad.") {
        keys.check_decrypted(&encode_body(&message).unwrap_or_default())?;
    }
    Ok(message)
}

/// The same for a state, a reply or a document.
pub(crate) fn decode_json<T: DeserializeOwned>(keys: &Keys, json: &[u8]) -> Result<T, BoxError> {
    Ok(keys.read(json, Meta::JSON, |json, _| Ok(serde_json::from_slice(json)?))?.0)
}
