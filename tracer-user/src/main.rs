//! leakbpf: which process, thread and call stack retains memory.
//!
//! Data flows one way: `probes` and `host` feed the `collector`, which keeps the `ledger`; its snapshots go to
//! `analysis`, directly or through a `recording`; the report goes to `output`.

mod agent;
mod analysis;
mod arch;
mod cli;
mod collector;
mod commands;
mod console;
mod host;
mod ids;
mod ledger;
mod output;
mod probes;
mod recording;
mod runtimes;
mod stacks;
mod units;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    console::init();
    let outcome = match cli.verb {
        Some(cli::Verb::Report(options)) => commands::report::run(&options),
        Some(cli::Verb::Agent(options)) => commands::agent::run(&options),
        None => commands::trace::run(&cli.trace),
    };
    outcome.unwrap_or_else(|error| {
        log::error!("{error:#}");
        ExitCode::FAILURE
    })
}

/// An I/O error in words, without its number.
fn os_reason(error: &std::io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or(&text).to_lowercase()
}

/// Settings for property tests, which try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x1ea4);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
