//! Runs tests in a QEMU guest whose root is this machine's, read-only. The guest is emulated, so it shows
//! correctness and never speed.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::kernels::{self, Kernel, Version};
use crate::setup;
use crate::test::{self, Suites};

/// What every kernel must pass.
const EVERY_KERNEL: [&str; 7] = [
    "exact_bytes::",
    "residency::",
    "runs_into_its_limit",
    "the_systems_stripped_python",
    "jemalloc::operators",
    "awkward_stacks",
    "its_main_thread_ends",
];

/// The other tests that depend on the kernel are shared out, so that both guests take about as long.
pub fn usual_runs() -> [(Version, Vec<&'static str>); 2] {
    let older = [
        "children_are_followed",
        "inside_a_pid_namespace",
        "a_few_killed_tracers",
        "another_thread_calls_exec",
        "a_command_is_traced",
        "an_audit_puts",
        "by_its_unique_id",
        "a_victim_whose",
        "on_an_overlay",
        "fuse::a_rootless",
    ];
    let newer = [
        "bring_its_limit",
        "memory_high",
        "swapped_pages",
        "hugetlb_pages",
        "a_kernel_thread",
        "after_the_kill",
        "the_agent_saves",
        "under_a_seccomp",
        "fuse::a_program",
        "fuse::a_container",
        "fuse::a_stopped",
    ];
    [
        (Version::V6_1, [&EVERY_KERNEL[..], &older].concat()),
        (Version::V6_12, [&EVERY_KERNEL[..], &newer].concat()),
    ]
}

/// They need a machine that keeps time, or add nothing that depends on the kernel.
const HOST_ONLY: [&str; 31] = [
    "ctrl_z",
    "jobs::",
    "marking::",
    "a_musl_command",
    "every_format_weight",
    "names::",
    "a_reused_pid",
    "browser::",
    "diff::",
    "filters::",
    "install::",
    "limits::",
    "top::",
    "tracer_safety::",
    "rounds_of",
    "audit::",
    "cluster::",
    "stories::",
    "backtraces::j",
    "backtraces::node",
    "a_sampled_leak",
    "go_is_traced",
    "budget::",
    "glibc::",
    "residency::a_fault_on_a_resident",
    "corpus::",
    "peers::",
    "recordings::",
    "outputs::interim",
    "every_way_of_stopping",
    "the_workloads_build",
];
const TIME_LIMIT: &str = "50m";
const PASSED: &str = "leakbpf guest: passed";

const INIT: &str = "#!/busybox sh
/busybox mkdir /host
for module in /modules/*.ko /modules/*.ko; do
    case $module in *brd.ko) options='rd_nr=1 rd_size=65536' ;; *) options= ;; esac
    /busybox insmod $module $options 2>/null
done
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
/busybox mount -t tmpfs tmpfs /host/run
/busybox cp /script /host/run/script
exec /busybox switch_root /host /bin/sh /run/script
";

const PREPARE: &str = "mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts /dev/shm /run/tmp
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
busybox ip link set lo up
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run/tmp SLOW_MACHINE=1
echo \"Linux $(uname -r)\"
";

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_enum, default_value = "6.1")]
    kernel: Version,
    /// Run this shell command in place of the tests
    #[arg(long, conflicts_with = "filters")]
    run: Option<String>,
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let suites = test::build(sh)?;
    match &options.run {
        Some(script) => boot(sh, options.kernel, script),
        None => test(sh, &suites, &[(options.kernel, options.filters.iter().map(String::as_str).collect())]),
    }
}

pub fn quoted(text: impl AsRef<Path>) -> String {
    format!("'{}'", text.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

/// Runs each kernel's tests, or all if none is named. A guest takes one core, so they run side by side.
pub fn test(sh: &Shell, suites: &Suites, runs: &[(Version, Vec<&str>)]) -> Result<()> {
    runs.iter().try_for_each(|(version, _)| prepare(sh, *version).map(drop))?;
    std::thread::scope(|scope| {
        let guests: Vec<_> = runs
            .iter()
            .map(|(version, filters)| scope.spawn(|| test_one(&Shell::new()?, suites, *version, filters)))
            .collect();
        guests.into_iter().try_for_each(|guest| guest.join().expect("a guest's thread does not panic"))
    })
}

fn prepare(sh: &Shell, version: Version) -> Result<Kernel> {
    setup::debian_packages(sh, &["qemu-system-x86", "busybox-static", "cpio"])?;
    kernels::fetch(sh, version)
}

fn test_one(sh: &Shell, suites: &Suites, version: Version, filters: &[&str]) -> Result<()> {
    let skipped =
        HOST_ONLY.iter().filter(|name| !filters.contains(name)).map(|name| format!("--skip {name}"));
    let arguments: Vec<String> = skipped.chain(filters.iter().map(quoted)).collect();
    let variables = test::variables()?.map(quoted).join(" ");
    let run = |suite| {
        format!("env {variables} {} --color never --test-threads 1 {}", quoted(suite), arguments.join(" "))
    };
    boot(sh, version, &format!("{}; first=$?; {} && [ $first = 0 ]", run(&suites.e2e), run(&suites.guest)))
}

/// Runs a shell script as root in a new guest, and fails if the script does.
pub fn boot(sh: &Shell, version: Version, script: &str) -> Result<()> {
    let kernel = prepare(sh, version)?;
    let work = tempfile::tempdir()?;
    let script = format!(
        "{PREPARE}cd {}\n({script}) && echo '{PASSED}'\nbusybox poweroff -f\n",
        quoted(setup::workspace())
    );
    let initramfs = work.path().join("initramfs");
    sh.write_file(&initramfs, pack_initramfs(sh, &work.path().join("root"), &kernel, &script)?)?;

    let mut qemu = Command::new("timeout")
        .args([
            TIME_LIMIT,
            "qemu-system-x86_64",
            "-accel",
            // With a thread for each CPU, QEMU 7 can keep running kernel code that the other CPU has patched.
            "tcg,thread=single",
            "-cpu",
            "max",
            "-smp",
            "2",
            "-m",
            "2048",
        ])
        // Each CPU is a NUMA node.
        .args((0..2).flat_map(|node| {
            let memory = format!("memory-backend-ram,id=memory{node},size=1G");
            ["-object".into(), memory, "-numa".into(), format!("node,cpus={node},memdev=memory{node}")]
        }))
        .args(["-nic", "none", "-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"])
        .args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"])
        .args([
            "-append",
            "console=ttyS0 loglevel=1 panic=-1 softlockup_panic=1 mitigations=off numa_balancing=disable leakbpf.guest=1",
        ])
        .args([Path::new("-kernel"), &kernel.image, Path::new("-initrd"), &initramfs])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut has_passed = false;
    for line in BufReader::new(qemu.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        has_passed |= line == PASSED;
        println!("[{}] {line}", version.source().0);
    }
    qemu.wait()?;
    ensure!(has_passed, "the run on Linux {} failed", version.source().0);
    Ok(())
}

fn pack_initramfs(sh: &Shell, root: &Path, kernel: &Kernel, script: &str) -> Result<Vec<u8>> {
    let _inside = sh.push_dir(sh.create_dir(root)?);
    sh.write_file("init", INIT)?;
    sh.write_file("script", script)?;
    let modules = &kernel.modules;
    cmd!(sh, "cp -r /bin/busybox {modules} .").quiet().run()?;
    cmd!(sh, "chmod +x init").quiet().run()?;
    let files = cmd!(sh, "find .").quiet().read()?;
    Ok(cmd!(sh, "cpio --create --format newc --quiet").stdin(files).quiet().output()?.stdout)
}
