//! Installs what a task needs, if it is missing. Debian packages go through sudo; the rest goes into the user's
//! cache directory.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use xshell::{Cmd, Shell, cmd};

pub const LINKER_VERSION: &str = "0.13.0";
/// Where Debian puts the LLVM that matches the one inside rustc.
pub const LLVM: &str = "/usr/lib/llvm-22";

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn target_directory() -> PathBuf {
    workspace().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

pub fn cache() -> Result<PathBuf> {
    let base = match std::env::var_os("XDG_CACHE_HOME") {
        Some(base) => PathBuf::from(base),
        None => {
            std::env::home_dir().context("there is no home directory; set XDG_CACHE_HOME")?.join(".cache")
        }
    };
    Ok(base.join("leakbpf"))
}

/// A command that runs `program` as root, with these variables.
pub fn as_root<'a>(sh: &'a Shell, variables: &[String], program: impl AsRef<Path>) -> Cmd<'a> {
    let program = program.as_ref();
    if nix::unistd::geteuid().is_root() {
        cmd!(sh, "env {variables...} {program}")
    } else {
        cmd!(sh, "sudo env {variables...} {program}")
    }
}

pub fn has_program(name: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(name).is_file())
}

pub fn debian_packages(sh: &Shell, packages: &[&str]) -> Result<()> {
    if !has_program("apt-get") {
        eprintln!(
            "note: this is not Debian; make sure that you have its equivalents of: {}",
            packages.join(" ")
        );
        return Ok(());
    }
    let format = "${db:Status-Status}";
    let is_installed = |package: &str| {
        let status =
            cmd!(sh, "dpkg-query --show --showformat {format} {package}").quiet().ignore_stderr().read();
        status.is_ok_and(|status| status.starts_with("installed"))
    };
    let missing: Vec<&str> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    // Some of them are servers, which the tests start by themselves and which must not start now.
    let _policy = NoServices::new(sh)?;
    let apt = || as_root(sh, &["DEBIAN_FRONTEND=noninteractive".into()], "apt-get").arg("-qq");
    // One unreachable third-party source fails the update, and need not stop the install.
    apt().arg("update").ignore_status().run()?;
    Ok(apt().args(["install", "--yes", "--no-install-recommends"]).args(missing).run()?)
}

/// While it lives, Debian starts no service of a package that is installed. A policy of the machine's own is left.
struct NoServices<'a>(Option<&'a Shell>);

impl<'a> NoServices<'a> {
    const POLICY: &'static str = "/usr/sbin/policy-rc.d";

    fn new(sh: &'a Shell) -> Result<Self> {
        if Path::new(Self::POLICY).exists() {
            return Ok(Self(None));
        }
        let write = r#"printf '#!/bin/sh\nexit 101\n' >"$0" && chmod +x "$0""#;
        as_root(sh, &[], "sh").args(["-c", write, Self::POLICY]).quiet().run()?;
        Ok(Self(Some(sh)))
    }
}

impl Drop for NoServices<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|sh| _ = as_root(sh, &[], "rm").arg(Self::POLICY).quiet().run());
    }
}

/// The directory that holds `bpf-linker`.
pub fn bpf_linker(sh: &Shell) -> Result<PathBuf> {
    debian_packages(sh, &["llvm-22-dev", "libpolly-22-dev"])?;
    let root = cache()?.join(format!("bpf-linker-{LINKER_VERSION}"));
    if !root.join("bin/bpf-linker").exists() {
        cmd!(sh, "cargo install bpf-linker --version {LINKER_VERSION} --locked --root {root}")
            .args(["--no-default-features", "--features", "llvm-22"])
            .env("LLVM_PREFIX", LLVM)
            .env("PATH", path_with(&Path::new(LLVM).join("bin"))?)
            .env_remove("CARGO_TARGET_DIR")
            .run()?;
    }
    Ok(root.join("bin"))
}

pub fn path_with(first: &Path) -> Result<String> {
    Ok(format!("{}:{}", first.display(), std::env::var("PATH")?))
}

/// The standard library's sources, from which `core` is built for BPF: rustup's, or else conda-forge's.
pub fn rust_sources(sh: &Shell) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let in_sysroot = Path::new(&cmd!(sh, "rustc --print sysroot").quiet().read()?).join(LIBRARY);
    let version = cmd!(sh, "rustc --version").quiet().read()?;
    let version = version.split(' ').nth(1).context("rustc gave no version")?;
    let prefix = cache()?.join(format!("rust-src-{version}"));
    let find = || [in_sysroot.clone(), prefix.join(LIBRARY)].into_iter().find(|path| path.exists());

    if find().is_none()
        && cmd!(sh, "rustup component add rust-src").run().is_err()
        && has_program("micromamba")
    {
        cmd!(sh, "micromamba create --quiet --yes --no-deps -p {prefix} -c conda-forge rust-src={version}")
            .run()?;
    }
    match find() {
        Some(sources) => Ok(sources),
        None => bail!("building the probes needs Rust's sources; run `rustup component add rust-src`"),
    }
}

/// Builds the release binary, and gives its path.
pub fn leakbpf(sh: &Shell) -> Result<PathBuf> {
    debian_packages(sh, &["gcc", "libc6-dev"])?;
    cmd!(sh, "cargo build --release --package leakbpf").run()?;
    Ok(target_directory().join("release/leakbpf"))
}

/// Compiles one of the C programs in tests/workloads, and gives its path.
pub fn workload(sh: &Shell, name: &str, flags: &[&str]) -> Result<PathBuf> {
    let program = sh.create_dir(target_directory().join("workloads"))?.join(name);
    cmd!(
        sh,
        "gcc -O2 -g -Wall -Wextra -pthread -D_GNU_SOURCE {flags...} tests/workloads/{name}.c -o {program}"
    )
    .quiet()
    .run()?;
    Ok(program)
}

/// Lets a run as root use the invoking user's cache.
pub fn cache_variable() -> Result<String> {
    Ok(format!("XDG_CACHE_HOME={}", cache()?.parent().context("the cache has no parent")?.display()))
}
