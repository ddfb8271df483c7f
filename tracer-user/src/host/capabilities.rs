//! What the kernel lets the tracer do.

use super::Process;

const DAC_OVERRIDE: u64 = 1 << 1;
const DAC_READ_SEARCH: u64 = 1 << 2;
const SYS_PTRACE: u64 = 1 << 19;
const SYS_ADMIN: u64 = 1 << 21;
const PERFMON_AND_BPF: u64 = 1 << 38 | 1 << 39;

/// All of them, if they cannot be read: then the kernel's own refusal tells.
fn held() -> u64 {
    let status = Process::own().status().ok();
    status.and_then(|status| u64::from_str_radix(status.text("CapEff")?, 16).ok()).unwrap_or(u64::MAX)
}

pub fn allow_tracing() -> bool {
    let held = held();
    held & SYS_ADMIN != 0 || held & PERFMON_AND_BPF == PERFMON_AND_BPF
}

/// Those that it lacks for reading the processes of other users.
pub fn missing_for_others() -> Vec<&'static str> {
    let needed = [(SYS_PTRACE, "CAP_SYS_PTRACE"), (DAC_READ_SEARCH | DAC_OVERRIDE, "CAP_DAC_READ_SEARCH")];
    let held = held();
    needed.into_iter().filter(|(any, _)| held & any == 0).map(|(_, name)| name).collect()
}
