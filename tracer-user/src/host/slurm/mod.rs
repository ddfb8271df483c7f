//! What Slurm does with a job on this node.

mod config;
mod polled_limit;

pub use polled_limit::PolledLimits;
