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

/// Enough to show that every probe loads and works.
pub const SMOKE_TESTS: [&str; 7] = [
    "the_systems_stripped_python",
    "jemalloc::operators",
    "every_entry_point_of_glibc",
    "many_threads_at_once",
    "awkward_stacks",
    "every_way_of_becoming",
    "runs_into_its_limit",
];
/// What depends most on the kernel.
pub const CORE_TESTS: [&str; 8] = [
    "exact_bytes::",
    "residency::",
    "lifecycle::",
    "its_limit",
    "swapped_pages",
    "a_kernel_thread",
    "an_audit_puts",
    "the_agent_saves",
];
/// They need a machine that keeps time, or add nothing that depends on the kernel.
const HOST_ONLY: [&str; 14] = [
    "audit::",
    "cluster::",
    "stories::",
    "backtraces::j",
    "backtraces::node",
    "a_sampled_leak",
    "go_is_traced",
    "budget::",
    "corpus::",
    "peers::",
    "recordings::",
    "outputs::interim",
    "every_way_of_stopping",
    "the_workloads_build",
];
const TIME_LIMIT: &str = "25m";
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
        None => {
            test(sh, &suites, options.kernel, &options.filters.iter().map(String::as_str).collect::<Vec<_>>())
        }
    }
}

pub fn quoted(text: impl AsRef<Path>) -> String {
    format!("'{}'", text.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

pub fn test(sh: &Shell, suites: &Suites, version: Version, filters: &[&str]) -> Result<()> {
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
    setup::debian_packages(sh, &["qemu-system-x86", "busybox-static", "cpio"])?;
    let kernel = kernels::fetch(sh, version)?;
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
        .args(["-nic", "none", "-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"])
        .args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"])
        .args([
            "-append",
            "console=ttyS0 loglevel=1 panic=-1 softlockup_panic=1 mitigations=off leakbpf.guest=1",
        ])
        .args([Path::new("-kernel"), &kernel.image, Path::new("-initrd"), &initramfs])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut has_passed = false;
    for line in BufReader::new(qemu.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        has_passed |= line == PASSED;
        println!("{line}");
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
