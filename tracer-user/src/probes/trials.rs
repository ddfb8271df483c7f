//! Tries the parts of loading one by one, to tell which of them a machine refuses.

use anyhow::Result;

use super::keeper::Keeper;
use super::{Loaded, offsets, refusal, sys};

#[derive(Default)]
pub struct Trials {
    pub syscall_ns: f64,
    /// Missing if no uprobe can be attached.
    pub hit_ns: Option<u32>,
    pub has_multi: bool,
}

pub fn try_kernel_types() -> Result<()> {
    offsets::read().map(drop)
}

pub fn try_ring() -> Result<()> {
    sys::create_ring().map(drop).map_err(|error| refusal("eBPF ring buffers", &error))
}

pub fn try_probes() -> Result<Trials> {
    let (mut loaded, _streams) = Loaded::load(true)?;
    Ok(Trials {
        syscall_ns: loaded.prices.syscall_ns,
        hit_ns: loaded.own_probe.is_some().then_some(loaded.prices.hit_ns as u32),
        has_multi: loaded.keeper.as_mut().map_or(Ok(false), Keeper::has_multi)?,
    })
}
