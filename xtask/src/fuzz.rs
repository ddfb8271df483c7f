//! Runs the parsers under libFuzzer.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::setup;

const VERSION: &str = "0.13.1";

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value = "10")]
    minutes: u64,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    setup::debian_packages(sh, &["g++"])?;
    let root = setup::cache()?.join(format!("cargo-fuzz-{VERSION}"));
    if !root.join("bin/cargo-fuzz").exists() {
        cmd!(sh, "cargo install cargo-fuzz --version {VERSION} --debug --root {root}")
            .env_remove("CARGO_TARGET_DIR")
            .run()?;
    }
    let (work, seconds) = (setup::target_directory().join("fuzz"), (options.minutes * 60).to_string());
    let corpus = sh.create_dir(work.join("corpus"))?;
    // Sanitizers need a nightly compiler. As in a release, sums of forged figures may wrap.
    Ok(cmd!(
        sh,
        "cargo fuzz run --fuzz-dir tests/fuzz --features link --release --sanitizer none --codegen-units 16"
    )
    .args([
        format!("--target-dir={}", work.display()),
        "parsers".into(),
        corpus.display().to_string(),
        "--".into(),
    ])
    .args([
        format!("-max_total_time={seconds}"),
        format!("-artifact_prefix={}/", work.display()),
        "-timeout=10".into(),
    ])
    .env("CORPUS", &corpus)
    .env("PATH", setup::path_with(&root.join("bin"))?)
    .run()?)
}
