//! Messages as an instance keeps them, inside its JSON. These are stored formats.

use postroad_core::{Destination, Envelope, Letter, MessageId, Meta, Priority};
use postroad_keyring::{Keys, token};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::Message;
use crate::messages::decode_body;

/// A message's type and body.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Content {
    #[serde(rename = "type")]
    pub name: String,
    pub body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Body {
    Json(Box<RawValue>),
    Bytes { content_type: String, base64: String },
}

impl Content {
    pub fn new(name: &str, content_type: &str, bytes: &[u8]) -> Self {
        match (content_type == Meta::JSON).then(|| serde_json::from_slice(bytes).ok()).flatten() {
            Some(json) => Self { name: name.into(), body: Body::Json(json) },
            None => Self::opaque(name, content_type, bytes),
        }
    }

    pub fn opaque(name: &str, content_type: &str, bytes: &[u8]) -> Self {
        use base64::Engine;
        let base64 = base64::engine::general_purpose::STANDARD.encode(bytes);
        Self { name: name.into(), body: Body::Bytes { content_type: content_type.into(), base64 } }
    }

    /// Its content type and its bytes.
    pub fn bytes(&self) -> (&str, Vec<u8>) {
        use base64::Engine;
        match &self.body {
            Body::Json(json) => (Meta::JSON, json.get().into()),
            Body::Bytes { content_type, base64 } => {
                (content_type, base64::engine::general_purpose::STANDARD.decode(base64).unwrap_or_default())
            }
        }
    }

    /// The length of its body.
    pub fn size(&self) -> usize {
        match &self.body {
            Body::Json(json) => json.get().len(),
            Body::Bytes { base64, .. } => base64.trim_end_matches('=').len() * 3 / 4,
        }
    }

    /// Its body, if that is JSON.
    pub fn json(&self) -> Option<&RawValue> {
        if let Body::Json(json) = &self.body { Some(json) } else { None }
    }

    /// Its body for an error or a note, which shows no ciphertext.
    pub fn shown(&self) -> String {
        String::from_utf8_lossy(&token::masked(&self.bytes().1)).into_owned()
    }

    /// With the keys of the present scope.
    pub fn decode<M: Message>(&self) -> Result<M, String> {
        let (content_type, bytes) = self.bytes();
        decode_body(&Keys::current(), &bytes, content_type)
            .map_err(|error| format!("the journal's {:?} is not a valid {:?}: {error}", self.name, M::NAME))
    }

    /// Whether two bodies say the same, leaving aside fields that only one of them has. Encrypted values agree
    /// if their subjects do, since one may have been erased.
    pub fn agrees_with(&self, other: &Self) -> bool {
        match (&self.body, &other.body) {
            (Body::Json(a), Body::Json(b)) if a.get() != b.get() => {
                let value =
                    |json: &RawValue| serde_json::from_slice(&token::masked(json.get().as_bytes())).ok();
                value(a).zip(value(b)).is_some_and(|(a, b)| agree(&a, &b))
            }
            _ => self.bytes() == other.bytes(),
        }
    }
}

fn agree(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Object(a), Value::Object(b)) => {
            let mut shared = a.iter().filter_map(|(field, a)| Some((a, b.get(field)?))).peekable();
            // With no field in common they are two variants of an enum.
            (shared.peek().is_some() || a.is_empty() || b.is_empty()) && shared.all(|(a, b)| agree(a, b))
        }
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| agree(a, b)),
        _ => a == b,
    }
}

/// A message that has been checked and addressed, to be sent later.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Packet {
    pub content: Content,
    pub queue: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    /// From 0 for the lowest.
    priority: usize,
    pub meta: Meta,
}

impl Packet {
    /// `None` for a letter that is published, or has a delay, an expiry or an id of its sender's.
    pub fn of(letter: Letter) -> Option<Self> {
        let Letter { envelope, to: Destination::Queue(queue), due: None, expires: None, remember: None } =
            letter
        else {
            return None;
        };
        let Envelope { name, key, tenant, priority, meta, body, .. } = envelope;
        let content = Content::new(&name, meta.content_type(), &body);
        Some(Self { content, queue, key, tenant, priority: priority as usize, meta })
    }

    pub fn letter(&self, id: MessageId) -> Letter {
        let Self { content, queue, key, tenant, priority, meta } = self.clone();
        let (body, priority) = (content.bytes().1, Priority::ALL.get(priority).copied().unwrap_or_default());
        Letter {
            envelope: Envelope { id, name: content.name, key, tenant, priority, meta, body },
            to: Destination::Queue(queue),
            due: None,
            expires: None,
            remember: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bodies_agree_unless_a_field_that_both_have_differs() {
        let agree = |a: &str, b: &str| {
            Content::new("m", Meta::JSON, a.as_bytes()).agrees_with(&Content::new(
                "m",
                Meta::JSON,
                b.as_bytes(),
            ))
        };
        assert!(agree(r#"{"a":1,"b":[{"c":2}]}"#, r#"{"b":[{"c":2,"new":0}],"a":1}"#));
        assert!(!agree(r#"{"a":1,"b":2}"#, r#"{"a":1,"b":3}"#));
        assert!(!agree(r#"{"Credit":5}"#, r#"{"Debit":5}"#));
        assert!(!agree("[1]", "[1,2]"));
    }

    #[test]
    fn any_bytes_come_back_as_they_were() {
        for (content_type, bytes) in
            [("application/cbor", &b"\0\xff"[..]), (Meta::JSON, b"{"), (Meta::JSON, b"1e400")]
        {
            let stored = serde_json::to_string(&Content::new("m", content_type, bytes)).unwrap();
            assert_eq!(
                serde_json::from_str::<Content>(&stored).unwrap().bytes(),
                (content_type, bytes.to_vec())
            );
        }
    }
}
