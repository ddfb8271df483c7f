//! Installs the language runtimes that the tests trace, from conda-forge into the cache.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::setup;

/// A folder and its packages.
type Runtime = (&'static str, &'static str);

pub const PYTORCH: Runtime = ("pytorch", "python=3.12 pytorch-cpu");
pub const NODE: Runtime = ("node", "nodejs=22");
pub const JULIA: Runtime = ("julia-1.12", "julia=1.12");

/// The oldest and the newest of each language, one that is too old, and a control plane.
pub const USUAL: [Runtime; 11] = [
    ("python-3.8", "python=3.8"),
    ("python-3.9", "python=3.9"),
    ("python-3.14", "python=3.14"),
    PYTORCH,
    ("java-17", "openjdk=17"),
    ("java-21", "openjdk=21"),
    ("julia-1.8", "julia=1.8"),
    JULIA,
    ("go", "go-nocgo"),
    NODE,
    ("kubernetes", "kubernetes-server kubernetes-client etcd"),
];

pub const OTHERS: [Runtime; 7] = [
    ("python-3.10", "python=3.10"),
    ("python-3.11", "python=3.11"),
    ("python-3.12", "python=3.12"),
    ("python-3.13", "python=3.13"),
    ("python-3.14t", "python-freethreading=3.14"),
    ("java-25", "openjdk=25"),
    ("julia-1.10", "julia=1.10"),
];

pub fn folder() -> Result<PathBuf> {
    Ok(setup::cache()?.join("runtimes"))
}

/// One that cannot be had is no error here: each test that needs it says so.
pub fn install(sh: &Shell, runtimes: &[Runtime]) -> Result<()> {
    for (name, packages) in runtimes {
        let (prefix, packages) = (folder()?.join(name), packages.split(' '));
        // It is written last, so an install that was cut off is done again.
        let receipt = prefix.join("installed");
        if receipt.exists() {
            continue;
        }
        sh.remove_path(&prefix)?;
        match cmd!(sh, "micromamba create --quiet --yes -p {prefix} -c conda-forge {packages...}").run() {
            Ok(()) => sh.write_file(receipt, "")?,
            Err(error) => eprintln!("warning: cannot install {name}: {error}"),
        }
    }
    Ok(())
}

/// `go tool pprof` builds itself at its first use, which would slow the tests that run beside it.
pub fn build_pprof(sh: &Shell) -> Result<()> {
    let [go, pprof] = [folder()?.join("go/bin/go"), folder()?.join("go/bin/pprof")];
    if go.exists() && !pprof.exists() {
        cmd!(sh, "{go} build -o {pprof} cmd/pprof").run()?;
    }
    Ok(())
}
