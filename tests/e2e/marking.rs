//! What the marking of a collected heap takes for alive.

use std::process::Command;

use serde_json::Value;

use crate::support::*;

const KEPT: u64 = 8 * MIB;

/// Waits until the heap has grown by `KEPT` in each of the `kept` types, and gives the types that have grown.
fn growing_types(command: &mut Command, kept: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    let mut target = Target::start(command);
    let tracer =
        Tracer::attach(&[&target], &["--mode", "pages", "--interval", "1", "-o", path.to_str().unwrap()]);
    let types = || {
        let report: Value =
            serde_json::from_slice(&std::fs::read(&path).unwrap_or_default()).unwrap_or_default();
        let heap = &report["processes"][0]["managed_heap"];
        heap["growing_types"].as_array().cloned().ok_or(heap.to_string())
    };
    eventually(types);
    target.go();
    target.wait_until_done();
    let grown = eventually(|| {
        let types = types()?;
        let is_kept = |found: &Value| {
            found["growth_bytes"].as_u64().is_some_and(|bytes| bytes.abs_diff(KEPT) < MIB / 4)
        };
        let has_all =
            kept.iter().all(|name| types.iter().any(|found| found["name"] == *name && is_kept(found)));
        let text = Value::from(types).to_string();
        if has_all { Ok(text) } else { Err(text) }
    });
    tracer.signal(nix::sys::signal::Signal::SIGINT);
    assert!(tracer.wait().status.success());
    grown
}

#[test]
fn parked_virtual_threads_and_loaders_in_use_keep_objects_and_dropped_loaders_do_not() {
    for pointers in ["-XX:+UseCompressedClassPointers", "-XX:-UseCompressedClassPointers"] {
        let options = ["-Xms512m", "-Xmn256m", pointers];
        let Some((mut command, _classes)) = java(21, "holdings/Holdings.java", &options) else { return };
        let grown = growing_types(&mut command, &["float[]", "double[]"]);
        assert!(!grown.contains("char[]"), "{grown}");
    }
}

#[test]
fn a_julia_vector_keeps_the_room_that_it_was_cut_back_from() {
    let Some(julia) = runtime("julia-1.8/bin/julia") else { return };
    let mut command = Command::new(julia);
    command.arg("--startup-file=no").arg(sources().join("holdings/holdings.jl"));
    assert!(growing_types(&mut command, &["Array{Int16}"]).contains("Int16"));
}
