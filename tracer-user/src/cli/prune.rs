//! The options of `leakbpf prune`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::values::parse_cap;
use crate::units::parse_duration;

#[derive(Args)]
pub struct PruneOptions {
    /// The folder that the prolog records in, with one inside for each job
    pub folder: PathBuf,

    /// Remove this host's oldest recordings beyond this size
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = parse_cap)]
    pub max_disk: u64,

    /// Remove those that were last written longer ago than this
    #[arg(long, value_name = "TIME", default_value = "30days", value_parser = parse_duration)]
    pub max_age: Duration,
}
