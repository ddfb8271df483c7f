//! Loads the heap probes for `uprobe_multi` links, which this release of aya lacks. They detach in milliseconds,
//! where perf uprobes take a second.

use std::collections::HashMap;
use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::maps::Map;
use aya_obj::Object;

use super::{OBJECT, sys};
use crate::ids::Pid;

pub struct MultiPrograms(HashMap<&'static str, OwnedFd>);

impl MultiPrograms {
    /// Loads the named programs over the maps that aya has created. It fails if the kernel cannot link them.
    pub fn load(ebpf: &Ebpf, names: impl Iterator<Item = &'static str>) -> Result<Self> {
        let mut object = Object::parse(OBJECT)?;
        let features = aya::features().btf().context("no BTF")?;
        let btf = sys::load_btf(&object.fixup_and_sanitize_btf(features)?.context("no BTF")?.to_bytes())?;

        let definitions = std::mem::take(&mut object.maps);
        let maps = definitions.iter().filter_map(|(name, definition)| {
            let (Map::Array(data)
            | Map::PerCpuArray(data)
            | Map::HashMap(data)
            | Map::LruHashMap(data)
            | Map::RingBuf(data)) = ebpf.map(name)?
            else {
                return None;
            };
            Some((name.as_str(), data.fd().as_fd().as_raw_fd(), definition))
        });
        let text_sections = object.functions.keys().map(|(section, _)| *section).collect();
        object.relocate_maps(maps, &text_sections)?;
        object.relocate_calls(&text_sections)?;

        let mut programs = HashMap::new();
        for name in names {
            let program = object.programs.get(name).with_context(|| format!("no program {name}"))?;
            let function = &object.functions[&program.function_key()];
            let loaded = sys::load_multi_program(function, &program.license, btf.as_fd())?;
            if programs.is_empty() {
                check_support(&loaded)?;
            }
            programs.insert(name, loaded);
        }
        Ok(Self(programs))
    }

    pub fn link(
        &self,
        name: &str,
        file: &Path,
        offsets: &[u64],
        pid: Pid,
        at_return: bool,
    ) -> Result<OwnedFd> {
        let path = CString::new(file.as_os_str().as_bytes())?;
        Ok(sys::link_multi(self.0[name].as_fd(), &path, offsets, pid.0, at_return)?)
    }
}

/// Both attempts name a directory, so neither can succeed; the errors tell what the kernel can do.
fn check_support(program: &OwnedFd) -> Result<()> {
    let error = |pid| sys::link_multi(program.as_fd(), c"/", &[0], pid, false).err()?.raw_os_error();
    ensure!(error(std::process::id()) == Some(libc::EBADF), "the kernel has no uprobe_multi");
    // The first kernels to have it matched one thread of a pid. The same change made them refuse negative pids.
    ensure!(error(u32::MAX) == Some(libc::EINVAL), "the kernel's uprobe_multi misses threads");
    Ok(())
}
