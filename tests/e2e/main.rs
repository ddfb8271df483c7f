//! End-to-end tests: the real binary and the real probes, on workloads with known answers. They need root.

mod allocators;
mod audit;
mod backtraces;
mod budget;
mod cluster;
mod corpus;
mod errors;
mod exact_bytes;
mod lifecycle;
mod outputs;
mod peers;
mod recordings;
mod residency;
mod stacks;
mod stories;
#[path = "../support/mod.rs"]
mod support;

/// `cargo xtask` runs this first, without root, and before it starts a guest.
#[test]
fn the_workloads_build() {
    assert!(support::Workload::ALL.iter().all(|workload| workload.path().exists()));
}
