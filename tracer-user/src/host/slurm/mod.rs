//! What Slurm does with a job on this node.

mod config;
mod job_cgroups;
mod polled_limit;

pub use job_cgroups::job_of;
pub use polled_limit::PolledLimits;
