//! The Slurm scripts.

use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, SystemTime};

use crate::support::*;

#[test]
fn an_mpi_job_on_two_slurm_nodes() {
    let scene = Scene::play("slurm", &[Workload::Datatypes], &[]);
    let line = line_of("stories/datatypes.c", "vector");

    let (one, text) = (scene.report("one.json"), scene.text("one.txt"));
    println!("{text}");
    let [rank] = one.leaking()[..] else { panic!("{text}") };
    assert_eq!(
        [&rank.labels["slurm_job"], &rank.labels["rank"], &rank.host],
        [scene.text("job.txt").trim(), "2", "node2"]
    );
    assert_eq!((rank.line(), &rank.rest["outlier"]), (Some(line), &true.into()));
    assert!(
        text.contains("rank 2 on node2), OUTLIER")
            && text.contains(&format!("datatypes.c:{line} in exchange"))
    );

    let by_owner = &scene.report("owner.json").processes[0];
    assert!(by_owner.labels["rank"] == "2" && by_owner.rest["seconds_to_limit"].is_number(), "{by_owner:#?}");

    println!("{}", scene.text("every.txt"));
    for name in ["every.json", "prolog.json"] {
        let every = scene.report(name);
        let at_line: Vec<_> = every.causes.iter().filter(|cause| cause["frame"]["line"] == line).collect();
        assert!(
            matches!(at_line[..], [only] if only["processes"].as_array().unwrap().len() == 4),
            "{name}: {:#?}",
            every.causes
        );
        assert_eq!(
            (&every.causes[0]["frame"]["line"], &every.causes[0]["hosts"]),
            (&line.into(), &serde_json::json!(["node1", "node2"]))
        );
    }
}

#[test]
fn a_job_is_cancelled_by_polling_about_when_the_report_says() {
    let scene = Scene::play("slurm_polling", &[Workload::Drip], &[]);
    let report = scene.report("report.json");
    let first = &report.processes[0];
    let (foreseen, limit) = (first.rest["seconds_to_limit"].as_f64().unwrap(), &first.rest["limits"][0]);
    let lasted: f64 = scene.text("lasted.txt").trim().parse().unwrap();
    assert!(
        (0.5..2.0).contains(&(foreseen / lasted)),
        "{foreseen} s were foreseen, and it lasted {lasted} s"
    );
    assert!(limit["kind"] == "slurm_job" && limit["limit_bytes"] == 120 * MIB, "{limit}");
    assert!(scene.text("job.log").to_lowercase().contains("exceeded"), "{}", scene.text("job.log"));
}

#[test]
fn a_rank_is_the_innermost_launchers() {
    let report = Scene::play("slurm_ranks", &[], &[]).report("report.json");
    let ranks = |program: &str| {
        let processes = report.processes.iter().filter(|process| process.comm == program);
        let mut ranks: Vec<&str> = processes.map(|process| &*process.labels["rank"]).collect();
        ranks.sort();
        ranks.join(" ")
    };
    assert_eq!(["worker", "stray", "inner"].map(ranks), ["0 1 2 3", "0 1", "0 1"]);
}

#[test]
fn with_no_epilog_a_tracer_outlasts_a_gap_between_steps_and_ends_with_its_job() {
    let scene = Scene::play("slurm_no_epilog", &[Workload::Drip], &[]);
    let report = scene.report("report.json");
    assert!(report.nodes.iter().all(|node| node["status"] == "ok"), "{:?}", report.nodes);
    let mut steps: Vec<_> = (report.processes.iter().filter(|process| process.comm == "drip"))
        .map(|process| (&*process.host, &*process.labels["slurm_step"]))
        .collect();
    steps.sort();
    assert_eq!(steps, [("node2", "0"), ("node2", "1")]);
    assert_eq!(scene.text("folders.txt"), scene.text("jobs.txt"), "only these jobs have recordings");
    assert_eq!(scene.text("pids.txt"), "");
}

#[test]
fn pruning_removes_only_this_hosts_old_recordings() {
    let folder = tempfile::tempdir().unwrap();
    let mut recording = fs::read(crate::recordings::version_1()).unwrap();
    recording.resize(400 << 10, 0);
    let files = [
        ("1/n1.leakbpf", &recording[..], 40, false),
        ("2/n1.leakbpf", &recording, 3, false),
        ("2/n2.leakbpf", &recording, 40, true),
        ("2/kept.leakbpf", &recording, 40, true),
        ("3/n1.leakbpf", &recording, 2, true),
        ("4/n1.leakbpf", &recording, 0, true),
        ("5/n1.leakbpf", b"someone's notes", 40, true),
        ("kept/n1.leakbpf", &recording, 40, true),
    ];
    for (name, bytes, days, _) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        File::open(path)
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_secs(days * 86_400))
            .unwrap();
    }
    std::os::unix::fs::symlink("kept", folder.path().join("6")).unwrap();
    let prune = |options: &[&str]| {
        let output = leakbpf()
            .env("LEAKBPF_HOST", "n1")
            .arg("prune")
            .arg(folder.path())
            .args(options)
            .output()
            .unwrap();
        assert!(output.status.success() && said(&output).contains("removed 1 recording"), "{output:?}");
    };
    prune(&[]);
    assert!(!folder.path().join("1").exists());
    prune(&["--max-disk", "1MiB"]);
    assert_eq!(
        files.map(|(name, ..)| (name, folder.path().join(name).exists())),
        files.map(|(name, .., stays)| (name, stays))
    );
    crate::errors::assert_fails(leakbpf().args(["prune", "/no/such/folder"]), &["no such file", "prolog"]);
}

#[test]
fn the_prolog_and_the_epilog_exit_with_0_with_nothing_to_go_on() {
    for script in ["slurm/prolog", "slurm/epilog"] {
        let output = Command::new(deploy().join(script)).env_clear().output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}
