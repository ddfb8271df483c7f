//! The command line. Its names are a promise to users.

mod agent;
mod habits;
mod prune;
mod values;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{ArgGroup, Args, CommandFactory, Parser, Subcommand, ValueEnum};

use crate::allocator::Custom;
use crate::analysis::expand_hosts;
use crate::ledger::Filter;
use crate::output::{Format, Split, Weight};
use crate::units::{parse_duration, parse_percent, parse_size};
pub use agent::AgentOptions;
pub use prune::PruneOptions;
use values::{Hosts, Pids, parse_age, parse_allocator, parse_cap, parse_id, parse_output, parse_pids};

const EXAMPLES: &str = "\
Examples:
  sudo leakbpf --pid 4242 -d 30s              trace a running process for 30 s
  sudo leakbpf -o report.html -- ./app input  run a command, and write a report for a browser
  sudo leakbpf -p 4242 --record job.leakbpf   keep a recording until Ctrl-C
  sudo leakbpf --all -d 1m                    find what grows on this machine
  leakbpf report job.leakbpf                  read it later, without root
  leakbpf diff job.leakbpf fixed.leakbpf      see whether a fix worked

Exit status: 0 done, 1 failed, 2 wrong usage, 3 leak found; a failing COMMAND's own status wins.";

/// Finds which process, thread and call stack retains memory, or what the growth is if it is no leak.
#[derive(Parser)]
#[command(
    version,
    override_usage = "leakbpf [OPTIONS] --pid <N[,N...]>\n       leakbpf [OPTIONS] -- <COMMAND> [ARG]...\n       leakbpf [OPTIONS] --all | --cgroup <PATH> | --container <ID> | --slurm-job <ID>\n       leakbpf report [OPTIONS] <FILE>...\n       leakbpf diff [OPTIONS] <OLD> <NEW>\n       leakbpf top [OPTIONS] [FILE]...\n       leakbpf agent [OPTIONS]\n       leakbpf prune [OPTIONS] <FOLDER>\n       leakbpf doctor",
    after_help = EXAMPLES,
    arg_required_else_help = true,
    args_conflicts_with_subcommands = true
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
    /// Tell what changed between two recordings, and whether a fix worked, as text, json, folded or svg
    Diff(DiffOptions),
    /// Watch processes, their sites and their stacks in the terminal, live or from recordings
    Top(Box<TopOptions>),
    /// Audit this machine for good, and serve metrics
    Agent(AgentOptions),
    /// Try what this kernel and these rights allow, and tell how to mend what they do not
    Doctor(DoctorOptions),
    /// Remove this host's old recordings of Slurm jobs, as the prolog does
    Prune(PruneOptions),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages
    #[command(hide = true)]
    Manual { folder: PathBuf },
    /// Be the helper that reads debug information
    #[command(hide = true)]
    Symbols,
    /// Be the helper that reads a user's files as that user
    #[command(hide = true)]
    Owner,
    /// Be the helper that keeps the heap probes
    #[command(hide = true)]
    Keeper,
}

/// Exits with status 2 on wrong usage.
pub fn parse() -> Cli {
    let cli = Cli::try_parse().unwrap_or_else(|mut error| {
        let mistake = [ContextKind::InvalidArg, ContextKind::InvalidSubcommand]
            .into_iter()
            .find_map(|kind| error.get(kind));
        if let Some(hint) = mistake.and_then(|argument| habits::hint(&argument.to_string())) {
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![hint.into()]));
        }
        error.exit()
    });
    if let Some(hint) = habits::interval_among_pids(&cli.trace.pid) {
        refuse(&hint);
    }
    if cli.verb.is_none() && !cli.trace.has_target() {
        refuse("say what to trace: --pid N, -- COMMAND, --all, --cgroup, --container or --slurm-job");
    }
    cli
}

/// For wrong usage that the parser cannot see.
pub fn refuse(problem: &str) -> ! {
    Cli::command().error(ErrorKind::InvalidValue, problem).exit()
}

#[derive(Args)]
#[command(group(ArgGroup::new("target").args(["pid", "command", "all", "cgroup", "container", "slurm_job"])))]
pub struct TraceOptions {
    /// Trace running processes and their descendants
    #[arg(short, long, value_name = "N[,N...]", num_args = 1.., value_parser = parse_pids)]
    pub pid: Vec<Pids>,

    /// With --pid, leave out the descendants that are already running
    #[arg(long, requires = "pid", conflicts_with_all = ["command", "all", "cgroup", "container", "slurm_job"])]
    pub no_children: bool,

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

    /// With --slurm-job, go on through gaps between its steps, and stop when squeue no longer has it on this node
    #[arg(long, requires = "slurm_job", conflicts_with_all = ["pid", "command", "all", "cgroup", "container"])]
    pub until_job_ends: bool,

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

    /// Show only blocks and mappings of at least this age; a bare number is in milliseconds
    #[arg(long, value_name = "TIME", value_parser = parse_age)]
    older: Option<Duration>,

    /// Show only blocks and mappings of at least this size
    #[arg(short = 'z', long, value_name = "SIZE", value_parser = parse_size)]
    min_size: Option<u64>,

    /// Show only blocks and mappings of at most this size
    #[arg(short = 'Z', long, value_name = "SIZE", value_parser = parse_size)]
    max_size: Option<u64>,

    #[command(flatten)]
    pub output: OutputOptions,
}

impl TraceOptions {
    pub fn has_target(&self) -> bool {
        let groups = [&self.cgroup, &self.container, &self.slurm_job];
        self.all
            || !self.pid.is_empty()
            || !self.command.is_empty()
            || groups.iter().any(|group| group.is_some())
    }

    pub fn filter(&self) -> Filter {
        if self.min_size.zip(self.max_size).is_some_and(|(least, most)| least > most) {
            refuse("--min-size is above --max-size, which leaves nothing; swap them");
        }
        let older_ms = self.older.map(|age| age.as_millis() as u64);
        Filter { older_ms, min_bytes: self.min_size, max_bytes: self.max_size }
    }
}

#[derive(Args)]
pub struct TopOptions {
    /// Recordings, or folders of them [default without a target: --all]
    #[arg(value_name = "FILE", conflicts_with_all = ["target", "record", "duration", "older", "min_size", "max_size"])]
    pub files: Vec<PathBuf>,

    #[command(flatten)]
    pub trace: TraceOptions,
}

#[derive(Args)]
pub struct DiffOptions {
    /// The earlier recording, or a folder of them
    pub old: PathBuf,

    /// The later one
    pub new: PathBuf,

    #[command(flatten)]
    pub output: OutputOptions,
}

#[derive(Args)]
pub struct DoctorOptions {
    /// The format on standard output
    #[arg(long, default_value = "text", value_parser = ["text", "json"])]
    pub format: String,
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
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = parse_cap)]
    pub max_memory: u64,

    /// Also trace the allocator whose PREFIXmalloc and PREFIXfree are in a file whose name has LIB (repeatable)
    #[arg(short = 'O', long, visible_alias = "obj", value_name = "LIB[:PREFIX]", value_parser = parse_allocator)]
    pub allocator: Vec<Custom>,

    /// Also look here for separate debug files (repeatable)
    #[arg(long, value_name = "DIR")]
    pub debug_dir: Vec<PathBuf>,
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
    /// Write a report to this file (repeatable); .html, .txt, .json, .svg, .folded or .pb.gz picks the format; %h is the host and %p the pid
    #[arg(short, long = "output", value_name = "FILE", value_parser = PathBufValueParser::new().try_map(parse_output))]
    pub outputs: Vec<PathBuf>,

    /// The format on standard output, and of files with another extension [default: text]
    #[arg(long, value_enum)]
    pub format: Option<Format>,

    /// How many findings the text shows for each process
    #[arg(short = 'T', long, value_name = "N", default_value = "10")]
    pub top: usize,

    /// What the widths in a flame graph stand for [default: retained]
    #[arg(long, value_enum)]
    pub weight: Option<Weight>,

    /// What a flame graph keeps apart [default: process, if there are several]
    #[arg(long, value_enum)]
    pub split: Option<Split>,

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
