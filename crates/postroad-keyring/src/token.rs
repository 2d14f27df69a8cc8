//! The stored format of an encrypted value: `postroad1.SUBJECTS.DATA`, all in URL-safe base64.
//!
//! `SUBJECTS` is its own subject and then, after a `~` each, those of the tokens inside it, so that all the keys that
//! it needs are known before any is used. `DATA` is bound to them and to its tenant, and is empty if its subject had
//! been erased. A field is stored as `{"$protected":TOKEN}`, and a whole body as `{"$encrypted":TOKEN}`, whose
//! plaintext is a content type, which is empty for JSON, a line feed and the body.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{LazyLock, OnceLock};

use memchr::memmem::Finder;
use postroad_core::{Meta, Result, faults, hex};

use crate::cipher::{Key, Secret, decode, encode, random};

pub const FIELD: &str = "$protected";
const WHOLE: &str = "\"$encrypted\"";
const STORED: &str = "postroad1.";

static FINDER: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(STORED));
/// What this process's drafts begin with, which no text from outside has, and their key.
static DRAFTS: OnceLock<(String, Key)> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Stored,
    Draft,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub(crate) kind: Kind,
    pub(crate) header: &'a str,
    pub(crate) data: &'a str,
}

impl Kind {
    fn prefix(self) -> Option<&'static str> {
        match self {
            Self::Stored => Some(STORED),
            Self::Draft => DRAFTS.get().map(|(prefix, _)| &**prefix),
        }
    }

    /// Where the next token of this kind may begin.
    fn next_in(self, text: &[u8]) -> Option<usize> {
        match self {
            Self::Stored => FINDER.find(text),
            Self::Draft => memchr::memmem::find(text, self.prefix()?.as_bytes()),
        }
    }

    /// The tokens in a text, with their places. Text that only looks like a stored one is among them.
    pub(crate) fn find(self, text: &[u8]) -> impl Iterator<Item = (Range<usize>, Token<'_>)> {
        let mut end = 0;
        std::iter::from_fn(move || {
            loop {
                let start = end + self.next_in(&text[end..])?;
                match self.at_start_of(&text[start..]) {
                    Some((length, token)) => {
                        end = start + length;
                        return Some((start..end, token));
                    }
                    None => end = start + 1,
                }
            }
        })
    }

    fn at_start_of(self, text: &[u8]) -> Option<(usize, Token<'_>)> {
        let (header, rest) = word(text.strip_prefix(self.prefix()?.as_bytes())?)?;
        let (data, rest) = word(rest.strip_prefix(b".")?)?;
        Some((text.len() - rest.len(), Token { kind: self, header, data }))
    }

    /// The text with its tokens replaced, or `None` if it has none.
    pub(crate) fn replace<E>(
        self,
        text: &[u8],
        mut with: impl FnMut(Token<'_>) -> Result<String, E>,
    ) -> Result<Option<Secret>, E> {
        let (mut replaced, mut copied) = (None::<Secret>, 0);
        for (place, token) in self.find(text) {
            let replaced = replaced.get_or_insert_with(|| Vec::with_capacity(text.len()).into());
            replaced.extend_from_slice(&text[copied..place.start]);
            replaced.extend_from_slice(with(token)?.as_bytes());
            copied = place.end;
        }
        replaced.iter_mut().for_each(|replaced| replaced.extend_from_slice(&text[copied..]));
        Ok(replaced)
    }
}

impl<'a> Token<'a> {
    /// If the text is one token and nothing else.
    pub fn parse(text: &'a str) -> Option<Self> {
        Self::parts(text).filter(|token| word(token.data.as_bytes()).is_some_and(|(_, rest)| rest.is_empty()))
    }

    fn parts(text: &'a str) -> Option<Self> {
        [Kind::Stored, Kind::Draft].into_iter().find_map(|kind| {
            let (header, _) = word(text.strip_prefix(kind.prefix()?)?.as_bytes())?;
            Some(Self { kind, header, data: text[kind.prefix()?.len() + header.len()..].strip_prefix('.')? })
        })
    }

    /// As [`parse`](Self::parse), for one that is about to be opened, which checks its data.
    pub(crate) fn split(text: &'a str) -> Result<Self> {
        Self::parts(text).ok_or_else(|| {
            faults::UNDECRYPTABLE.error("an encrypted value is damaged, or of an unknown version")
        })
    }

    pub fn subject(&self) -> Option<String> {
        name(self.header.split('~').next()?)
    }

    /// Its own, and those of the tokens inside it.
    pub(crate) fn subjects(&self) -> impl Iterator<Item = String> + use<'a> {
        self.header.split('~').filter_map(name)
    }

    pub(crate) fn open_draft(&self) -> Option<Secret> {
        DRAFTS.get()?.1.open(self.header, decode(self.data)?)
    }

    /// The stored token with its subjects, and this for its data.
    pub(crate) fn stored(&self, data: &str) -> String {
        format!("{STORED}{}.{data}", self.header)
    }

    pub(crate) fn binding(&self, tenant: Option<&str>) -> String {
        [STORED, self.header, ".", tenant.unwrap_or_default()].concat()
    }
}

fn is_of_a_word(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'~')
}

/// The characters of a token's part that a text begins with, and the rest.
fn word(text: &[u8]) -> Option<(&str, &[u8])> {
    let (word, rest) = text.split_at(text.iter().take_while(|byte| is_of_a_word(byte)).count());
    Some((str::from_utf8(word).ok()?, rest))
}

/// The subjects that the stored tokens in a text name, each with whether it is the own subject of one that has no data.
/// It passes over their data, which is most of the text.
pub(crate) fn stored_subjects(text: &[u8]) -> impl Iterator<Item = (String, bool)> {
    let header = |at: usize| {
        let (header, rest) = word(&text[at + STORED.len()..])?;
        Some((header, !rest.strip_prefix(b".")?.first().is_some_and(is_of_a_word)))
    };
    FINDER.find_iter(text).filter_map(header).flat_map(|(header, is_blank)| {
        header.split('~').enumerate().filter_map(move |(at, it)| Some((name(it)?, is_blank && at == 0)))
    })
}

fn name(encoded: &str) -> Option<String> {
    String::from_utf8(decode(encoded)?)
        .ok()
        .filter(|name| postroad_core::limits::check_text("", name).is_ok())
}

/// Whether this process has ever written a draft.
pub fn any_drafts() -> bool {
    DRAFTS.get().is_some()
}

/// A draft of some plaintext, which is empty for a value that has been erased.
pub fn draft(subject: &str, plain: &[u8]) -> String {
    let (prefix, key) = DRAFTS.get_or_init(|| {
        let mut mark = [0; 8];
        random(&mut mark);
        (format!("postroad0{}.", hex(&mark)), Key::random())
    });
    let mut header = encode(subject);
    let mut inner = BTreeSet::from_iter(all(plain).flat_map(|token| token.header.split('~')));
    inner.remove(&*header);
    inner.into_iter().for_each(|inner| header.extend(["~", inner]));
    format!("{prefix}{header}.{}", encode(key.seal(&header, plain)))
}

/// The draft of a whole body, which is JSON whatever that is.
pub fn draft_whole(subject: &str, content_type: &str, body: &[u8]) -> Vec<u8> {
    let content_type = if content_type == Meta::JSON { "" } else { content_type };
    let plain = Secret::new([content_type.as_bytes(), b"\n", body].concat());
    format!("{{{WHOLE}:\"{}\"}}", draft(subject, &plain)).into()
}

/// If the body is wholly encrypted, what stands in the place of its token, which may be damaged.
pub fn whole(body: &[u8]) -> Option<&str> {
    let mut rest = body;
    for part in ["{", WHOLE, ":"] {
        rest = rest.trim_ascii_start().strip_prefix(part.as_bytes())?;
    }
    let quoted =
        || rest.trim_ascii().strip_suffix(b"}")?.trim_ascii().strip_prefix(b"\"")?.strip_suffix(b"\"");
    Some(quoted().and_then(|token| str::from_utf8(token).ok()).unwrap_or_default())
}

/// The subject of a body that is wholly encrypted.
pub fn whole_subject(body: &[u8]) -> Option<String> {
    Token::parse(whole(body)?)?.subject()
}

fn all(text: &[u8]) -> impl Iterator<Item = Token<'_>> {
    Kind::Stored.find(text).chain(Kind::Draft.find(text)).map(|(_, token)| token)
}

/// The subjects of the drafts in a text.
pub fn drafted_subjects(text: &[u8]) -> impl Iterator<Item = String> {
    Kind::Draft.find(text).flat_map(|(_, token)| token.subjects())
}

/// The text with each token cut down to its subject, so that it is the same however often it is encrypted.
pub fn masked(text: &[u8]) -> Cow<'_, [u8]> {
    let mask =
        |token: Token<'_>| Ok::<_, ()>(format!("{STORED}{}.", token.header.split('~').next().unwrap_or("")));
    [Kind::Stored, Kind::Draft].into_iter().fold(text.into(), |text, kind| match kind.replace(&text, mask) {
        Ok(Some(masked)) => masked.to_vec().into(),
        _ => text,
    })
}
