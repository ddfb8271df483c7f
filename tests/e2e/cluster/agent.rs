//! The agent under Prometheus, Kubernetes and systemd.

use std::collections::BTreeSet;
use std::process::Command;

use crate::support::*;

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
