//! Installs the language runtimes and C libraries that the tests trace into the cache, most of them from conda-forge.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{debian, setup};

/// A folder and its packages.
type Runtime = (&'static str, &'static str);

pub const PYTORCH: Runtime = ("pytorch", "python=3.12 pytorch-cpu");
pub const NODE: Runtime = ("node", "nodejs=22");
pub const JULIA: Runtime = ("julia-1.12", "julia=1.12");

/// The oldest and the newest of each language, one that is too old, a control plane, and the glibc of RHEL 7 and 8.
pub const USUAL: [Runtime; 13] = [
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
    ("glibc-2.17", "sysroot_linux-64=2.17"),
    ("glibc-2.28", "sysroot_linux-64=2.28"),
];

/// The Debian release that has glibc 2.42 or later, which conda-forge lacks.
const NEWEST_GLIBC_RELEASE: &str = "forky";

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

pub fn install(sh: &Shell, runtimes: &[Runtime]) -> Result<()> {
    runtimes.iter().try_for_each(|(name, packages)| {
        install_once(sh, name, |prefix| {
            let packages = packages.split(' ');
            Ok(cmd!(sh, "micromamba create --quiet --yes -p {prefix} -c conda-forge {packages...}").run()?)
        })
    })
}

pub fn install_newest_glibc(sh: &Shell) -> Result<()> {
    install_once(sh, "glibc-newest", |prefix| {
        let work = tempfile::tempdir_in(sh.create_dir(folder()?)?)?;
        debian::Archive::open(sh, work.path(), NEWEST_GLIBC_RELEASE)?.unpack("libc6", prefix)
    })
}

/// One that cannot be had is no error here: each test that needs it says so.
fn install_once(sh: &Shell, name: &str, fetch: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let prefix = folder()?.join(name);
    // It is written last, so an install that was cut off is done again.
    let receipt = prefix.join("installed");
    if !receipt.exists() {
        sh.remove_path(&prefix)?;
        match fetch(&prefix) {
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
