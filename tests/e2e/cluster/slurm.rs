//! The Slurm scripts.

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
fn the_prolog_and_the_epilog_exit_with_0_with_nothing_to_go_on() {
    for script in ["slurm/prolog", "slurm/epilog"] {
        let output = Command::new(deploy().join(script)).env_clear().output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}
