//! Compiles the workloads. The results are kept, so a guest needs no compiler.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

/// As distributions build: optimized, and without frame pointers.
pub const C_FLAGS: &str = "-O2 -g -fomit-frame-pointer -Wall -Wextra -Werror -pthread -D_GNU_SOURCE";

macro_rules! workloads {
    ($($name:ident: $compiler:literal $source:literal $flags:literal,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub enum Workload {
            $($name,)*
        }

        impl Workload {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            fn recipe(self) -> [&'static str; 3] {
                match self {
                    $(Self::$name => [$compiler, $source, $flags],)*
                }
            }
        }
    };
}

workloads! {
    EntryPoints: "gcc" "entry_points.c" "",
    StaticEntryPoints: "gcc" "entry_points.c" "-static",
    MuslEntryPoints: "musl-gcc" "entry_points.c" "",
    Mappings: "gcc" "mappings.c" "",
    Threads: "gcc" "threads.c" "",
    Stacks: "gcc" "stacks.c" "",
    Library: "gcc" "library.c" "-shared -fPIC",
    Wrapper: "gcc" "wrapper.c" "-shared -fPIC -fcf-protection",
    Simple: "gcc" "simple.c" "-Wl,--build-id",
    StrippedStatic: "gcc" "simple.c" "-static -s",
    Family: "gcc" "family.c" "",
    Leaderless: "gcc" "leaderless.c" "",
    Classes: "g++" "classes.cpp" "",
    Vectors: "rustc" "vectors.rs" "-O -g --edition 2024 -D warnings",
    Waits32: "gcc" "waits_32.c" "-m32 -static -nostdlib -fno-pie -fno-stack-protector",
    Residency: "gcc" "residency.c" "",
    Refaults: "gcc" "refaults.c" "",
    Arenas: "gcc" "arenas.c" "",
    CorpusHeap: "gcc" "corpus_heap.c" "",
    CorpusMappings: "gcc" "corpus_mappings.c" "",
    Needle: "gcc" "needle.c" "",
    Hog: "gcc" "hog.c" "",
    Operators: "g++" "operators.cpp" "",
    OperatorsWithJemalloc: "g++" "operators.cpp" "-Wl,--no-as-needed -ljemalloc",
    OperatorsWithStaticJemalloc: "g++" "operators.cpp" "-static -u malloc -l:libjemalloc.a",
    OperatorsWithStaticTcmalloc: "g++" "operators.cpp" "-u tc_malloc -l:libtcmalloc_minimal.a",
    OperatorsWithMimalloc: "g++" "operators.cpp" "-Wl,--no-as-needed -lmimalloc",
    StaticJemallocEntryPoints: "gcc" "entry_points.c" "-l:libjemalloc_pic.a -lm",
    StaticMuslEntryPoints: "musl-gcc" "entry_points.c" "-static",
    OwnAllocator: "gcc" "own_allocator.c" "",
    EmbeddedPython: "gcc" "embedded_python.c" "",
    Datatypes: "mpicc" "stories/datatypes.c" "",
    Drip: "gcc" "drip.c" "",
    Rows: "gcc" "stories/rows.c" "",
    Workers: "gcc" "workers.c" "",

    MuslBump: "musl-gcc" "bump.c" "-shared -fPIC",
    Breaks: "gcc" "breaks.c" "",
    FixedWorkers: "gcc" "workers.c" "-DFIXED -O1",
    Branches: "gcc" "branches.c" "",
    Names: "gcc" "names.c" "",
    Switching: "gcc" "switching.c" "",
    SwitchingHook: "gcc" "switching.c" "-DHOOK -rdynamic",
    Hooked: "gcc" "hooked.c" "-shared -fPIC",
    Awkward: "g++" "awkward.cpp" "",
    ReusedPid: "gcc" "reused_pid.c" "",
    Heads: "gcc" "heads.c" "",
    Patcher: "gcc" "patcher.c" "",
    Job: "gcc" "job.c" "",
    OwnCode: "gcc" "own_code.c" "",
}

pub fn sources() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join("tests/workloads")
}

/// The number of the line that ends in `LINE {mark}`.
pub fn line_of(source: &str, mark: &str) -> u64 {
    let text = fs::read_to_string(sources().join(source)).unwrap();
    text.lines().position(|line| line.ends_with(&format!(" LINE {mark}"))).unwrap() as u64 + 1
}

impl Workload {
    pub fn path(self) -> PathBuf {
        static BUILDING: Mutex<()> = Mutex::new(());
        let _alone = BUILDING.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let [compiler, source, flags] = self.recipe();
        let output = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{self:?}").to_lowercase());
        let changed = |path: &Path| fs::metadata(path).and_then(|about| about.modified()).ok();
        let inputs =
            [source, "workload.h", "corpus.h", "../support/build.rs"].map(|name| sources().join(name));
        if inputs.iter().any(|input| changed(input) > changed(&output)) {
            let common = if compiler == "rustc" { "" } else { C_FLAGS };
            let mut command = Command::new(compiler);
            command.args(common.split_whitespace()).arg(&inputs[0]).args(flags.split_whitespace());
            let status = command.arg("-o").arg(&output).status();
            assert!(
                status.is_ok_and(|status| status.success()),
                "cannot build {source} with {compiler}; run `cargo xtask test`"
            );
        }
        output
    }

    pub fn command(self) -> Command {
        Command::new(self.path())
    }
}
