//! Tests that change the machine: cgroup limits, OOM kills, swap and FUSE. They run only in the guests of
//! `cargo xtask vm`.

mod fuse;
#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::*;

fn require_guest() {
    let is_guest = fs::read_to_string("/proc/cmdline").is_ok_and(|line| line.contains("leakbpf.guest"));
    assert!(is_guest, "this test changes the machine and cannot run here; run `cargo xtask vm`");
}

/// A group with no limit of its own, inside one that has `limit`.
fn limited_group(name: &str, limit: u64) -> PathBuf {
    require_guest();
    let root = Path::new("/sys/fs/cgroup");
    let (job, step) = (root.join(name), root.join(name).join("step"));
    fs::write(root.join("cgroup.subtree_control"), "+memory").unwrap();
    fs::create_dir_all(&step).unwrap();
    for (file, value) in
        [("cgroup.subtree_control", "+memory"), ("memory.max", &limit.to_string()), ("memory.swap.max", "0")]
    {
        fs::write(job.join(file), value).unwrap();
    }
    step
}

fn start_in(group: &Path, command: &mut Command) -> Target {
    let target = Target::start(command);
    fs::write(group.join("cgroup.procs"), target.pid().to_string()).unwrap();
    target
}

#[test]
fn a_process_that_runs_into_its_limit_leaves_a_report_and_a_recording_with_the_guilty_line() {
    let folder = tempfile::tempdir().unwrap();
    let [recording, text] =
        ["job", "report.txt"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    let mut target = start_in(&limited_group("job_81", 64 * MIB), Workload::Hog.command().arg("leak"));
    let tracer = Tracer::attach(&[&target], &["--mode", "exact", "--record", &recording, "-o", &text]);
    target.go();
    let live = Report::of_success(&tracer.wait());
    let replayed =
        Report::of_success(&leakbpf().args(["report", "--format", "json", &recording]).output().unwrap());
    let line = line_of("hog.c", "guilty");
    for process in [live.process(), replayed.process()] {
        assert_eq!(
            (process.ended.as_deref(), process.verdict.as_str()),
            (Some("oom_kill"), "leak"),
            "{}",
            process.reason
        );
        let frame = &process.sites[0].stack[0];
        assert_eq!((frame.function.as_str(), frame.line), ("guilty", Some(line)));
        assert_near("the guilty line's share", process.sites[0].resident_bytes, 62 * MIB, 6 * MIB);
        let cgroup = &process.rest["cgroup"];
        assert!(
            cgroup["path"] == "/job_81/step"
                && cgroup["limit_path"] == "/job_81"
                && cgroup["limit_bytes"] == 64 * MIB,
            "{cgroup}"
        );
    }
    let text = fs::read_to_string(text).unwrap();
    eprintln!("{text}");
    assert!(
        text.contains("killed for lack of memory, under a limit of 64 MiB")
            && text.contains(&format!("1. hog.c:{line} in guilty"))
    );
}

#[test]
fn a_victim_whose_main_thread_has_ended_is_known_as_one() {
    let group = limited_group("job_85", 32 * MIB);
    // A process is moved by its main thread, so it must enter the group before that ends.
    let mut command = Command::new("sh");
    command.args(["-c", r#"echo $$ >"$0" && exec "$1" grows"#]).arg(group.join("cgroup.procs"));
    let mut target = Target::start(command.arg(Workload::Leaderless.path()));
    let tracer = Tracer::attach(&[&target], &["--mode", "exact"]);
    target.go();
    assert_eq!(Report::of_success(&tracer.wait()).process().ended.as_deref(), Some("oom_kill"));
}

#[test]
fn files_left_in_tmpfs_are_charged_to_the_job_and_bring_its_limit_closer() {
    let shm = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut command = Workload::CorpusMappings.command();
    let mut target =
        start_in(&limited_group("job_82", 256 * MIB), command.arg("shm_files").env("SHM_DIR", shm.path()));
    let tracer = Tracer::attach(&[&target], &[]);
    target.go();
    let bytes = target.wait_until_done()["shm_files"];
    let report = tracer.stop();
    let process = report.process();
    assert_eq!(process.verdict, "leak", "{}", process.reason);
    assert_near("tmpfs", process.rest["cgroup"]["unmapped_shmem_bytes"].as_u64().unwrap(), bytes, bytes / 20);
    let room = process.rest["seconds_to_limit"].as_f64().unwrap()
        * process.rest["growth_bytes_per_s"].as_f64().unwrap();
    assert_near("the room under the limit", room as u64, 256 * MIB - bytes, 4 * MIB);
}

#[test]
fn memory_high_comes_before_the_limit_and_is_no_kill() {
    let (group, folder) = (limited_group("job_86", 1024 * MIB), tempfile::tempdir().unwrap());
    fs::write(group.join("memory.high"), (256 * MIB).to_string()).unwrap();
    let (text, mut crowd) = (folder.path().join("report.txt"), Crowd(Vec::new()));
    crowd.add(group.to_str().unwrap(), Workload::Drip.command().arg("leak"));
    let mut tracer = leakbpf();
    tracer.args(["--format", "json", "-d", "12", "--pid", &crowd.0[0].id().to_string(), "-o"]).arg(&text);
    let report = Report::of_success(&tracer.output().unwrap());
    let process = report.process();
    let limits = &process.rest["limits"];
    let room = process.rest["seconds_to_limit"].as_f64().unwrap()
        * process.rest["growth_bytes_per_s"].as_f64().unwrap();
    assert_near(
        "the room",
        room as u64,
        256 * MIB - process.rest["cgroup"]["usage_bytes"].as_u64().unwrap(),
        4 * MIB,
    );
    assert_eq!([&limits[0]["kind"], &limits[1]["kind"]], ["cgroup_high", "cgroup"], "{limits}");
    let text = fs::read_to_string(text).unwrap();
    assert!(
        text.contains("its 256 MiB memory.high in about") && text.contains("throttled, not killed"),
        "{text}"
    );
}

#[test]
fn swapped_pages_stay_retained_and_are_no_longer_resident() {
    require_guest();
    for program in ["mkswap", "swapon"] {
        assert!(Command::new("busybox").args([program, "/dev/ram0"]).status().unwrap().success());
    }
    let report = trace(Workload::Hog.command().arg("swap"), &[]);
    let process = report.process();
    let site = process.sites_through("half_swapped").find(|site| site.kind == "mapping").unwrap();
    assert_eq!(site.retained_bytes, 16 * MIB);
    assert_near("resident", site.resident_bytes, 8 * MIB, MIB / 4);
    assert_near("swapped", site.rest["swapped_bytes"].as_u64().unwrap(), 8 * MIB, MIB / 4);
    assert_near(
        "swap growth",
        process.rest["outside_rss"]["swap_growth_bytes"].as_u64().unwrap(),
        8 * MIB,
        MIB / 4,
    );
}

#[test]
fn a_leak_of_hugetlb_pages_is_one_though_the_rss_is_flat() {
    require_guest();
    fs::write("/proc/sys/vm/nr_hugepages", "50").unwrap();
    let report = trace(Workload::Hog.command().arg("hugetlb"), &["--mode", "pages"]);
    fs::write("/proc/sys/vm/nr_hugepages", "0").unwrap();
    let process = report.process();
    assert_eq!((process.verdict.as_str(), process.resident("from_the_pool")), ("leak", 100 * MIB));
    assert!(process.growth["unexplained_bytes"].abs() < MIB as i64);
    assert!(process.rest["notes"].to_string().contains("100 MiB of its memory is hugetlb pages"));
}

#[test]
fn arenas_on_hugetlb_pages_are_read() {
    require_guest();
    fs::write("/proc/sys/vm/nr_hugepages", "100").unwrap();
    let report =
        check_arenas(Workload::Arenas.command().env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=2"), 2 * MIB);
    fs::write("/proc/sys/vm/nr_hugepages", "0").unwrap();
    assert!(report.process().rest["notes"].to_string().contains("hugetlb pages"));
}

#[test]
fn the_faults_of_numa_balancing_are_no_first_touches() {
    require_guest();
    let hint_faults = || {
        let counters = fs::read_to_string("/proc/vmstat").unwrap();
        counters.lines().find_map(|line| line.strip_prefix("numa_hint_faults ")?.parse::<u64>().ok()).unwrap()
    };
    let before = hint_faults();
    fs::write("/proc/sys/kernel/numa_balancing", "1").unwrap();
    let report = trace(Workload::Refaults.command().arg("numa"), &["--mode", "exact"]);
    fs::write("/proc/sys/kernel/numa_balancing", "0").unwrap();
    assert!(hint_faults() - before > 16 * MIB / PAGE, "only {} hint faults", hint_faults() - before);
    for function in ["first_touches", "writes_again"] {
        assert_near(function, report.process().resident(function), report.expected[function], MIB / 2);
    }
}

/// As Apptainer mounts an image. Older kernels then show its files with other inode numbers in `maps` than in `stat`.
#[test]
fn a_program_on_an_overlay_of_two_file_systems_is_traced() {
    require_guest();
    let folder = tempfile::tempdir().unwrap();
    let script = r#"mkdir low high root && mount -t tmpfs none low && mount -t tmpfs none high && mkdir high/files high/work &&
        cp /lib/x86_64-linux-gnu/libc.so.6 "$0" low &&
        mount -t overlay -o xino=on,lowerdir=low,upperdir=high/files,workdir=high/work none root &&
        LD_LIBRARY_PATH=root exec root/simple"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(Workload::Simple.path()).current_dir(&folder);
    let report = trace(&mut command, &["--mode", "exact"]);
    assert_eq!(report.process().retained("heap", "kept"), (100_000, 100));
    assert!(report.process().rest["free_heap"]["arena_bytes"][0].is_u64(), "its arenas are read");
}

/// A container shows no kernel threads, and a guest always does.
#[test]
fn a_kernel_thread_is_refused() {
    require_guest();
    let output = leakbpf().args(["--pid", "2"]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && said.lines().count() == 1 && said.contains("kernel thread"),
        "{said}"
    );
}

#[test]
fn a_python_line_is_named_after_the_kill() {
    let script = "import sys, time\nprint('ready', flush=True); input(); kept = []\nwhile True:\n    kept.append(b'x' * 500_000); time.sleep(0.05)";
    let mut target =
        start_in(&limited_group("job_83", 64 * MIB), Command::new("/usr/bin/python3").args(["-c", script]));
    let tracer = Tracer::attach(&[&target], &[]);
    target.go();
    let report = Report::of_success(&tracer.wait());
    let (process, frame) = (report.process(), &report.process().rest["findings"][0]["frame"]);
    assert_eq!(process.ended.as_deref(), Some("oom_kill"));
    assert!(frame["function"] == "<module>" && frame["line"] == 4, "{frame}");
}

/// Ends its processes when the test does.
struct Crowd(Vec<std::process::Child>);

impl Crowd {
    fn add(&mut self, group: &str, command: &mut Command) {
        require_guest();
        let group = Path::new("/sys/fs/cgroup").join(group);
        fs::create_dir_all(&group).unwrap();
        self.0.push(command.spawn().unwrap());
        fs::write(group.join("cgroup.procs"), self.0.last().unwrap().id().to_string()).unwrap();
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill().and_then(|()| child.wait()));
    }
}

#[test]
fn an_audit_puts_one_leak_first_among_200_and_labels_come_from_cgroups() {
    let (mut crowd, container) = (Crowd(Vec::new()), "0123456789abcdef".repeat(4));
    let groups = [
        &format!("system.slice/docker-{container}.scope"),
        "system.slice/slurmstepd.scope/job_90/step_3/user",
    ];
    (0..197).for_each(|_| crowd.add("quiet.service", Command::new("busybox").args(["sleep", "3000"])));
    groups.iter().for_each(|group| crowd.add(group, Workload::Drip.command().arg("steady")));
    crowd.add(groups[1], Workload::Drip.command().arg("leak"));
    let audit = |options: &[&str]| {
        Report::of_success(&leakbpf().args(["--format", "json"]).args(options).output().unwrap())
    };
    let pids = |report: &Report| report.processes.iter().map(|process| process.pid).collect::<Vec<_>>();

    let report = audit(&["--all", "-d", "25"]);
    let first = &report.processes[0];
    assert_eq!(
        (first.pid, &*first.verdict, first.line()),
        (crowd.0[199].id(), "leak", Some(line_of("drip.c", "drip"))),
        "{}",
        first.reason
    );
    assert_eq!([&first.labels["slurm_job"], &first.labels["slurm_step"]], ["90", "3"]);
    assert!(
        report.processes.len() >= 200
            && report.processes[1..].iter().all(|process| process.verdict == "stable")
    );
    assert_eq!(
        report
            .processes
            .iter()
            .filter(|process| process.labels.get("unit").is_some_and(|unit| unit == "quiet.service"))
            .count(),
        197
    );

    let report = audit(&["--container", &container[..12], "-d", "1"]);
    assert_eq!(
        (pids(&report), &report.processes[0].labels["container"]),
        (vec![crowd.0[197].id()], &container)
    );
    assert_eq!(pids(&audit(&["--cgroup", "/sys/fs/cgroup/system.slice", "-d", "1"])).len(), 3);
}

/// As Slurm 26.05 lays jobs out.
#[test]
fn a_process_with_no_environment_is_found_in_a_job_whose_cgroup_goes_by_its_unique_id() {
    let (mut crowd, folder) = (Crowd(Vec::new()), tempfile::tempdir().unwrap());
    let step = |job: &str, part: &str| format!("slurm.slice/slurmstepd.scope/{job}/step_0/{part}");
    let (with_daemon, with_sibling) = ("s5K1KKYAYG5D00", "s5K1KKYAYG5D01");
    let task = |variables: &[(&str, &str)]| {
        let mut command = Workload::Drip.command();
        command.arg("steady").env_clear().envs(variables.iter().copied());
        command
    };
    crowd.add(&step(with_daemon, "user/task_0"), &mut task(&[]));
    crowd.add(&step(with_daemon, "user/task_1"), &mut task(&[("SLURM_JOB_ID", "92")]));
    let daemon = folder.path().join("slurmstepd");
    std::os::unix::fs::symlink(Workload::Drip.path(), &daemon).unwrap();
    crowd.add(&step(with_daemon, "slurm"), Command::new(daemon).arg0("slurmstepd: [91.0]").arg("steady"));
    crowd.add(&step(with_sibling, "user/task_0"), &mut task(&[]));
    let in_array = [("SLURM_JOB_ID", "92"), ("SLURM_ARRAY_JOB_ID", "89"), ("SLURM_ARRAY_TASK_ID", "3")];
    crowd.add(&step(with_sibling, "user/task_1"), &mut task(&in_array));

    for (job, members) in [("91", 0..3), ("92", 3..5), ("89_3", 3..5), (with_sibling, 3..5)] {
        let options = ["--format", "json", "--mode", "pages", "-d", "1", "--slurm-job", job];
        let report = Report::of_success(&leakbpf().args(options).output().unwrap());
        let mut pids: Vec<u32> = report.processes.iter().map(|process| process.pid).collect();
        pids.sort();
        assert_eq!(pids, crowd.0[members].iter().map(|child| child.id()).collect::<Vec<_>>(), "job {job}");
    }
}

#[test]
fn the_agent_saves_a_report_at_an_oom_kill() {
    let (group, folder) = (limited_group("job_84", 48 * MIB), tempfile::tempdir().unwrap());
    let agent = Tracer::start(leakbpf().args(["agent", "--listen", "0", "--record-dir"]).arg(folder.path()));
    let mut crowd = Crowd(Vec::new());
    crowd.add(group.to_str().unwrap(), Workload::Drip.command().arg("leak"));
    assert!(!crowd.0[0].wait().unwrap().success());
    agent.signal(nix::sys::signal::Signal::SIGTERM);
    assert!(agent.wait().status.success());
    let mut paths = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let saved = paths.find(|path| path.to_string_lossy().ends_with("-oom.json")).unwrap();
    let first = Report::parse(&fs::read(saved).unwrap(), b"").processes.remove(0);
    assert_eq!((first.ended.as_deref(), first.line()), (Some("oom_kill"), Some(line_of("drip.c", "drip"))));
}
