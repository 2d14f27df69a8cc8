//! The fuzzer's inputs and findings, and a few thousand changes of them. `scripts/fuzz` does the real search.

use std::path::Path;

use postroad_fuzz::PARSERS;

#[test]
fn no_parser_fails_on_its_inputs_or_on_changes_of_them() {
    let mut random = fastrand::Rng::with_seed(12);
    for (name, parse) in PARSERS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../postroad-fuzz/inputs").join(name);
        let mut paths = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        paths.sort();
        let inputs = Vec::from_iter(paths.iter().map(|path| std::fs::read(path).unwrap()));
        assert!(inputs.len() >= 3, "{name}");
        inputs.iter().for_each(|input| parse(input));
        for _ in 0..1_000 {
            let [mut input, other] = [0; 2].map(|_| random.choice(&inputs).unwrap().clone());
            let (at, from) = (random.usize(..input.len()), random.usize(..other.len()));
            let (cut, put) = (
                at..input.len().min(at + random.usize(..4)),
                from..other.len().min(from + random.usize(..9)),
            );
            input.splice(cut, other[put].iter().copied().chain(random.bool().then(|| random.u8(..))));
            assert!(std::panic::catch_unwind(|| parse(&input)).is_ok(), "{name}: {}", input.escape_ascii());
        }
    }
}
