//! Builds workloads, runs them under the real leakbpf, and reads its reports.

#![allow(dead_code, unused_imports, reason = "each test binary uses a part of this")]

mod build;
mod glibc;
mod report;
mod run;
mod runtimes;
mod scene;

pub use build::{Workload, line_of, sources};
pub use glibc::{Glibc, check_arenas};
pub use report::{Frame, Process, Report, Site, assert_near};
pub use run::{
    Target, Tracer, eventually, has_breakpoints, keeper_of, leakbpf, record, said, trace, trace_command,
};
pub use runtimes::{java, runtime};
pub use scene::{Scene, deploy};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const PAGE: u64 = 4 * KIB;
