//! The time to limits that no cgroup sets. Those of cgroups are tested in guests.

use crate::support::*;

#[test]
fn the_time_left_is_to_the_address_space_limit_or_to_slurms() {
    let scene = Scene::play("limits", &[Workload::Drip], &[]);
    let first_limit = |name: &str, kind: &str, mebibytes: u64, words: &str| {
        let (report, text) = (scene.report(&format!("{name}.json")), scene.text(&format!("{name}.txt")));
        println!("{text}");
        assert!(text.lines().next().unwrap().contains(words), "{text}");
        let process = report.process();
        let limit = &process.rest["limits"][0];
        assert!(limit["kind"] == kind && limit["limit_bytes"] == mebibytes * MIB, "{limit}");
        let [used, rate] = ["used_bytes", "growth_bytes_per_s"].map(|name| limit[name].as_u64().unwrap());
        let room = process.rest["seconds_to_limit"].as_f64().unwrap() * rate as f64;
        assert_near("the room", room as u64, mebibytes * MIB - used, 4 * MIB);
        (process.verdict.clone(), used - process.rss_end_bytes as u64, rate)
    };

    let (verdict, ..) = first_limit("leak", "address_space", 256, "its 256 MiB address-space limit");
    assert_eq!(verdict, "leak");
    let (verdict, _, rate) = first_limit("untouched", "address_space", 2048, "allocations then fail");
    assert!(verdict == "stable" && (5 * MIB..11 * MIB).contains(&rate), "{verdict}, {rate}");
    assert!(scene.text("untouched.txt").contains("counts against its address-space limit"));
    let (_, by_others, _) = first_limit("job", "slurm_job", 400, "its job reaches its 400 MiB Slurm limit");
    assert_near("the job's other processes", by_others, 107 * MIB, 7 * MIB);
    assert!(!scene.report("unenforced.json").process().rest["limits"].to_string().contains("slurm"));
}
