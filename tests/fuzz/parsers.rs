//! The fuzz target, for the parser that `PARSER` names. `cargo xtask fuzz` runs it.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use leakbpf::fuzz::{self, Parser};

static PARSER: LazyLock<Parser> = LazyLock::new(|| {
    fuzz::parser(&std::env::var("PARSER").unwrap_or_default()).expect("PARSER names a parser")
});

/// Puts the seed into the corpus, before libFuzzer reads that.
fn sow() {
    let Some(corpus) = std::env::var_os("CORPUS").map(PathBuf::from) else { return };
    std::fs::write(corpus.join("seed"), &PARSER.seed).expect("the corpus can be written");
}

libfuzzer_sys::fuzz_target!(init: sow(), |input: &[u8]| (PARSER.run)(input));
