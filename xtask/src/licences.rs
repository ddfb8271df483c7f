//! Gathers the licences of all that is linked into the program, from the packages' own files.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

const PREFACE: &str = "leakbpf is linked with the packages below. Each crate's source is on crates.io under its name and
version. inferno is under the CDDL-1.0, and is not modified.

It is also linked with Rust's standard library (MIT or Apache-2.0), with GCC's runtime library (GPL-3.0 with the runtime
exception), and statically with the GNU C Library (LGPL-2.1 or later). To link it with another build of that, run
`cargo xtask dist` in leakbpf's source.
";
const SYSTEM_FILES: [&str; 2] = ["/usr/share/doc/libc6/copyright", "/usr/share/common-licenses/LGPL-2.1"];

/// The files of a package, and of any C library inside it.
fn files(sh: &Shell, folder: &Path, depth: u32) -> Vec<PathBuf> {
    let is_licence = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
        ["LICENSE", "LICENCE", "COPYING", "NOTICE", "UNLICENSE"].iter().any(|start| name.starts_with(start))
    };
    let found = |path: PathBuf| match path.is_dir() {
        true if depth > 0 => files(sh, &path, depth - 1),
        _ => Vec::from_iter(Some(path).filter(|path| path.is_file() && is_licence(path))),
    };
    sh.read_dir(folder).unwrap_or_default().into_iter().flat_map(found).collect()
}

pub fn text(sh: &Shell) -> Result<String> {
    let tree = "--locked --edges normal,no-proc-macro --prefix none".split(' ');
    let linked = cmd!(
        sh,
        "cargo tree --package leakbpf --package tracer-ebpf --features tracer-ebpf/probes {tree...}"
    )
    .quiet()
    .read()?;
    let linked: BTreeSet<Vec<&str>> = linked.lines().map(|line| line.split(' ').take(2).collect()).collect();
    let metadata = cmd!(
        sh,
        "cargo metadata --locked --format-version 1 --all-features --filter-platform x86_64-unknown-linux-gnu"
    );
    let metadata: Value = serde_json::from_str(&metadata.quiet().read()?)?;
    let (mut list, mut texts) = (String::new(), BTreeMap::<String, Vec<String>>::new());
    for package in metadata["packages"].as_array().context("cargo listed no packages")? {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if package["source"].is_string() && linked.contains(&name.split(' ').collect::<Vec<_>>()) {
            let terms = package["license"].as_str().unwrap_or("see its licence below");
            writeln!(list, "  {name}: {terms}  {}", field("repository"))?;
            for path in files(sh, Path::new(field("manifest_path")).parent().context("no folder")?, 1) {
                texts
                    .entry(String::from_utf8_lossy(&sh.read_binary_file(path)?).into())
                    .or_default()
                    .push(name.clone());
            }
        }
    }
    texts.extend(
        SYSTEM_FILES
            .iter()
            .flat_map(|path| sh.read_file(path))
            .map(|text| (text, vec!["GNU C Library".into()])),
    );
    let mut all = format!("{PREFACE}\n{list}");
    for (text, names) in texts {
        write!(all, "\n{}\n{}\n\n{text}", "=".repeat(80), names.join("\n"))?;
    }
    Ok(all)
}
