//! The files in deploy/, on the real engines.

mod agent;
mod slurm;
