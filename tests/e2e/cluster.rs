//! The files in deploy/, on the real engines.

use std::collections::BTreeSet;
use std::process::Command;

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
fn prometheus_scrapes_the_agent_and_alerts_on_the_leak_alone() {
    let scene = Scene::play("agent", &[Workload::Drip], &[]);
    let alerts = scene.json("alerts.json");
    let alerts = alerts["data"]["alerts"].as_array().unwrap();
    let leaks = alerts
        .iter()
        .filter(|alert| alert["labels"]["alertname"] == "MemoryLeak" && alert["state"] == "firing");
    let names: BTreeSet<_> = leaks.filter_map(|alert| alert["labels"]["comm"].as_str()).collect();
    assert!(names.contains("leaky"), "the alert lasts through a new period: {alerts:#?}");
    assert!(alerts.iter().all(|alert| alert["labels"]["comm"] != "control"));
    let verdicts = scene.text("verdicts.txt");
    let lapse = verdicts.lines().find(|line| !line.contains(r#"verdict="leak""#));
    assert!(!verdicts.is_empty() && lapse.is_none(), "{lapse:?}");

    let metrics = scene.text("metrics.txt");
    assert!(
        metrics.contains(&format!(r#"location="drip.c:{} in drip""#, line_of("drip.c", "drip"))),
        "{metrics}"
    );
    assert!(
        metrics
            .lines()
            .any(|line| line.contains(r#"comm="control""#) && line.contains(r#"verdict="stable""#)),
        "{metrics}"
    );
    assert_eq!(scene.text("statuses.txt"), "200 404 405 ");
    assert!(scene.text("listening.txt").contains("127.0.0.1:9477"));
    let heap = Command::new("gzip").arg("-dc").arg(scene.path("heap.pb.gz")).output().unwrap().stdout;
    assert!(String::from_utf8_lossy(&heap).contains("drip.c"));

    let kept = scene.report("kept.json");
    assert!(kept.nodes.len() >= 2 && kept.nodes.iter().all(|node| node["status"] != "unfinished"));
    assert_eq!(kept.processes.iter().filter(|process| process.comm == "leaky").count(), 1);
}

#[test]
fn a_kubernetes_api_server_accepts_the_daemon_set() {
    let Some(programs) = runtime("kubernetes/bin") else { return };
    let scene = Scene::play("kubernetes", &[], &[("KUBERNETES", &programs)]);
    assert_eq!(scene.json("daemonset.json")["spec"]["template"]["spec"]["hostPID"], true);
}

#[test]
fn systemd_accepts_the_unit() {
    let output = Command::new("systemd-analyze")
        .arg("verify")
        .arg(deploy().join("systemd/leakbpf.service"))
        .output()
        .unwrap();
    assert!(
        output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("leakbpf"),
        "{output:?}"
    );
}

#[test]
fn the_prolog_and_the_epilog_exit_with_0_with_nothing_to_go_on() {
    for script in ["slurm/prolog", "slurm/epilog"] {
        let output = Command::new(deploy().join(script)).env_clear().output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}
