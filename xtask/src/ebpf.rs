//! Compiles the probes. The object is committed, so that `cargo install` needs stable Rust alone, together with a
//! checksum of the sources that it came from.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::setup;

const OBJECT: &str = "tracer-user/src/probes/probes.bpf.o";
const CHECKSUM: &str = "tracer-user/src/probes/probes.bpf.sum";
const TARGET: &str = "bpfel-unknown-none";

pub fn build(sh: &Shell) -> Result<()> {
    cargo(sh, "build")?.run()?;
    let built = setup::target_directory().join(TARGET).join("ebpf/probes");
    let stripped = built.with_extension("o");
    // The kernel needs BTF, which this keeps, and not DWARF.
    let llvm = setup::LLVM;
    cmd!(sh, "{llvm}/bin/llvm-objcopy --strip-debug {built} {stripped}").run()?;
    write_if_changed(OBJECT, &fs::read(stripped)?)?;
    write_if_changed(CHECKSUM, source_checksum()?.as_bytes())
}

/// A cargo command, such as `build` or `clippy`, for the BPF target.
pub fn cargo<'a>(sh: &'a Shell, verb: &str) -> Result<Cmd<'a>> {
    let linker = setup::bpf_linker(sh)?;
    let sources = setup::rust_sources(sh)?;
    let mut flags = vec![r#"--cfg=bpf_target_arch="x86_64""#.to_owned(), "-Clink-arg=--btf".to_owned()];
    // BTF names source files; keep this machine's directories out of it.
    let mut remap =
        |from: &Path, to: &str| flags.push(format!("--remap-path-prefix={}={to}", from.display()));
    remap(setup::workspace(), ".");
    remap(&sources, "rust");
    for registry in registries(sh)? {
        remap(&registry, "crates");
    }
    Ok(cmd!(sh, "cargo {verb} --package tracer-ebpf --features probes --profile ebpf --target {TARGET}")
        .args(["-Z", "build-std=core"])
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", sources)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("PATH", setup::path_with(&linker)?))
}

/// The directories into which cargo unpacks crates.
fn registries(sh: &Shell) -> Result<Vec<PathBuf>> {
    let home =
        sh.var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cargo")));
    Ok(home.and_then(|home| sh.read_dir(home.join("registry/src")).ok()).unwrap_or_default())
}

/// Leaves an unchanged file's time alone, which spares a rebuild of everything that includes it.
fn write_if_changed(path: &str, contents: &[u8]) -> Result<()> {
    let path = setup::workspace().join(path);
    if fs::read(&path).ok().as_deref() != Some(contents) {
        fs::write(path, contents)?;
    }
    Ok(())
}

fn source_checksum() -> Result<String> {
    fn add(path: &Path, hasher: &mut crc32fast::Hasher) -> Result<()> {
        if path.is_dir() {
            let mut entries =
                fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
            entries.sort();
            return entries.iter().try_for_each(|entry| add(entry, hasher));
        }
        if path.extension().is_some_and(|extension| extension == "rs" || extension == "toml") {
            hasher.update(&fs::read(path)?);
        }
        Ok(())
    }
    let mut hasher = crc32fast::Hasher::new();
    add(&setup::workspace().join("tracer-ebpf"), &mut hasher)?;
    Ok(format!("{:08x}\n", hasher.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_object_was_built_from_these_sources() {
        let committed = fs::read_to_string(setup::workspace().join(CHECKSUM)).unwrap();
        assert_eq!(
            committed,
            source_checksum().unwrap(),
            "run `cargo xtask build-ebpf` and commit the result"
        );
    }
}
