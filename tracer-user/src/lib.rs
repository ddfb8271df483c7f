//! leakbpf: which process, thread and call stack retains memory.
//!
//! Data flows one way: `probes` and `host` feed the `collector`, which keeps the `ledger`; its snapshots go to
//! `analysis`, directly or through a `recording`; the report goes to `output`.
//!
//! This library is internal. It exists so that the fuzzers can link to it, and may change in any release.

mod agent;
mod allocator;
mod analysis;
mod arch;
mod cli;
mod collector;
mod commands;
mod console;
mod doctor;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod host;
mod ids;
mod ledger;
mod output;
mod probes;
mod random;
mod recording;
mod runtimes;
mod stacks;
mod top;
mod units;

use std::process::ExitCode;

use cli::Verb;

#[doc(hidden)]
pub fn main() -> ExitCode {
    console::init();
    let outcome = host::refuse_setuid().and_then(|()| {
        let cli = cli::parse();
        match cli.verb {
            None => commands::trace::run(&cli.trace),
            Some(Verb::Report(options)) => commands::report::run(&options),
            Some(Verb::Diff(options)) => commands::diff::run(&options),
            Some(Verb::Top(options)) => commands::top::run(&options),
            Some(Verb::Agent(options)) => commands::agent::run(&options),
            Some(Verb::Doctor(options)) => commands::doctor::run(&options),
            Some(Verb::Prune(options)) => commands::prune::run(&options),
            Some(Verb::Completions { shell }) => commands::manual::completions(shell),
            Some(Verb::Manual { folder }) => commands::manual::pages(&folder),
            Some(Verb::Keeper) => probes::serve_keeper().map(|()| ExitCode::SUCCESS),
            Some(Verb::Symbols) => stacks::serve_symbols().map(|()| ExitCode::SUCCESS),
            Some(Verb::Owner) => host::serve_as_owner().map(|()| ExitCode::SUCCESS),
        }
    });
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

/// For data that is sound whatever a panic has interrupted.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// Settings for property tests, which try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x1ea4);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
