//! How the collector's memory and CPU time grow with the number of live blocks.

use anyhow::Result;

use super::Programs;
use super::process::heap_sites;

pub fn run(programs: &Programs) -> Result<()> {
    println!("\nThe collector in exact mode, while the target allocates blocks and keeps them\n");
    println!(
        "| Live blocks | Probes live after | Peak RSS | CPU time | For each block | Blocks reported | Lost events |"
    );
    println!("|---|---|---|---|---|---|---|");
    for blocks in [1_000_000, 3_000_000, 10_000_000] {
        let mut target = programs.start_workload()?;
        let leakbpf = programs.attach(target.pid(), &["--mode", "exact", "--max-memory", "4GiB"])?;
        let cpu_at_start = leakbpf.process.cpu_seconds()?;
        target.ask(&format!("hold {blocks}"))?;
        let (started, cpu) = (leakbpf.seconds_to_start, leakbpf.process.cpu_seconds()? - cpu_at_start);
        let peak = leakbpf.process.megabytes("VmHWM")?;
        let report = leakbpf.report()?;
        let reported: u64 = heap_sites(&report).filter_map(|site| site["count"].as_u64()).sum();
        println!(
            "| {blocks} | {started:.2} s | {peak:.0} MB | {cpu:.2} s | {:.0} ns | {reported} | {} |",
            cpu * 1e9 / f64::from(blocks),
            report["quality"]["lost_events"]
        );
    }
    Ok(())
}
