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

/// For an argument that the parser does not know.
pub fn hint(argument: &str) -> Option<String> {
    let path = std::path::Path::new(argument);
    let habit = |remedy: &str| format!("coming from BCC's memleak: {remedy}");
    Some(match argument {
        "--older" | "-z" | "-Z" | "--min-size" | "--max-size" => {
            "filters apply while tracing; a recording has no single blocks".into()
        }
        _ if argument.parse::<u32>().is_ok() => {
            format!(
                "for a process, use --pid {argument}; {}",
                habit(&format!("an interval is --interval {argument}"))
            )
        }
        _ if crate::recording::is_recording(path) => {
            format!("to read a recording: leakbpf report {argument}")
        }
        _ if path.is_file() => format!("to run a program: leakbpf -- {argument}"),
        _ => habit(HABITS.iter().find(|(names, _)| names.contains(&argument))?.1),
    })
}

/// `-p 4242 5` is an interval to BCC, and here it would trace a stranger.
pub fn interval_among_pids(arguments: &[super::values::Pids]) -> Option<String> {
    const LONGEST_INTERVAL: u32 = 60;
    /// Once pids have wrapped around, they start again from here.
    const FIRST_REUSED_PID: u32 = 300;
    let ([first, second] | [first, second, _]) = arguments else { return None };
    let ([pid], [number]) = (&first.0[..], &second.0[..]) else { return None };
    (pid.0 > FIRST_REUSED_PID && number.0 <= LONGEST_INTERVAL)
        .then(|| format!("for the interval of BCC's memleak, use --interval {number}; if {number} is a process, use --pid {pid},{number}"))
}
