//! What Slurm does with a job on this node.

mod config;
mod job_cgroups;
mod job_end;
mod polled_limit;
mod queue;

pub use job_cgroups::job_of;
pub use job_end::wait_for_end;
pub use polled_limit::PolledLimits;
