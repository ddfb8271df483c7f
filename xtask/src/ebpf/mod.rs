//! Compiles the probes. The object is committed, so that `cargo install` needs stable Rust alone, and it is the one
//! that is tested and shipped.

mod checksum;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

use crate::setup;

const OBJECT: &str = "tracer-user/src/probes/probes.bpf.o";
const CHECKSUM: &str = "tracer-user/src/probes/probes.bpf.sum";
const TARGET: &str = "bpfel-unknown-none";
const CARGO_FLAGS: [&str; 5] =
    ["--locked", "--package=tracer-ebpf", "--features=probes", "--profile=ebpf", "-Zbuild-std=core"];
const RUSTC_FLAGS: [&str; 2] = [r#"--cfg=bpf_target_arch="x86_64""#, "-Clink-arg=--btf"];
/// The kernel needs BTF, which this keeps, and not DWARF.
const OBJCOPY_FLAG: &str = "--strip-debug";
/// BTF names source files. These stand for the folders of the workspace, the standard library and the crates.
const FOLDER_NAMES: [&str; 3] = [".", "rust", "crates"];
const REMEDY: &str = "run `cargo xtask build-ebpf`, and commit the object with its checksum";

/// All that decides the object, besides the workspace's files and the compiler.
fn flags() -> String {
    let tools = [TARGET, OBJCOPY_FLAG, setup::LINKER_VERSION, setup::LLVM];
    [&CARGO_FLAGS[..], &RUSTC_FLAGS, &FOLDER_NAMES, &tools].concat().join("\n")
}

/// Updates the committed object and its checksum.
pub fn refresh(sh: &Shell) -> Result<()> {
    write_if_changed(OBJECT, &compile(sh)?)?;
    write_if_changed(CHECKSUM, checksum::text(setup::workspace(), &flags(), &compiler(sh)?)?.as_bytes())
}

/// Gives the committed object, if neither it nor its inputs have changed since it was built. It needs no BPF toolchain.
pub fn committed() -> Result<Vec<u8>> {
    checksum::verify(setup::workspace(), &flags())?;
    Ok(fs::read(setup::workspace().join(OBJECT))?)
}

/// Fails unless the sources compile to the committed object, byte for byte. It changes no committed file.
pub fn check_reproduces(sh: &Shell) -> Result<()> {
    ensure!(
        committed()? == compile(sh)?,
        "the sources do not compile to {OBJECT}; {REMEDY}. It was built by {}, and this is {}",
        checksum::compiler(setup::workspace())?,
        compiler(sh)?
    );
    Ok(())
}

fn compiler(sh: &Shell) -> Result<String> {
    Ok(cmd!(sh, "rustc --version").quiet().read()?)
}

fn compile(sh: &Shell) -> Result<Vec<u8>> {
    cargo(sh, "build")?.run()?;
    let (built, llvm) = (setup::target_directory().join(TARGET).join("ebpf/probes"), setup::LLVM);
    Ok(cmd!(sh, "{llvm}/bin/llvm-objcopy {OBJCOPY_FLAG} {built} -").quiet().output()?.stdout)
}

/// A cargo command, such as `build` or `clippy`, for the BPF target.
pub fn cargo<'a>(sh: &'a Shell, verb: &str) -> Result<Cmd<'a>> {
    let linker = setup::bpf_linker(sh)?;
    let sources = setup::rust_sources(sh)?;
    let folders = [setup::workspace(), &sources, &crates_folder(sh)?];
    let mut renamed: Vec<_> = folders.into_iter().zip(FOLDER_NAMES).collect();
    // One may be inside another, and the last flag that matches counts.
    renamed.sort();
    let remaps = renamed.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()));
    let flags: Vec<String> = RUSTC_FLAGS.map(String::from).into_iter().chain(remaps).collect();
    Ok(cmd!(sh, "cargo {verb} {CARGO_FLAGS...} --target {TARGET}")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", &sources)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("PATH", setup::path_with(&linker)?))
}

/// Where cargo unpacks crates. In a new `CARGO_HOME`, the folder is there only once cargo has been asked.
fn crates_folder(sh: &Shell) -> Result<PathBuf> {
    let metadata = cmd!(
        sh,
        "cargo metadata --format-version 1 --all-features --filter-platform x86_64-unknown-linux-gnu"
    );
    let metadata: Value = serde_json::from_str(&metadata.quiet().read()?)?;
    let package = metadata["packages"].as_array().into_iter().flatten().find(|it| it["name"] == "aya-ebpf");
    let manifest = package.and_then(|package| package["manifest_path"].as_str());
    Ok(manifest
        .and_then(|path| Path::new(path).ancestors().nth(2))
        .context("cargo lists no aya-ebpf")?
        .into())
}

/// Leaves an unchanged file's time alone, which spares a rebuild of everything that includes it.
fn write_if_changed(path: &str, contents: &[u8]) -> Result<()> {
    let path = setup::workspace().join(path);
    if fs::read(&path).ok().as_deref() != Some(contents) {
        fs::write(path, contents)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_committed_object_was_built_from_these_inputs() {
        super::committed().unwrap();
    }
}
