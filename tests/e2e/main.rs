//! End-to-end tests: the real binary and the real probes, on workloads with known answers. They need root.

mod allocators;
mod audit;
mod backtraces;
mod browser;
mod budget;
mod cluster;
mod corpus;
mod diff;
mod doctor;
mod errors;
mod exact_bytes;
mod filters;
mod glibc;
mod install;
mod jobs;
mod keeper;
mod lifecycle;
mod limits;
mod marking;
mod names;
mod outputs;
mod peers;
mod recordings;
mod residency;
mod stacks;
mod stories;
#[path = "../support/mod.rs"]
mod support;
mod target_safety;
mod top;
mod tracer_safety;
mod untrusted;

/// `cargo xtask` runs this first, without root, and before it starts a guest.
#[test]
fn the_workloads_build() {
    assert!(support::Workload::ALL.iter().all(|workload| workload.path().exists()));
}
