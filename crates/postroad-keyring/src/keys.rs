//! The data keys that some texts of one tenant need, and all that is done with them. It does no I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use postroad_core::store::Subject;
use postroad_core::{BoxError, Error, Fault, Meta, Result, faults};

use crate::cache::Cell;
use crate::cipher::{Secret, decode, encode};
use crate::scope::{self, Reading};
use crate::token::{self, Kind, Token};

/// It is cheap to clone, and costs nothing while it is empty. A key that could not be had is an error only for
/// whoever reads a value of it, so that a type which leaves a field out needs no key for that.
#[derive(Clone, Default)]
pub struct Keys(Option<Arc<Wanted>>);

#[derive(Clone)]
struct Wanted {
    tenant: Option<String>,
    slots: BTreeMap<String, Slot>,
    /// The subjects that the texts say have been erased.
    blank: Vec<String>,
}

#[derive(Clone)]
pub(crate) enum Slot {
    /// The store has no such subject, or has not been asked.
    Unknown,
    Known(Arc<Cell>),
    Failed(&'static Fault, Arc<str>),
}

impl Slot {
    pub fn failed(error: &Error) -> Self {
        Self::Failed(error.fault(), error.message().into())
    }
}

impl Keys {
    /// Those for reading a text. A [`Vault`](crate::Vault) has yet to fill them in.
    pub fn of(tenant: Option<&str>, text: &[u8]) -> Self {
        let mut keys = Self::default();
        keys.want(tenant, text);
        keys
    }

    /// Adds those of another text of the same tenant.
    pub fn want(&mut self, tenant: Option<&str>, text: &[u8]) {
        for (name, is_blank) in token::stored_subjects(text) {
            let blank = is_blank.then(|| name.clone());
            self.add(tenant, name).blank.extend(blank);
        }
    }

    /// Those for sealing the drafts in a text.
    pub fn of_drafts(tenant: Option<&str>, text: &[u8]) -> Self {
        let mut keys = Self::default();
        keys.want_drafts(tenant, text);
        keys
    }

    /// A header may also name subjects that a user's text has made up, which must get no keys.
    fn want_drafts(&mut self, tenant: Option<&str>, text: &[u8]) {
        for (_, token) in Kind::Draft.find(text) {
            token.subject().into_iter().for_each(|name| _ = self.add(tenant, name));
            if let Some(plain) = token.header.contains('~').then(|| token.open_draft()).flatten() {
                self.want_drafts(tenant, &plain);
            }
        }
    }

    fn add(&mut self, tenant: Option<&str>, name: String) -> &mut Wanted {
        let new =
            || Arc::new(Wanted { tenant: tenant.map(Into::into), slots: BTreeMap::new(), blank: Vec::new() });
        let wanted = Arc::make_mut(self.0.get_or_insert_with(new));
        wanted.slots.entry(name).or_insert(Slot::Unknown);
        wanted
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    fn tenant(&self) -> Option<&str> {
        self.0.as_ref()?.tenant.as_deref()
    }

    fn slot(&self, name: &str) -> &Slot {
        self.0.as_ref().and_then(|wanted| wanted.slots.get(name)).unwrap_or(&Slot::Unknown)
    }

    /// Its tenant, and each subject's name and slot.
    pub(crate) fn slots(&mut self) -> impl Iterator<Item = (Option<&str>, &str, &mut Slot)> {
        self.0.iter_mut().map(Arc::make_mut).flat_map(|Wanted { tenant, slots, .. }| {
            let tenant = tenant.as_deref();
            slots.iter_mut().map(move |(name, slot)| (tenant, &**name, slot))
        })
    }

    /// The subjects that a text says have been erased, and whose keys it has. Either the text has been cut short, or
    /// its writer has heard of the erasure first.
    pub(crate) fn disputed(&self) -> impl Iterator<Item = &String> {
        let has_key = |name: &&String| matches!(self.slot(name), Slot::Known(cell) if !cell.is_erased());
        self.0.iter().flat_map(|wanted| &wanted.blank).filter(has_key)
    }

    fn subject(&self, name: &str) -> Subject {
        Subject { tenant: self.tenant().map(Into::into), name: name.into() }
    }

    /// The subjects that have a key, as far as is known.
    pub fn living(&self) -> impl Iterator<Item = Subject> {
        let names = self.0.iter().flat_map(|wanted| &wanted.slots).filter(|(_, slot)| match slot {
            Slot::Unknown => false,
            Slot::Known(cell) => !cell.is_erased(),
            Slot::Failed(..) => true,
        });
        names.map(|(name, _)| self.subject(name))
    }

    /// If the body is wholly encrypted and its subject has been erased, the error that says so.
    pub fn erased(&self, body: &[u8]) -> Option<Error> {
        let is_erased = |slot: &Slot| matches!(slot, Slot::Known(cell) if cell.is_erased());
        let name = self.0.as_ref()?.slots.values().any(is_erased).then(|| token::whole_subject(body))??;
        is_erased(self.slot(&name)).then(|| self.is_gone(&name))
    }

    fn is_gone(&self, name: &str) -> Error {
        faults::SUBJECT_ERASED.error(format!("{} has been erased", self.subject(name)))
    }

    fn cell(&self, name: &str) -> Result<&Cell> {
        match self.slot(name) {
            Slot::Known(cell) => Ok(cell),
            Slot::Failed(fault, why) => Err(fault.error(&**why)),
            Slot::Unknown => Err(faults::UNDECRYPTABLE.error(format!(
                "{} has no key here: the value is another tenant's or store's, or its key was lost in a restore",
                self.subject(name)
            ))),
        }
    }

    /// A token's subject, and its plaintext unless that has been erased.
    pub(crate) fn open(&self, token: Token<'_>) -> Result<(String, Option<Secret>)> {
        let name = token.subject().unwrap_or_default();
        let plain = match token.kind {
            Kind::Draft => token.open_draft(),
            Kind::Stored => {
                let open =
                    |key: &crate::cipher::Key| key.open(&token.binding(self.tenant()), decode(token.data)?);
                self.cell(&name)?.with(open).unwrap_or(Some(Secret::default()))
            }
        };
        let plain = plain.ok_or_else(|| {
            let why = "it was changed or cut short, or was encrypted for another tenant or subject";
            faults::UNDECRYPTABLE.error(format!("a value of {} does not decrypt: {why}", self.subject(&name)))
        })?;
        Ok((name, Some(plain).filter(|plain| !plain.is_empty())))
    }

    /// Decrypts a body if it is wholly encrypted, and decodes it in a scope. A fault of the keyring's is an [`Error`].
    pub fn read<T>(
        &self,
        body: &[u8],
        content_type: &str,
        decode: impl FnOnce(&[u8], &str) -> Result<T, BoxError>,
    ) -> Result<(T, Reading), BoxError> {
        let mut count = 0;
        let (result, reading) = self.enter(|| {
            let mut plain = None::<Secret>;
            while let Some(token) = match &plain {
                // What has been decrypted is not damaged, so there only a true token counts.
                Some(plain) => token::whole(parts(plain).1).filter(|token| Token::parse(token).is_some()),
                None => token::whole(body),
            } {
                let opened = Token::split(token)
                    .and_then(|token| self.open(token))
                    .and_then(|(name, plain)| plain.ok_or_else(|| self.is_gone(&name)));
                scope::decrypted(plain.insert(opened.inspect_err(scope::note)?));
            }
            let (content_type, text) = plain.as_ref().map_or((content_type, body), |plain| parts(plain));
            count = if self.is_empty() { 0 } else { fields(text).count() };
            decode(text, content_type).map_err(|error| match error.downcast_ref() {
                Some(json) if is_at_a_field(json, text) => still_encrypted().into(),
                Some(json) if plain.is_some() => format!("once decrypted, it {}", misfit(json)).into(),
                _ if plain.is_some() => "once decrypted, its codec refuses it".into(),
                _ => error,
            })
        });
        match reading.error() {
            Some(error) => Err(error.into()),
            None => Ok((result?, reading.of_fields(count))),
        }
    }

    /// Fails if what a message is written as again has a field as it was stored, which its type has then taken for
    /// plain JSON. Whoever only imitates such a field cannot make that happen.
    pub fn check_decrypted(&self, written: &[u8]) -> Result<()> {
        let is_imitation = |token| self.open(token).is_err_and(|error| error.is(faults::UNDECRYPTABLE));
        match fields(written).all(|(_, token)| is_imitation(token)) {
            true => Ok(()),
            false => Err(still_encrypted()),
        }
    }

    /// The text with its drafts encrypted, or `None` if it has none. What is of an erased subject is left out, and
    /// unless it was read as erased, `lost` says so.
    pub fn seal(&self, text: &[u8], lost: &mut Option<Error>) -> Result<Option<Secret>> {
        Kind::Draft.replace(text, |token| {
            // An error's text may quote a part of one.
            let Ok((name, plain)) = self.open(token) else { return Ok(token.stored("")) };
            let plain = plain.unwrap_or_default();
            let inner = self.seal(&plain, lost)?;
            let binding = token.binding(self.tenant());
            let data =
                self.cell(&name)?.with(|key| encode(key.seal(&binding, inner.as_ref().unwrap_or(&plain))));
            if data.is_none() && !plain.is_empty() {
                lost.get_or_insert_with(|| self.is_gone(&name));
            }
            Ok(token.stored(&data.unwrap_or_default()))
        })
    }

    /// The text with what these keys open as drafts again, to be sealed for another tenant. `None` if it has no token.
    pub fn redraft(&self, text: &[u8]) -> Result<Option<Secret>> {
        Kind::Stored.replace(text, |token| match self.open(token) {
            Ok((name, plain)) => {
                let plain = plain.unwrap_or_default();
                Ok(token::draft(&name, self.redraft(&plain)?.as_ref().unwrap_or(&plain)))
            }
            Err(error) if error.is(faults::UNDECRYPTABLE) => Ok(token.stored(token.data)),
            Err(error) => Err(error),
        })
    }
}

/// The content type and the body in the plaintext of a whole body.
fn parts(plain: &[u8]) -> (&str, &[u8]) {
    let split = |at| Some((str::from_utf8(&plain[..at]).ok()?, &plain[at + 1..]));
    let (content_type, body) = memchr::memchr(b'\n', plain).and_then(split).unwrap_or(("", plain));
    (if content_type.is_empty() { Meta::JSON } else { content_type }, body)
}

/// The stored fields of some JSON, each with the place of its object.
fn fields(json: &[u8]) -> impl Iterator<Item = (std::ops::RangeInclusive<usize>, Token<'_>)> {
    Kind::Stored.find(json).filter_map(|(place, token)| {
        let mut before = &json[..place.start];
        for part in ["\"", ":", "\"", token::FIELD, "\"", "{"] {
            before = before.trim_ascii_end().strip_suffix(part.as_bytes())?;
        }
        let after = json[place.end..].strip_prefix(b"\"")?.trim_ascii_start();
        Some((before.len()..=json.len() - after.len() + 1, token))
    })
}

/// Whether reading stopped at an encrypted field, which a type that expects one passes.
fn is_at_a_field(error: &serde_json::Error, json: &[u8]) -> bool {
    let lines = json.split_inclusive(|byte| *byte == b'\n').take(error.line().saturating_sub(1));
    let offset = lines.map(<[u8]>::len).sum::<usize>() + error.column();
    let text = error.to_string();
    let is_for_its_shape = ["invalid type: map", "missing field", "unknown field `$", "unknown variant `$"];
    is_for_its_shape.iter().any(|start| text.starts_with(start))
        && fields(json).any(|(place, _)| place.contains(&offset))
}

fn still_encrypted() -> Error {
    faults::STILL_ENCRYPTED.error("it has an encrypted field where its type has no `Protected`")
}

/// Why some plaintext cannot be read, as the end of a sentence. Serde's own words would quote it.
pub fn misfit(error: &serde_json::Error) -> String {
    let text = error.to_string();
    match text.starts_with("missing field") {
        true => format!("has a {text}"),
        false => format!("does not fit its type at line {} column {}", error.line(), error.column()),
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Keys")
    }
}
