//! What serde cannot be given as an argument: the keys of the text that this thread is reading, and that it is writing
//! one whose drafts will be sealed.

use std::cell::RefCell;
use std::thread::LocalKey;

use postroad_core::{Error, Fault, faults, limits};

use crate::Keys;
use crate::cipher::Secret;
use crate::token::{self, Kind, Token};

thread_local! {
    static READING: RefCell<Option<(Keys, Reading)>> = const { RefCell::new(None) };
    static WRITING: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// What happened while a text was read.
#[derive(Debug, Default)]
pub struct Reading {
    /// That of each stored field that was read.
    pub subjects: Vec<String>,
    /// The subjects of the blank tokens inside what has been decrypted, which nobody can have cut short.
    erased: Vec<String>,
    /// How many the text has.
    fields: usize,
    /// The first. It counts even if the type that met it has fallen back on a default.
    fault: Option<(&'static Fault, String)>,
}

impl Reading {
    pub(crate) fn of_fields(self, fields: usize) -> Self {
        Self { fields, ..self }
    }

    fn decrypted(&mut self, plain: &[u8]) {
        self.erased
            .extend(token::stored_subjects(plain).filter_map(|(name, is_blank)| is_blank.then_some(name)));
    }

    /// Whether the text may have a stored field that was not read as one.
    pub fn has_passed_fields(&self) -> bool {
        self.subjects.len() != self.fields
    }

    pub fn error(&self) -> Option<Error> {
        self.fault.as_ref().map(|(fault, why)| fault.error(why))
    }
}

/// Runs `code` with `value` in a slot, and puts back what was there, even after a panic.
fn with<V, T>(
    slot: &'static LocalKey<RefCell<Option<V>>>,
    value: V,
    code: impl FnOnce() -> T,
) -> (T, Option<V>) {
    struct Outer<V: 'static>(&'static LocalKey<RefCell<Option<V>>>, Option<V>);
    impl<V> Drop for Outer<V> {
        fn drop(&mut self) {
            self.0.set(self.1.take());
        }
    }
    let _outer = Outer(slot, slot.replace(Some(value)));
    (code(), slot.take())
}

impl Keys {
    /// Runs code that may deserialize protected fields. An enclosing scope hears of its fault too.
    pub fn enter<T>(&self, code: impl FnOnce() -> T) -> (T, Reading) {
        let (result, scope) = with(&READING, (self.clone(), Reading::default()), code);
        let reading = scope.map(|(_, reading)| reading).unwrap_or_default();
        reading.error().iter().for_each(note);
        (result, reading)
    }

    /// Those of the present scope.
    pub fn current() -> Self {
        READING.with_borrow(|scope| scope.as_ref().map(|(keys, _)| keys.clone()).unwrap_or_default())
    }
}

/// Tells the present scope of a fault.
pub fn note(error: &Error) {
    READING.with_borrow_mut(|scope| {
        let fault = || (error.fault(), error.message().into());
        scope.iter_mut().for_each(|(_, reading)| _ = reading.fault.get_or_insert_with(fault));
    });
}

/// Tells the present scope of the plaintext of a whole body.
pub(crate) fn decrypted(plain: &[u8]) {
    READING.with_borrow_mut(|scope| scope.iter_mut().for_each(|(_, reading)| reading.decrypted(plain)));
}

/// A field's subject, and its JSON unless that has been erased.
pub fn read_field(text: &str) -> Result<(String, Option<Secret>), Error> {
    let opened = READING.with_borrow_mut(|scope| {
        let (keys, reading) = scope.as_mut().ok_or_else(|| {
            faults::STILL_ENCRYPTED
                .error("only Postroad can deserialize a protected field, since that takes a key")
        })?;
        let token = Token::split(text)?;
        let blank = token.data.is_empty().then(|| token.subject()).flatten();
        let (subject, plain) = match blank.filter(|subject| reading.erased.contains(subject)) {
            Some(subject) => (subject, None),
            None => keys.open(token)?,
        };
        plain.iter().for_each(|plain| reading.decrypted(plain));
        if token.kind == Kind::Stored {
            reading.subjects.push(subject.clone());
        }
        Ok((subject, plain))
    });
    opened.inspect_err(note)
}

/// Runs code that may serialize protected fields, and also returns their subjects.
pub fn writing<T>(code: impl FnOnce() -> T) -> (T, Vec<String>) {
    let (result, subjects) = with(&WRITING, Vec::new(), code);
    let subjects = subjects.unwrap_or_default();
    WRITING.with_borrow_mut(|outer| outer.iter_mut().for_each(|outer| outer.extend_from_slice(&subjects)));
    (result, subjects)
}

/// The draft of a field's JSON.
pub fn write_field(subject: &str, plain: &[u8]) -> Result<String, String> {
    limits::check_text("a protected field's subject", subject).map_err(|error| error.message().to_owned())?;
    let noted = WRITING.with_borrow_mut(|subjects| subjects.as_mut().map(|all| all.push(subject.into())));
    noted.ok_or(
        "only Postroad can serialize a protected field, since that takes a key: take its value with `get`",
    )?;
    Ok(token::draft(subject, plain))
}
