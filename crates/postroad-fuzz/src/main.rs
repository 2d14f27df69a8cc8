//! Runs the parser that `POSTROAD_PARSER` names: under `cargo fuzz` on its inputs, and otherwise on the files given.

#![cfg_attr(fuzzing, no_main)]

use std::sync::LazyLock;

use postroad_fuzz::{PARSERS, Parser};

static PARSER: LazyLock<Parser> = LazyLock::new(|| {
    let name = std::env::var("POSTROAD_PARSER").unwrap_or_default();
    let known = PARSERS.iter().find(|(known, _)| *known == name);
    known.unwrap_or_else(|| panic!("POSTROAD_PARSER must be one of {:?}", PARSERS.map(|(name, _)| name))).1
});

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| PARSER(input));

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    std::env::args_os().skip(1).try_for_each(|file| std::fs::read(file).map(|input| PARSER(&input)))
}
