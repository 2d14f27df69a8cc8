//! Splitting a file's root key among custodians, by Shamir's scheme.
//!
//! A share's file has `postroad-share-1 FINGERPRINT ESCROW THRESHOLD SHARE CHECK`. The check only finds a share that
//! was damaged. What finds a forged one is that the key which comes out must have the fingerprint.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use postroad_core::hex;
use vsss_rs::Gf256;
use zeroize::Zeroizing;

use crate::cipher::{Key, decode, encode, random};
use crate::file::{fingerprint, read_secret, write_secret};
use crate::{KeyFile, KeyProvider};

const KIND: &str = "postroad-share-1";

fn check(words: &[&str]) -> String {
    fingerprint(Zeroizing::new(words.join(" ")).as_bytes())[..8].into()
}

/// Writes one file for each share, or none, and returns their paths.
pub fn split(file: &KeyFile, threshold: u8, shares: u8, folder: &Path) -> Result<Vec<PathBuf>, String> {
    let failed = |why: String| format!("cannot split {}: {why}", file.describe());
    let (key, mut escrow, mut paths) = (file.read().map_err(failed)?, [0; 4], Vec::new());
    random(&mut escrow);
    let split = Gf256::split_bytes(threshold.into(), shares.into(), key.bytes(), rand::rng());
    let split = Zeroizing::new(split.map_err(|error| failed(error.to_string()))?);
    let written = std::fs::create_dir_all(folder).and_then(|()| {
        for (number, share) in (1..).zip(&*split) {
            let (print, share) = (fingerprint(key.bytes()), Zeroizing::new(encode(share)));
            let words = [&*print, &hex(&escrow), &threshold.to_string(), &share];
            let comment =
                format!("Share {number} of {shares} of a root key of Postroad. Any {threshold} recover it.");
            let path = folder.join(format!("share-{number}.txt"));
            write_secret(&path, &comment, &[&[KIND][..], &words, &[&check(&words)]].concat())?;
            paths.push(path);
        }
        Ok(())
    });
    written.map_err(|error| {
        paths.iter().for_each(|path| _ = std::fs::remove_file(path));
        failed(format!("cannot write its shares in {}: {error}", folder.display()))
    })?;
    Ok(paths)
}

fn refused(why: String) -> String {
    format!("{why}; nothing was recovered")
}

/// Writes the key file again, if all the shares are sound and they are enough.
pub fn recover(paths: &[PathBuf], file: &KeyFile) -> Result<(), String> {
    let (mut first, mut shares) = (None, BTreeMap::new());
    for path in paths {
        let wrong =
            |why: &dyn std::fmt::Display| refused(format!("the share {} is wrong: {why}", path.display()));
        let words = read_secret(path, KIND).map_err(|error| wrong(&error))?;
        let read = || {
            let [print, escrow, threshold, share, sum] = &words[..] else { return None };
            let share =
                Zeroizing::new(decode(share).filter(|_| check(&[print, escrow, threshold, share]) == *sum)?);
            Some(((print.clone(), escrow.clone(), threshold.parse::<usize>().ok()?), *share.first()?, share))
        };
        let (terms, number, share) = read().ok_or_else(|| wrong(&"it is damaged"))?;
        let (other, agreed) = first.get_or_insert((path, terms.clone()));
        if terms != *agreed || *shares.entry(number).or_insert_with(|| share.clone()) != share {
            return Err(wrong(&format!("it is not of the same escrow as {}", other.display())));
        }
    }
    let (_, (print, _, threshold)) = first.ok_or_else(|| refused("no share was given".into()))?;
    if shares.len() < threshold {
        return Err(refused(format!("it takes {threshold} different shares, and got {}", shares.len())));
    }
    let shares = Zeroizing::new(Vec::from_iter(shares.values().map(|share| share.to_vec())));
    let key = Gf256::combine_bytes(&*shares).ok().and_then(|bytes| Key::of(&Zeroizing::new(bytes)));
    match key.filter(|key| fingerprint(key.bytes()) == print) {
        Some(key) => file.write(&key).map_err(|error| error.message().into()),
        None => {
            Err(refused("the shares do not give the key that they name, so at least one is wrong".into()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forged_share_with_a_sound_check_releases_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let [file, recovered] = ["key", "recovered"].map(|name| KeyFile::at(folder.path().join(name)));
        file.create().unwrap();
        let mut paths = split(&file, 2, 3, folder.path()).unwrap();
        let words = read_secret(&paths[2], KIND).unwrap();
        let forged = [&*words[0], &words[1], &words[2], &encode([&[3][..], &[7; 32]].concat())];
        paths[2] = folder.path().join("forged");
        write_secret(&paths[2], "", &[&[KIND][..], &forged, &[&check(&forged)]].concat()).unwrap();

        for given in [&paths[..], &paths[1..]] {
            assert!(recover(given, &recovered).unwrap_err().contains("at least one is wrong"));
            assert!(!recovered.path().exists());
        }
        recover(&paths[..2], &recovered).unwrap();
        assert_eq!(recovered.read().unwrap().bytes(), file.read().unwrap().bytes());
    }
}
