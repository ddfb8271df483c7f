//! The keeper is a process that owns every heap probe, so that none depends on the tracer's health.
//!
//! It takes a process's probes off when the kernel says that their window is spent, and all probes when the tracer is
//! stopped or gone. The tracer never has a link's descriptor: a task that is killed while it closes one leaves the
//! breakpoints behind.
//!
//! Requests and answers are lines of JSON on the keeper's standard input. On its standard output it writes the time
//! at which it has taken all probes off, whenever it does so unasked.

mod client;
mod closer;
mod holdings;
mod pool;
mod programs;
mod server;

use std::os::fd::RawFd;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use client::{Attachment, Keeper};
pub use server::serve;

/// It is not the tracer's, so that `pkill leakbpf` passes it by.
pub const NAME: &str = "probe-keeper";

/// The first line. The keeper has inherited these descriptors, and answers whether there are multi links.
#[derive(Serialize, Deserialize)]
struct Setup {
    maps: Vec<(String, RawFd)>,
}

#[derive(Serialize, Deserialize)]
enum Request {
    /// Answered with [`Effort`].
    Attach(Order),
    Detach {
        number: u64,
    },
    /// Answered once the probes that are coming off are gone.
    Settle,
}

/// The probes on one allocator in one process.
#[derive(Serialize, Deserialize)]
struct Order {
    number: u64,
    pid: u32,
    /// One that is alive.
    thread: u32,
    window: u64,
    file: PathBuf,
    /// In attach order.
    points: Vec<Point>,
}

#[derive(Serialize, Deserialize)]
struct Point {
    offset: u64,
    site: u32,
    rank: usize,
}

/// What an attach took. For each probe, the kernel locks every process that maps the file, and holds up all forks.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Effort {
    pub cpu_ns: u64,
    pub wall_ns: u64,
}

type Answer<T> = Result<T, String>;
