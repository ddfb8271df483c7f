//! The command line. Its names are a promise to users.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};

use crate::analysis::expand_hosts;
use crate::host::allocator::Custom;
use crate::ids::Pid;
use crate::output::{Format, Weight};
use crate::units::{parse_duration, parse_percent, parse_size};

const EXAMPLES: &str = "\
Examples:
  sudo leakbpf --pid 4242 -d 30s              trace a running process for 30 s
  sudo leakbpf -o flame.svg -- ./app input    run a command, and draw a flame graph
  sudo leakbpf -p 4242 --record job.leakbpf   keep a recording until Ctrl-C
  sudo leakbpf --all -d 1m                    find what grows on this machine
  leakbpf report job.leakbpf                  read it later, without root

Exit status: 0 done, 1 failed, 2 wrong usage, 3 leak found; a failing COMMAND's own status wins.";

/// Finds which process, thread and call stack retains memory, or what the growth is if it is no leak.
#[derive(Parser)]
#[command(
    version,
    override_usage = "leakbpf [OPTIONS] --pid <N[,N...]>\n       leakbpf [OPTIONS] -- <COMMAND> [ARG]...\n       leakbpf [OPTIONS] --all | --cgroup <PATH> | --container <ID> | --slurm-job <ID>\n       leakbpf report [OPTIONS] <FILE>...\n       leakbpf agent [OPTIONS]",
    after_help = EXAMPLES,
    arg_required_else_help = true,
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true
)]
pub struct Cli {
    #[command(subcommand)]
    pub verb: Option<Verb>,
    #[command(flatten)]
    pub trace: TraceOptions,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Report from recordings, without root
    Report(ReportOptions),
    /// Audit this machine for good, and serve metrics
    Agent(AgentOptions),
}

#[derive(Args)]
#[command(group(ArgGroup::new("target").required(true).args(["pid", "command", "all", "cgroup", "container", "slurm_job"])))]
pub struct TraceOptions {
    /// Trace running processes, with the children that they start from now on
    #[arg(short, long, value_name = "N[,N...]", num_args = 1.., value_parser = parse_pids)]
    pub pid: Vec<Pids>,

    /// Start a command and trace it from its first instruction; under sudo it runs as you
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,

    /// Audit every process in this PID namespace: watch all, and trace those that grow
    #[arg(long)]
    pub all: bool,

    /// Audit a cgroup and those beneath it
    #[arg(long, value_name = "PATH")]
    pub cgroup: Option<String>,

    /// Audit a container, by its id or the start of that
    #[arg(long, value_name = "ID", value_parser = parse_id)]
    pub container: Option<String>,

    /// Audit the processes of a Slurm job on this node
    #[arg(long, value_name = "ID", value_parser = parse_id)]
    pub slurm_job: Option<String>,

    #[command(flatten)]
    pub probing: ProbingOptions,

    /// Stop after this long [default: at Ctrl-C, SIGTERM or the last target's exit]
    #[arg(short, long, value_name = "TIME", value_parser = parse_duration)]
    pub duration: Option<Duration>,

    /// Also report this often while tracing
    #[arg(short, long, value_name = "TIME", value_parser = parse_duration)]
    pub interval: Option<Duration>,

    /// Keep a recording, written as the trace runs
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,

    #[command(flatten)]
    pub output: OutputOptions,
}

#[derive(Args)]
pub struct ProbingOptions {
    /// What to trace
    #[arg(long, value_enum, default_value = "auto")]
    pub mode: Mode,

    /// The slowdown that auto mode may cause
    #[arg(long, value_name = "PERCENT", default_value = "3%", value_parser = parse_percent)]
    pub max_overhead: f64,

    /// The collector's memory cap; at it, any mode keeps a sample of the blocks
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = parse_size)]
    pub max_memory: u64,

    /// Also trace the allocator whose PREFIXmalloc and PREFIXfree are in a file whose name has LIB (repeatable)
    #[arg(long, value_name = "LIB:PREFIX", value_parser = parse_allocator)]
    pub allocator: Vec<Custom>,

    /// Also look here for separate debug files (repeatable)
    #[arg(long, value_name = "DIR")]
    pub debug_dir: Vec<PathBuf>,
}

#[derive(Args)]
pub struct AgentOptions {
    /// Where to serve /metrics, /healthz and /debug/pprof/heap; a port alone is on loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9477", value_parser = parse_address)]
    pub listen: SocketAddr,

    /// Where to keep recordings, and a report for each OOM kill
    #[arg(long, value_name = "DIR", default_value = "/var/lib/leakbpf")]
    pub record_dir: PathBuf,

    /// Start a new recording, and new trends, this often
    #[arg(long, value_name = "TIME", default_value = "6h", value_parser = parse_duration)]
    pub rotate: Duration,

    /// Remove this host's oldest files there beyond this size
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = parse_size)]
    pub max_disk: u64,

    /// Leave out of the verdict the stacks that match a pattern in this file (repeatable)
    #[arg(long, value_name = "FILE")]
    pub suppressions: Vec<PathBuf>,

    #[command(flatten)]
    pub probing: ProbingOptions,
}

#[derive(Args)]
pub struct ReportOptions {
    /// Recordings, or folders of them
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,

    /// List as missing any of these hosts that has no recording, such as node[01-16]
    #[arg(long, value_name = "HOSTS", value_parser = |list: &str| expand_hosts(list).map(Hosts))]
    pub expect: Option<Hosts>,

    #[command(flatten)]
    pub output: OutputOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct OutputOptions {
    /// Write a report to this file (repeatable); .txt, .json, .folded, .svg or .pb.gz picks the format; %h is the host and %p the pid
    #[arg(short, long = "output", value_name = "FILE")]
    pub outputs: Vec<PathBuf>,

    /// The format on standard output, and of files with another extension [default: text]
    #[arg(long, value_enum)]
    pub format: Option<Format>,

    /// How many findings the text shows for each process
    #[arg(short = 'T', long, value_name = "N", default_value = "10")]
    pub top: usize,

    /// What the widths in folded and SVG output stand for
    #[arg(long, value_enum, default_value = "retained")]
    pub weight: Weight,

    /// Leave out of the verdict the stacks that match a pattern in this file (repeatable)
    #[arg(long, value_name = "FILE")]
    pub suppressions: Vec<PathBuf>,

    /// Exit with status 3 when a verdict is `leak`
    #[arg(long)]
    pub fail_on_leak: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    /// Stay within --max-overhead: exact while that is affordable, estimated otherwise
    Auto,
    /// Every allocator call, system call and page fault, whatever it costs
    Exact,
    /// System calls and page faults only; no probe in the target's code
    Pages,
}

impl Mode {
    pub fn name(self) -> String {
        self.to_possible_value().expect("no mode is hidden").get_name().to_owned()
    }
}

#[derive(Clone)]
pub struct Hosts(pub Vec<String>);

#[derive(Clone)]
pub struct Pids(pub Vec<Pid>);

/// Commas or white space separate them, so that the output of pgrep or pidof will do.
fn parse_pids(text: &str) -> Result<Pids, String> {
    let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    let pids: Option<Vec<Pid>> = words
        .map(|word| word.parse::<i32>().ok().filter(|pid| *pid > 0).map(|pid| Pid(pid as u32)))
        .collect();
    pids.filter(|pids| !pids.is_empty())
        .map(Pids)
        .ok_or_else(|| "give a process id, such as ps or pgrep prints".into())
}

fn parse_allocator(text: &str) -> Result<Custom, String> {
    let parts =
        text.rsplit_once(':').map(|(path, prefix)| (path.rsplit('/').next().unwrap_or(path).trim(), prefix));
    let (library, prefix) = parts
        .filter(|(library, _)| !library.is_empty())
        .ok_or("give a library and the prefix of its malloc and free, such as libarrow:je_arrow_")?;
    Ok(Custom { library: library.into(), prefix: prefix.trim().into() })
}

fn parse_id(text: &str) -> Result<String, String> {
    // Kubernetes gives a container as `containerd://ID`.
    let id = text.trim().rsplit("://").next().unwrap_or_default();
    if id.is_empty() { Err("give an id, as docker ps or squeue prints it".into()) } else { Ok(id.into()) }
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let port = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
    port.map(|port| SocketAddr::from(([127, 0, 0, 1], port)))
        .or_else(|_| text.parse())
        .map_err(|_| "give a port, or an address and a port, such as 9477 or 0.0.0.0:9477".into())
}
