//! Installs and starts the tools that leakbpf is compared with.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::overhead::Case;
use super::process::Running;
use crate::{runtimes, setup};

fn headers() -> Result<PathBuf> {
    Ok(setup::cache()?.join("bcc-headers"))
}

pub fn libraries() -> Result<PathBuf> {
    Ok(setup::cache()?.join("bcc-libraries"))
}

pub fn install(sh: &Shell) -> Result<()> {
    setup::debian_packages(
        sh,
        &["bpfcc-tools", "linux-headers-amd64", "heaptrack", "redis-server", "redis-tools", "time"],
    )?;
    runtimes::install(sh, &[runtimes::PYTORCH, runtimes::JULIA])?;
    sh.copy_file("/lib/x86_64-linux-gnu/libc.so.6", sh.create_dir(libraries()?)?)?;
    let merged = headers()?;
    if merged.exists() {
        return Ok(());
    }
    // BCC compiles its probes against kernel headers. Debian's do, whatever kernel is running, once their two
    // halves are in one tree.
    let installed = sh.read_dir("/usr/src")?;
    let draft = sh.create_dir(merged.with_extension("draft"))?;
    for half in ["-common", "-amd64"] {
        let tree = installed
            .iter()
            .rfind(|path| path.to_string_lossy().ends_with(half))
            .context("no kernel headers")?;
        cmd!(sh, "cp -rL {tree}/include {tree}/arch {draft}").quiet().run()?;
    }
    Ok(std::fs::rename(draft, merged)?)
}

/// BCC memleak on one process. It returns once the probes are live.
pub fn memleak(pid: u32) -> Result<Running> {
    // It needs tracefs, which is mounted for it alone.
    let script = r#"mount -t tracefs tracefs /sys/kernel/tracing 2>/dev/null; exec memleak-bpfcc --top 1 -p "$0" -O "$1" 2"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script, &pid.to_string()]).arg(libraries()?.join("libc.so.6"));
    command.env("BCC_KERNEL_SOURCE", headers()?).env("PYTHONUNBUFFERED", "1");
    let mut memleak = Running::start(&mut command)?;
    memleak.line_with("Top 1 stacks").context("BCC memleak did not start")?;
    Ok(memleak)
}

#[derive(Clone, Copy)]
pub enum Peer {
    Memleak,
    Heaptrack,
}

impl Peer {
    /// The time that a new target's work takes under this tool.
    pub fn measure(self, case: &Case) -> Result<f64> {
        let (mut command, folder) = ((case.command)(), tempfile::tempdir()?);
        match self {
            Self::Memleak => command.env("LD_LIBRARY_PATH", libraries()?),
            // What its own script does, but with no other process between this one and the target.
            Self::Heaptrack => command
                .env("LD_PRELOAD", "/usr/lib/heaptrack/libheaptrack_preload.so")
                .env("DUMP_HEAPTRACK_OUTPUT", folder.path().join("raw")),
        };
        let mut target = Running::start(&mut command)?;
        target.line_with(case.ready)?;
        let _memleak = matches!(self, Self::Memleak).then(|| memleak(target.pid())).transpose()?;
        (case.measure)(&mut target)
    }
}
