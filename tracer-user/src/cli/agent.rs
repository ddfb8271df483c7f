//! The options of `leakbpf agent`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::ProbingOptions;
use super::values::{parse_address, parse_cap};
use crate::units::parse_duration;

#[derive(Args)]
pub struct AgentOptions {
    /// Where to serve /metrics, /healthz and /debug/pprof/heap; a port alone is on loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9477", value_parser = parse_address)]
    pub listen: SocketAddr,

    /// Where to keep recordings, a report for each OOM kill, and the token
    #[arg(long, value_name = "DIR", default_value = "/var/lib/leakbpf")]
    pub record_dir: PathBuf,

    /// The file with the bearer token, which is made if it is missing [default: agent-token in --record-dir]
    ///
    /// Stacks and source locations need the token. Unless --listen is on loopback, so does all but /healthz.
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// Start a new recording, and new trends, this often
    #[arg(long, value_name = "TIME", default_value = "6h", value_parser = parse_duration)]
    pub rotate: Duration,

    /// Remove this host's oldest files there beyond this size
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = parse_cap)]
    pub max_disk: u64,

    /// Leave out of the verdict the stacks that match a pattern in this file (repeatable)
    #[arg(long, value_name = "FILE")]
    pub suppressions: Vec<PathBuf>,

    #[command(flatten)]
    pub probing: ProbingOptions,
}
