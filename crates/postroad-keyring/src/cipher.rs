//! The one cipher: XChaCha20-Poly1305. Its nonces are long enough to be random however often a key is used.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use chacha20poly1305::aead::{Aead, AeadInOut, Payload};
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use zeroize::Zeroizing;

const NONCE_BYTES: usize = 24;

/// Bytes that are wiped when they are dropped.
pub type Secret = Zeroizing<Vec<u8>>;

/// It is wiped when it is dropped, and is boxed so that moving it leaves no copy.
pub struct Key(Box<Zeroizing<[u8; 32]>>);

pub fn random(bytes: &mut [u8]) {
    getrandom::fill(bytes).expect("the operating system gives no random numbers");
}

impl Key {
    pub fn random() -> Self {
        let mut key = Self(Box::default());
        random(&mut key.0[..]);
        key
    }

    pub fn of(bytes: &[u8]) -> Option<Self> {
        let mut key = Self(Box::default());
        (bytes.len() == key.0.len()).then(|| key.0.copy_from_slice(bytes))?;
        Some(key)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0[..]
    }

    fn cipher(&self) -> XChaCha20Poly1305 {
        XChaCha20Poly1305::new((&**self.0).into())
    }

    /// The nonce, the ciphertext and the tag. It opens only with the same `binding`.
    pub fn seal(&self, binding: &str, plain: &[u8]) -> Vec<u8> {
        let mut nonce = [0; NONCE_BYTES];
        random(&mut nonce);
        let sealed = self.cipher().encrypt(&nonce.into(), Payload { msg: plain, aad: binding.as_bytes() });
        [&nonce[..], &sealed.expect("it takes up to 256 GiB")].concat()
    }

    pub fn open(&self, binding: &str, sealed: Vec<u8>) -> Option<Secret> {
        let (nonce, mut text) = (*sealed.first_chunk::<NONCE_BYTES>()?, Secret::new(sealed));
        text.drain(..NONCE_BYTES);
        self.cipher().decrypt_in_place(&nonce.into(), binding.as_bytes(), &mut *text).ok().map(|()| text)
    }
}

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64.encode(bytes)
}

pub fn decode(text: &str) -> Option<Vec<u8>> {
    BASE64.decode(text).ok()
}
