//! Builds workloads for the releases of glibc that `cargo xtask test` installs, and checks what is read of its arenas.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::build::C_FLAGS;
use super::{MIB, Report, assert_near, runtime, sources, trace};

#[derive(Clone, Copy)]
pub enum Glibc {
    Old(&'static str),
    /// This machine's.
    Installed,
    /// 2.42 or later.
    Newest,
}

impl Glibc {
    /// Gives the command that runs a workload while the folder lasts.
    pub fn compile(self, source: &str) -> Option<(Command, TempDir)> {
        let (folder, mut gcc) = (tempfile::tempdir().unwrap(), Command::new("gcc"));
        let program = folder.path().join(Path::new(source).file_stem().unwrap());
        let libraries = match self {
            Self::Old(version) => {
                let root = runtime(&format!("glibc-{version}/x86_64-conda-linux-gnu/sysroot"))?;
                // Or gcc would prefer this machine's libraries and start files.
                gcc.arg("--sysroot").arg(&root).arg("-B").arg(root.join("usr/lib64"));
                Some(root.join("lib64"))
            }
            Self::Installed => None,
            // It runs what was built for an older one.
            Self::Newest => Some(runtime("glibc-newest/usr/lib/x86_64-linux-gnu")?),
        };
        if let Some(libraries) = libraries.as_ref().map(|path| path.display()) {
            gcc.arg(format!("-Wl,--dynamic-linker={libraries}/ld-linux-x86-64.so.2,-rpath={libraries}"));
        }
        gcc.args(C_FLAGS.split_whitespace()).arg(sources().join(source)).arg("-o").arg(&program);
        let compiled = gcc.output().unwrap();
        assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
        if let Some(libraries) = libraries {
            let loaded = Command::new(&program).env("LD_TRACE_LOADED_OBJECTS", "1").output().unwrap();
            let loaded = String::from_utf8_lossy(&loaded.stdout);
            assert!(loaded.contains(libraries.join("libc.so.6").to_str().unwrap()), "{loaded}");
        }
        Some((Command::new(program), folder))
    }
}

/// Traces `arenas.c`. Each arena's end, and each large block, may have `rounding` more resident bytes than it uses.
pub fn check_arenas(command: &mut Command, rounding: u64) -> Report {
    let report = trace(command, &["--mode", "exact"]);
    let (process, expected) = (report.process(), &report.expected);
    let slack = MIB + 3 * rounding;
    assert_eq!((process.retained("heap", "grows").0, process.total("mapping")), (expected["grows"], 0));

    let before = |name: &str| process.rest["before_trace"][name].as_u64().unwrap();
    assert_near("the older blocks", before("heap_live_bytes"), expected["older_heap"], slack);
    assert_near("the other memory", before("anon_mapping_bytes"), expected["older_other"], MIB);

    let arenas = process.rest["free_heap"]["arena_bytes"].as_array().expect("the arenas are read");
    let mut free: Vec<u64> = arenas.iter().map(|bytes| bytes.as_u64().unwrap()).collect();
    free.sort_unstable();
    let freed = [4, 2, 1].map(|part| expected["freed_in_main"] / part);
    assert_eq!(free.len(), freed.len());
    assert_near("the free memory", process.growth["heap_free_bytes"] as u64, freed.iter().sum(), slack);
    for (found, freed) in free.into_iter().zip(freed) {
        // What is left at the end of each of an arena's mappings was free before.
        let most = freed + before("heap_free_bytes") + MIB / 2 + rounding;
        assert!((freed..most).contains(&found), "{found} are free in the arena that was given {freed}");
    }
    let lost = freed.iter().sum::<u64>() - expected["grows"];
    assert_near("the fall of the live heap", -process.growth["heap_live_bytes"] as u64, lost, slack);
    assert!(process.growth["anon_mapping_bytes"].unsigned_abs() < MIB, "{:?}", process.growth);
    report
}
