//! The fuzz target. `cargo xtask fuzz` runs it.
#![no_main]

/// Puts the seeds into the corpus, before libFuzzer reads that.
fn sow() {
    let Some(corpus) = std::env::var_os("CORPUS").map(std::path::PathBuf::from) else { return };
    for (number, seed) in leakbpf::fuzz::seeds().iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed).expect("the corpus can be written");
    }
}

libfuzzer_sys::fuzz_target!(init: sow(), |input: &[u8]| leakbpf::fuzz::run(input));
