//! Turning events of old shapes into the present ones, as they are read.

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use postroad_core::BoxError;
use postroad_keyring::Keys;

use crate::messages::{decode_body, encode_body};
use crate::steps::panic_text;
use crate::{Codec, Message};

type Cast = dyn Fn(&Keys, &[u8], &str) -> Result<Vec<u8>, BoxError> + Send + Sync;

#[derive(Clone)]
struct Upcaster {
    from: &'static str,
    to: &'static str,
    content_type: &'static str,
    cast: Arc<Cast>,
}

/// One for each name of each old type. An app whose upcasters go in a circle does not start.
#[derive(Clone, Default)]
pub(crate) struct Upcasters(Vec<Upcaster>);

/// The present name of a type, and then its former ones.
pub(crate) fn names<M: Message>() -> impl Iterator<Item = &'static str> {
    [M::NAME].into_iter().chain(M::FORMERLY.iter().copied())
}

impl Upcasters {
    pub fn add<Old: Message, New: Message>(&mut self, upcast: impl Fn(Old) -> New + Send + Sync + 'static) {
        let cast: Arc<Cast> = Arc::new(move |keys, body, content_type| {
            encode_body(&upcast(decode_body(keys, body, content_type)?))
        });
        let (to, content_type) = (New::NAME, New::Codec::CONTENT_TYPE);
        self.0.extend(names::<Old>().map(|from| Upcaster { from, to, content_type, cast: cast.clone() }));
    }

    fn of(&self, name: &str) -> Option<&Upcaster> {
        self.0.iter().find(|upcaster| upcaster.from == name)
    }

    /// This name, and each that an event of it can be upcast to, in turn.
    pub fn chain<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::successors(Some(name), |name| Some(self.of(name)?.to)).take(self.0.len() + 1)
    }

    /// Returns `None` for an event of another type.
    pub fn decode<'a, M: Message>(
        &self,
        keys: &Keys,
        mut name: &'a str,
        body: &[u8],
        mut content_type: &'a str,
    ) -> Option<Result<M, BoxError>> {
        let casts = self.chain(name).position(|name| names::<M>().any(|own| own == name))?;
        let decode = AssertUnwindSafe(|| {
            let mut body = Cow::Borrowed(body);
            for _ in 0..casts {
                let Some(upcaster) = self.of(name) else { break };
                body = (upcaster.cast)(keys, &body, content_type)?.into();
                (name, content_type) = (upcaster.to, upcaster.content_type);
            }
            decode_body(keys, &body, content_type)
        });
        Some(
            catch_unwind(decode)
                .unwrap_or_else(|panic| Err(format!("a panic: {}", panic_text(&*panic)).into())),
        )
    }

    pub fn pairs(&self) -> impl Iterator<Item = [&'static str; 2]> {
        self.0.iter().map(|upcaster| [upcaster.from, upcaster.to])
    }

    pub fn mistakes(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|Upcaster { from, .. }| {
            if self.0.iter().filter(|other| other.from == *from).count() > 1 {
                return Some(format!("the event {from:?} has two upcasters"));
            }
            let circles = self.chain(from).skip(1).any(|name| name == *from);
            circles
                .then(|| format!("the event {from:?} is upcast to itself: give each shape a name of its own"))
        })
    }
}
