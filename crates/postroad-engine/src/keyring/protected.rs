//! A field that is encrypted wherever it is stored or sent.

use std::fmt;

use postroad_keyring::{misfit, scope};
use serde::de::{DeserializeOwned, Error as _};
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zeroize::Zeroizing;

use crate::Json;

/// A value about one *subject*, such as a customer. In a message, an event, a reply or a state, it is encrypted under
/// that subject's key, and once the subject is [erased](crate::SubjectHandle::erase) it has no value any more.
///
/// `Debug` does not show the value, and only Postroad can serialize it.
///
/// ```
/// use postroad::{Message, Protected};
///
/// #[derive(serde::Serialize, serde::Deserialize, Message)]
/// #[message(name = "signed-up", subject = customer)]
/// struct SignedUp {
///     customer: String,
///     email: Protected<String>,
/// }
///
/// let email = Protected::new("customer-17", "ada@example.com".to_owned());
/// assert_eq!(email.get().map(String::as_str), Some("ada@example.com"));
/// let message = SignedUp { customer: "customer-17".into(), email };
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Protected<T> {
    subject: String,
    value: Option<T>,
}

impl<T> Protected<T> {
    /// The subject is not encrypted, so name it by an id and not by an address. It is scoped by the tenant of whatever
    /// the value is in.
    pub fn new(subject: impl Into<String>, value: T) -> Self {
        Self { subject: subject.into(), value: Some(value) }
    }

    /// As it is read once its subject has been erased.
    pub fn erased(subject: impl Into<String>) -> Self {
        Self { subject: subject.into(), value: None }
    }

    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// `None` if it has been erased.
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref()
    }

    pub fn get_mut(&mut self) -> Option<&mut T> {
        self.value.as_mut()
    }

    pub fn into_inner(self) -> Option<T> {
        self.value
    }

    pub fn is_erased(&self) -> bool {
        self.value.is_none()
    }

    /// Another value of the same subject, which is erased if this is.
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Protected<U> {
        Protected { subject: self.subject, value: self.value.map(change) }
    }
}

/// It is a stored format. No string can pass for it.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "an encrypted field")]
struct Stored {
    #[serde(rename = "$protected")]
    token: String,
}

impl<T: Serialize> Serialize for Protected<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let plain =
            Zeroizing::new(self.value.as_ref().map(Json::write).transpose().map_err(S::Error::custom)?);
        let token = scope::write_field(&self.subject, plain.as_deref().unwrap_or_default());
        Stored { token: token.map_err(S::Error::custom)? }.serialize(serializer)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Protected<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (subject, plain) =
            scope::read_field(&Stored::deserialize(deserializer)?.token).map_err(D::Error::custom)?;
        let value = plain.map(|plain| serde_json::from_slice(&plain)).transpose();
        let value = value
            .map_err(|error| D::Error::custom(format!("a protected field {}, and ends", misfit(&error))))?;
        Ok(Self { subject, value })
    }
}

impl<T> fmt::Debug for Protected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Protected({:?}, {})", self.subject, if self.is_erased() { "erased" } else { ".." })
    }
}
