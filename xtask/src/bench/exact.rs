//! What a malloc and a free cost the target in exact mode.

use anyhow::Result;

use super::process::{Running, heap_sites};
use super::{Programs, median, peers};

const ROUNDS: usize = 9;
const PAIRS: u64 = 100_000;
/// Frames deep, and threads.
const CASES: [(usize, usize); 3] = [(10, 1), (100, 1), (10, 2)];

/// Each tool gets a process of its own, and they take turns, so that drift hits all alike.
pub fn run(programs: &Programs) -> Result<()> {
    println!("\nOne malloc and free in exact mode, median of {ROUNDS} rounds of {PAIRS} on each thread\n");
    println!("| Frames | Threads | Untraced | leakbpf | BCC memleak | Ratio | Lost events | Whole stacks |");
    println!("|---|---|---|---|---|---|---|---|");
    for (depth, threads) in CASES {
        let mut targets: [Running; 3] =
            [programs.start_workload()?, programs.start_workload()?, programs.start_workload_for_memleak()?];
        let leakbpf = programs.attach(targets[1].pid(), &["--mode", "exact"])?;
        let _memleak = peers::memleak(targets[2].pid())?;
        let mut times = [const { Vec::new() }; 3];
        for _ in 0..ROUNDS {
            for (target, times) in targets.iter_mut().zip(&mut times) {
                times.push(target.ask(&format!("pairs {PAIRS} {depth} {threads}"))? / 1e3);
            }
        }
        let [untraced, ours, theirs] = times.map(median);

        // The workload keeps one block in 10,000, so that there are stacks to check.
        let report = leakbpf.report()?;
        let is_whole = |site: &&serde_json::Value| {
            let frames = site["stack"].as_array().into_iter().flatten();
            site["truncated"] == false
                && frames.filter(|frame| frame["function"] == "descend").count() == depth
        };
        let whole: u64 = heap_sites(&report).filter(is_whole).filter_map(|site| site["count"].as_u64()).sum();
        let kept = (ROUNDS * threads) as u64 * PAIRS / 10_000;
        println!(
            "| {depth} | {threads} | {untraced:.2} µs | {ours:.2} µs | {theirs:.2} µs | {:.2} | {} | {whole} of {kept} |",
            ours / theirs,
            report["quality"]["lost_events"]
        );
    }
    Ok(())
}
