//! The default codec. It refuses at the send what would not read back.

use postroad_core::{BoxError, Meta, limits};
use serde::de::DeserializeOwned;
use serde::ser::{self, Error as _, Serialize};
use serde_json::Error;
use serde_json::value::RawValue;

use super::Codec;

/// JSON, through serde.
#[derive(Clone, Copy, Debug)]
pub struct Json;

impl<M: Serialize + DeserializeOwned> Codec<M> for Json {
    const CONTENT_TYPE: &'static str = Meta::JSON;

    fn encode(message: &M) -> Result<Vec<u8>, BoxError> {
        Json::checked(message)
    }

    fn decode(body: &[u8], _: &str) -> Result<M, BoxError> {
        Ok(serde_json::from_slice(body)?)
    }
}

impl Json {
    /// Its protected fields are drafts.
    pub(crate) fn write(value: &impl Serialize) -> Result<Vec<u8>, BoxError> {
        postroad_keyring::scope::writing(|| Self::checked(value)).0
    }

    fn checked(value: &impl Serialize) -> Result<Vec<u8>, BoxError> {
        let json = serde_json::to_vec(value)?;
        // serde_json writes NaN and the infinities as null, without a word.
        if json.windows(4).any(|window| window == b"null") {
            value.serialize(Finite)?;
        }
        Self::check_depth(&json)?;
        Ok(json)
    }

    pub(crate) fn raw(value: &impl Serialize) -> Result<Box<RawValue>, BoxError> {
        Ok(RawValue::from_string(String::from_utf8(Self::write(value)?)?)?)
    }

    pub(crate) fn check_depth(json: &[u8]) -> Result<(), BoxError> {
        let (mut depth, mut in_string, mut bytes) = (0_usize, false, json.iter());
        while let Some(byte) = bytes.next() {
            match (byte, in_string) {
                (b'"', _) => in_string = !in_string,
                (b'\\', true) => drop(bytes.next()),
                (b'[' | b'{', false) => depth += 1,
                (b']' | b'}', false) => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth > limits::JSON_DEPTH {
                return Err(format!("it is nested more than {} deep", limits::JSON_DEPTH).into());
            }
        }
        Ok(())
    }
}

/// A serializer that writes nothing, and fails on a float that JSON cannot hold.
#[derive(Clone, Copy)]
struct Finite;

/// Methods that ignore their arguments, and answer `$answer`.
macro_rules! ignore {
    ($output:ty = $answer:expr; $($method:ident($($argument:ty),*))*) => {$(
        fn $method(self, $(_: $argument),*) -> Result<$output, Error> {
            Ok($answer)
        }
    )*};
}

/// Methods that look only at the value that comes last.
macro_rules! look_inside {
    ($($method:ident($receiver:ty $(, $argument:ty)*))*) => {$(
        fn $method<T: Serialize + ?Sized>(self: $receiver, $(_: $argument,)* value: &T) -> Result<(), Error> {
            value.serialize(Finite)
        }
    )*};
}

type Name = &'static str;

impl ser::Serializer for Finite {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    fn serialize_f32(self, value: f32) -> Result<(), Error> {
        self.serialize_f64(value.into())
    }

    fn serialize_f64(self, value: f64) -> Result<(), Error> {
        if value.is_finite() {
            Ok(())
        } else {
            Err(Error::custom(format!("JSON cannot hold the number {value}")))
        }
    }

    ignore! { () = ();
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_none() serialize_unit() serialize_unit_struct(Name) serialize_unit_variant(Name, u32, Name)
    }
    ignore! { Self = Finite;
        serialize_seq(Option<usize>) serialize_tuple(usize) serialize_tuple_struct(Name, usize)
        serialize_tuple_variant(Name, u32, Name, usize) serialize_map(Option<usize>)
        serialize_struct(Name, usize) serialize_struct_variant(Name, u32, Name, usize)
    }
    look_inside! {
        serialize_some(Self) serialize_newtype_struct(Self, Name) serialize_newtype_variant(Self, Name, u32, Name)
    }
}

macro_rules! compounds {
    ($($compound:ident { $($methods:tt)* })*) => {$(
        impl ser::$compound for Finite {
            type Ok = ();
            type Error = Error;
            look_inside! { $($methods)* }
            ignore! { () = (); end() }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element(&mut Self) }
    SerializeTuple { serialize_element(&mut Self) }
    SerializeTupleStruct { serialize_field(&mut Self) }
    SerializeTupleVariant { serialize_field(&mut Self) }
    SerializeMap { serialize_key(&mut Self) serialize_value(&mut Self) }
    SerializeStruct { serialize_field(&mut Self, Name) }
    SerializeStructVariant { serialize_field(&mut Self, Name) }
}
