//! What auto mode needs to find the leak of the `needle` part on a kernel without `uprobe_multi`.

use anyhow::Result;
use xshell::Shell;

use super::{Programs, needle};
use crate::kernels::Version;
use crate::{setup, vm};

const RUNS: usize = 2;
/// The budget, and the seconds.
const CASES: [(&str, &str); 3] = [("3%", "150"), ("10%", "60"), ("25%", "30")];

/// Runs `inside` in a guest.
pub fn boot(sh: &Shell) -> Result<()> {
    let (target, xtask) = (vm::quoted(setup::target_directory()), vm::quoted(std::env::current_exe()?));
    vm::boot(sh, Version::V6_1, &format!("CARGO_TARGET_DIR={target} {xtask} bench --in-guest"))
}

pub fn inside(programs: &Programs) -> Result<()> {
    println!("\nOne leaked block in a thousand, in an emulated guest\n");
    println!("| Budget | Traced for | Found | Largest error of size | Its own estimate of the cost |");
    println!("|---|---|---|---|---|");
    for (budget, seconds) in CASES {
        let (mut found, mut worst_error, mut cost) = (0, 0.0_f64, 0.0_f64);
        for _ in 0..RUNS {
            let mut trial = needle::Trial::start(programs, &[seconds], &["--max-overhead", budget])?;
            trial.go()?;
            let outcome = trial.finish()?;
            found += usize::from(outcome.is_found);
            (worst_error, cost) = (worst_error.max(outcome.error), cost.max(outcome.cost_percent));
        }
        println!("| {budget} | {seconds} s | {found} of {RUNS} | {:.1}% | {cost:.1}% |", worst_error * 100.0);
    }
    Ok(())
}
