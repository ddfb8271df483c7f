//! CPU time: a target's, the tracer's, and whether the machine has any to spare.

use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_getcpuclockid};

use crate::ids::Pid;

/// The kernel counts idle time in hundredths of a second, so shorter periods are too coarse.
const PERIOD: Duration = Duration::from_millis(500);
/// With less than this much of a core idle, the tracer's work holds a target up.
const SPARE_CORE: f64 = 0.3;
/// Unless it is the tracer that fills a core which nothing else wants.
const OWN_CORE: f64 = 0.8;

pub fn cpu_ns(pid: Pid) -> Option<u64> {
    Some(Duration::from(clock_getcpuclockid(pid.into()).ok()?.now().ok()?).as_nanos() as u64)
}

/// The CPU time of the calling thread, which unlike the clock does not count waiting for a core.
pub fn thread_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

#[derive(Default)]
pub struct Crowding {
    /// The time, the machine's idle seconds and the tracer's CPU time at the last reading.
    last: Option<(Instant, f64, u64)>,
    share: f64,
}

impl Crowding {
    pub fn update(&mut self) -> Option<()> {
        if self.last.is_some_and(|(time, ..)| time.elapsed() < PERIOD) {
            return None;
        }
        let idle = std::fs::read_to_string("/proc/uptime").ok()?.split_whitespace().nth(1)?.parse().ok()?;
        let own_ns = cpu_ns(Pid(std::process::id()))?;
        let (time, idle_before, own_before) = self.last.replace((Instant::now(), idle, own_ns))?;
        let seconds = time.elapsed().as_secs_f64();
        let (idle, own) = ((idle - idle_before) / seconds, (own_ns - own_before) as f64 / 1e9 / seconds);
        self.share = if idle < SPARE_CORE && idle + own < OWN_CORE { own } else { 0.0 };
        Some(())
    }

    /// The share of one core that the tracer is taking from other work.
    pub fn share(&self) -> f64 {
        self.share
    }
}
