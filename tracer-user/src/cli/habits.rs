//! What to tell someone who types the options of BCC's memleak.

/// Its options that leakbpf lacks, and what does their work here.
const HABITS: [(&[&str], &str); 8] = [
    (&["-c", "--command"], "put the command last: leakbpf -- COMMAND"),
    (&["-a", "--show-allocs"], "single blocks are not listed; --format json has every stack"),
    (&["-t", "--trace"], "single calls are not printed; leakbpf top shows the stacks as they change"),
    (&["-s", "--sample-rate"], "sampling is automatic; set its budget with --max-overhead"),
    (&["--combined-only", "--wa-missing-free"], "leave it out; leakbpf needs no such option"),
    (&["--symbols-prefix"], "use -O LIB:PREFIX"),
    (&["--sort"], "findings are ranked by growth; the HTML report and leakbpf top sort by any figure"),
    (&["--percpu"], "kernel allocations are not traced"),
];

pub fn hint(argument: &str) -> Option<String> {
    let remedy = match argument.parse::<u32>() {
        Ok(number) => format!("its interval and count are --interval {number} and --duration"),
        Err(_) => HABITS.iter().find(|(names, _)| names.contains(&argument))?.1.into(),
    };
    Some(format!("coming from BCC's memleak: {remedy}"))
}
