//! Runs the parsers under libFuzzer.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::setup;

const VERSION: &str = "0.13.1";
/// Each gets an equal share of the time and a corpus of its own, or the slowest would take nearly all of both.
const PARSERS: [&str; 8] = ["elf", "code", "recording", "text", "record", "jit", "procfs", "heap"];

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value = "10")]
    minutes: u64,
    /// Fuzz only these
    #[arg(value_parser = PARSERS, default_values = PARSERS)]
    parsers: Vec<String>,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    setup::debian_packages(sh, &["g++"])?;
    let root = setup::cache()?.join(format!("cargo-fuzz-{VERSION}"));
    if !root.join("bin/cargo-fuzz").exists() {
        cmd!(sh, "cargo install cargo-fuzz --version {VERSION} --debug --root {root}")
            .env_remove("CARGO_TARGET_DIR")
            .run()?;
    }
    let work = setup::target_directory().join("fuzz");
    let seconds = (options.minutes * 60).div_ceil(options.parsers.len() as u64).max(1).to_string();
    for parser in &options.parsers {
        let corpus = sh.create_dir(work.join("corpora").join(parser))?;
        // Sanitizers need a nightly compiler. As in a release, sums of forged figures may wrap.
        cmd!(sh, "cargo fuzz run --fuzz-dir tests/fuzz --features link --release --sanitizer none")
            .args(["--codegen-units", "16", "--target-dir"])
            .arg(&work)
            .arg("parsers")
            .arg(&corpus)
            .args(["--", "-timeout=10", &format!("-max_total_time={seconds}")])
            .arg(format!("-artifact_prefix={}/{parser}-", work.display()))
            .env("PARSER", parser)
            .env("CORPUS", &corpus)
            .env("PATH", setup::path_with(&root.join("bin"))?)
            .run()?;
    }
    Ok(())
}
