//! Ties the committed object to all that it was built from. Each input has a line, so that an error can name it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::{CHECKSUM, OBJECT, REMEDY};

/// The workspace's manifest has the profile, and the crates' features.
const INPUTS: [&str; 5] = [OBJECT, "tracer-ebpf", "Cargo.toml", "Cargo.lock", ".cargo/config.toml"];
/// This line is not compared: any compiler may package the object.
const BUILT_BY: &str = "# built by ";

/// The contents of the checksum file.
pub fn text(workspace: &Path, flags: &str, compiler: &str) -> Result<String> {
    let lines = sums(workspace, flags)?.into_iter().map(|(name, sum)| format!("{sum}  {name}\n"));
    Ok(format!("{BUILT_BY}{compiler}\n{}", lines.collect::<String>()))
}

pub fn verify(workspace: &Path, flags: &str) -> Result<()> {
    let recorded = recorded(workspace)?;
    let mut changed = sums(workspace, flags)?;
    changed.retain(|(name, sum)| !recorded.lines().any(|line| line.split_once("  ") == Some((sum, name))));
    let names: Vec<&str> = changed.iter().map(|(name, _)| *name).collect();
    ensure!(names.is_empty(), "changed since the probes were built: {}; {REMEDY}", names.join(", "));
    Ok(())
}

/// The compiler that built the committed object.
pub fn compiler(workspace: &Path) -> Result<String> {
    Ok(recorded(workspace)?.lines().find_map(|line| line.strip_prefix(BUILT_BY)).unwrap_or("another").into())
}

fn recorded(workspace: &Path) -> Result<String> {
    fs::read_to_string(workspace.join(CHECKSUM)).with_context(|| format!("cannot read {CHECKSUM}; {REMEDY}"))
}

fn sums(workspace: &Path, flags: &str) -> Result<Vec<(&'static str, String)>> {
    let of_input = |name| {
        let sum =
            sum(&workspace.join(name)).with_context(|| format!("cannot read {name}; restore it from git"))?;
        Ok((name, sum))
    };
    INPUTS.into_iter().map(of_input).chain([Ok(("flags", hash(flags)))]).collect()
}

/// A folder's sum covers the names and the contents of the sources in it.
fn sum(path: &Path) -> Result<String> {
    if !path.is_dir() {
        return Ok(hash(fs::read(path)?));
    }
    let mut listing = String::new();
    for source in sources(path)? {
        listing += &format!("{}  {}\n", sum(&source)?, source.strip_prefix(path)?.display());
    }
    Ok(hash(listing))
}

/// An editor's backups and locks are no sources.
fn sources(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(sources(&path)?);
        } else if path.is_file() && path.extension().is_some_and(|ending| ending == "rs" || ending == "toml")
        {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

fn hash(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "tracer-ebpf/src/probes/heap.rs";

    /// What `verify` says of a freshly built workspace after `change`.
    fn complaint(flags: &str, change: impl FnOnce(&xshell::Shell) -> xshell::Result<()>) -> Option<String> {
        let (folder, sh) = (tempfile::tempdir().unwrap(), xshell::Shell::new().unwrap());
        sh.change_dir(&folder);
        for name in [OBJECT, SOURCE, "Cargo.toml", "Cargo.lock", ".cargo/config.toml"] {
            sh.write_file(name, "old").unwrap();
        }
        sh.write_file(CHECKSUM, text(folder.path(), "old", "rustc 1").unwrap()).unwrap();
        change(&sh).unwrap();
        verify(folder.path(), flags).err().map(|error| error.to_string())
    }

    fn naming(input: &str) -> Option<String> {
        Some(format!("changed since the probes were built: {input}; {REMEDY}"))
    }

    #[test]
    fn a_change_to_the_object_or_to_any_input_is_named() {
        for name in [OBJECT, "Cargo.toml", "Cargo.lock", ".cargo/config.toml"] {
            assert_eq!(complaint("old", |sh| sh.write_file(name, "new")), naming(name));
        }
        assert_eq!(complaint("old", |sh| sh.write_file(SOURCE, "new")), naming("tracer-ebpf"));
        let rename =
            |sh: &xshell::Shell| sh.remove_path(SOURCE).and(sh.write_file("tracer-ebpf/a.rs", "old"));
        assert_eq!(complaint("old", rename), naming("tracer-ebpf"));
        assert_eq!(complaint("new", |_| Ok(())), naming("flags"));
    }

    #[test]
    fn an_empty_or_missing_checksum_fails() {
        assert!(complaint("old", |sh| sh.write_file(CHECKSUM, "")).unwrap().contains(REMEDY));
        assert!(complaint("old", |sh| sh.remove_path(CHECKSUM)).unwrap().contains(REMEDY));
    }

    #[test]
    fn other_files_may_change() {
        let others = [&format!("{SOURCE}~"), "tracer-user/src/lib.rs"];
        assert_eq!(
            complaint("old", |sh| others.iter().try_for_each(|name| sh.write_file(name, "new"))),
            None
        );
    }
}
