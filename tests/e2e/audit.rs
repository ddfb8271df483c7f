//! Audits of one node, each in a PID namespace that the test has made, and the merging of their recordings.

use std::fs;

use crate::support::*;

#[test]
fn a_late_leak_in_other_namespaces_is_found_among_quiet_processes_and_by_its_job() {
    let scene = Scene::play("node", &[Workload::Drip], &[]);
    for name in ["all.json", "recorded.json", "job.json"] {
        let report = scene.report(name);
        let first = &report.processes[0];
        assert_eq!(
            (&*first.comm, &*first.verdict, first.line()),
            ("hidden", "leak", Some(line_of("drip.c", "drip"))),
            "{name}"
        );
        assert_eq!(
            [&first.host, &first.labels["slurm_job"], &first.labels["rank"], &first.labels["user"]],
            ["node7", "81", "1", "root"]
        );
        assert!(report.leaking().iter().all(|process| process.comm != "drip" && process.comm != "sleep"));
        assert!(!scene.text(name).contains("hunter2"));
    }
    let all = scene.report("all.json");
    let sleepers: Vec<_> = all
        .processes
        .iter()
        .filter(|process| process.comm == "sleep" && process.verdict == "stable")
        .collect();
    assert!(sleepers.len() == 40 && sleepers.iter().all(|process| process.rest["traced"] == false));
    assert!(all.processes.len() < 60, "only this namespace is seen");
    assert!(scene.report("job.json").processes.iter().all(|process| process.labels["slurm_job"] == "81"));
    let text = scene.text("all.txt");
    assert!(
        text.lines().next().unwrap().contains(" among ") && text.contains("Slurm job 81, of root\n  LEAK"),
        "{text}"
    );
}

#[test]
fn an_ordinary_user_gets_the_census_of_their_own_processes() {
    let scene = Scene::play("unprivileged", &[Workload::Drip], &[]);
    let report = scene.report("all.json");
    assert!(report.processes.iter().all(|process| process.labels["user"] == "nobody"));
    let [leaking, steady] = &report.processes[..] else { panic!("{report:#?}") };
    // A kernel that forbids reading the heap leaves its growth unexplained.
    assert!(
        leaking.growth["heap_live_bytes"] + leaking.growth["unexplained_bytes"] > 2 * MIB as i64,
        "{leaking:#?}"
    );
    assert!(leaking.rest["seconds_to_limit"].is_number() && leaking.sites.is_empty());
    assert!(leaking.rest["notes"].to_string().contains("Root would add"));
    assert_eq!(steady.verdict, "stable");
    assert!(scene.text("all.log").contains("needs root"));
}

#[test]
fn damaged_and_missing_nodes_are_listed_and_do_not_stop_the_rest() {
    let folder = tempfile::tempdir().unwrap();
    let record = |host: &str| {
        let mut command = leakbpf();
        command.env("LEAKBPF_HOST", host).arg("--record").arg(folder.path().join("%h.leakbpf"));
        command.args(["--", "timeout", "4"]).arg(Workload::Drip.path()).arg("leak");
        command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()).spawn().unwrap()
    };
    ["n1", "n2"].map(record).iter_mut().for_each(|tracer| _ = tracer.wait().unwrap());
    fs::write(folder.path().join("n3.leakbpf"), "").unwrap();

    let json = folder.path().join("merged.json");
    let output = leakbpf()
        .arg("report")
        .arg(folder.path())
        .args(["--expect", "n[1-2,4]", "-o"])
        .arg(&json)
        .output()
        .unwrap();
    let (report, text) =
        (Report::parse(&fs::read(json).unwrap(), &output.stderr), String::from_utf8_lossy(&output.stdout));
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(
        report.nodes.iter().map(|node| node["status"].as_str().unwrap()).collect::<Vec<_>>(),
        ["ok", "ok", "damaged", "missing"]
    );
    assert_eq!(report.causes[0]["hosts"], serde_json::json!(["n1", "n2"]), "whatever the load addresses");
    assert!(
        text.contains("n3.leakbpf  DAMAGED")
            && text.contains("n4  MISSING")
            && text.contains("in 2 processes on 2 hosts"),
        "{text}"
    );
}

#[test]
fn a_name_can_have_the_pid() {
    let folder = tempfile::tempdir().unwrap();
    let output = leakbpf()
        .current_dir(&folder)
        .args(["-o", "%p-100%%.json", "--", "sh", "-c", "echo $$"])
        .output()
        .unwrap();
    let pid = String::from_utf8_lossy(&output.stdout).lines().next().unwrap().to_owned();
    assert!(folder.path().join(format!("{pid}-100%.json")).exists());
}

#[test]
fn a_group_that_cannot_be_meant_is_refused_with_the_remedy() {
    for (arguments, remedy) in [
        (&["--cgroup", "/no/such/group"][..], "/proc/PID/cgroup"),
        (&["--slurm-job", " "], "squeue"),
        (&["agent", "--listen", "web"], "give a port"),
    ] {
        let output = leakbpf().args(arguments).output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(remedy),
            "{output:?}"
        );
    }
}
