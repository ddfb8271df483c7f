//! The agent under Prometheus, Kubernetes and systemd.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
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
    let public = scene.text("public.txt");
    assert!(public.contains(r#"comm="leaky""#) && !public.contains("drip"), "{public}");
    assert!(scene.text("scraped.json").contains("drip.c:"), "Prometheus sends the token");
    assert_eq!(scene.text("statuses.txt"), "200 404 405 401 ");
    assert!(scene.text("listening.txt").contains("127.0.0.1:9477"));
    let heap = Command::new("gzip").arg("-dc").arg(scene.path("heap.pb.gz")).output().unwrap().stdout;
    assert!(String::from_utf8_lossy(&heap).contains("drip.c"));

    let kept = scene.report("kept.json");
    assert!(kept.nodes.len() >= 2 && kept.nodes.iter().all(|node| node["status"] != "unfinished"));
    assert_eq!(kept.processes.iter().filter(|process| process.comm == "leaky").count(), 1);
}

#[test]
fn stacks_need_a_token_that_only_root_can_read() {
    let scene = Scene::play("token", &[], &[]);
    // The health, the metrics, the stacks and no route: without a token, with a wrong one, and with the named one.
    assert_eq!(
        scene.text("statuses.txt").lines().map(str::trim).collect::<Vec<_>>(),
        [
            "loopback: 200 200 401 404 | 200 401 401 401 | 200 200 200 404",
            "everywhere: 200 401 401 401 | 200 401 401 401 | 200 200 200 404",
            "own: 200 401 401 401 | 200 401 401 401 | 200 200 200 404",
            "replaced: 200 401 401 401 | 200 401 401 401 | 200 401 401 401",
        ]
    );
    assert!(!scene.text("said.txt").contains(scene.text("kept/agent-token").trim()));
    assert_eq!(scene.path("kept/agent-token").metadata().unwrap().uid(), 0, "it is root's under sudo too");
    let files = scene.path("kept").read_dir().unwrap().map(|entry| entry.unwrap().metadata().unwrap());
    assert_eq!(
        files.map(|about| about.mode() & 0o777).collect::<Vec<_>>(),
        [0o600; 4],
        "with three recordings"
    );

    let refusals = scene.text("refusals.txt");
    let remedies = [
        "chmod 600 readable",
        "it is empty; write a token",
        "chown root strangers",
        "another user's symbolic link",
        "is a directory",
        "create its folder",
    ];
    assert_eq!(refusals.matches("status 1\n").count(), remedies.len(), "{refusals}");
    assert!(remedies.iter().all(|remedy| refusals.contains(remedy)), "{refusals}");
}

#[test]
fn a_kubernetes_api_server_accepts_the_daemon_set() {
    let Some(programs) = runtime("kubernetes/bin") else { return };
    let scene = Scene::play("kubernetes", &[], &[("KUBERNETES", &programs)]);
    let pod = &scene.json("daemonset.json")["spec"]["template"]["spec"];
    assert_eq!(pod["hostPID"], true);

    // The agent is given the secret that the manifest says to make, with a mode that it accepts.
    let (secret, volume, agent) = (scene.json("secret.json"), &pod["volumes"][0], &pod["containers"][0]);
    assert_eq!(volume["secret"]["secretName"], secret["metadata"]["name"]);
    assert_eq!(volume["secret"]["defaultMode"], 0o400);
    let mount =
        agent["volumeMounts"].as_array().unwrap().iter().find(|mount| mount["name"] == volume["name"]);
    let key = secret["data"].as_object().unwrap().keys().next().unwrap();
    let path = format!("{}/{key}", mount.unwrap()["mountPath"].as_str().unwrap());
    assert!(agent["args"].as_array().unwrap().ends_with(&["--token-file".into(), path.into()]), "{agent}");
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
