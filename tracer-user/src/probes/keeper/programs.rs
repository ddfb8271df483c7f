//! Loads the heap probes and links them, always to one process. This release of aya has no `uprobe_multi` links,
//! which detach in milliseconds where perf uprobes take seconds.

use std::collections::HashMap;
use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use aya_obj::Object;
use aya_obj::generated::{BPF_ALU64, BPF_CALL, BPF_JMP, BPF_MOV, bpf_func_id};
use tracer_ebpf::site::{Signature, Site};

use super::Order;
use super::closer::ClosedApart;
use crate::lock;
use crate::probes::{OBJECT, refusal, sys};

pub struct Programs {
    object: Object,
    btf: OwnedFd,
    _maps: HashMap<String, OwnedFd>,
    multi: Option<OwnedFd>,
    /// For perf uprobes, by site. Where there are multi links, they are seldom needed.
    single: Mutex<HashMap<u32, OwnedFd>>,
}

/// Dropping them detaches.
#[derive(Default)]
pub struct Links {
    multi: Option<OwnedFd>,
    /// With their ranks. They come off one at a time whoever asks, so the costliest go first.
    single: Vec<(usize, ClosedApart<OwnedFd>)>,
}

impl Links {
    /// A perf uprobe takes itself out of a forked child at its first hit there.
    pub fn stay_in_children(&self) -> bool {
        self.multi.is_some()
    }
}

impl Programs {
    /// Over the maps that the tracer has created.
    pub fn load(maps: HashMap<String, OwnedFd>) -> Result<Self> {
        let mut object = Object::parse(OBJECT)?;
        let features = aya::features().btf().context("the kernel takes no BTF")?;
        let btf = sys::load_btf(&object.fixup_and_sanitize_btf(features)?.context("no BTF")?.to_bytes())?;
        let definitions = std::mem::take(&mut object.maps);
        let known = definitions
            .iter()
            .filter_map(|(name, map)| Some((name.as_str(), maps.get(name)?.as_raw_fd(), map)));
        let text_sections = object.functions.keys().map(|(section, _)| *section).collect();
        object.relocate_maps(known, &text_sections)?;
        object.relocate_calls(&text_sections)?;

        let mut programs = Self { object, btf, _maps: maps, multi: None, single: Mutex::default() };
        programs.multi =
            programs.load_one("heap_probe", None).ok().filter(|multi| check_support(multi).is_ok());
        if programs.multi.is_none() {
            programs.load_single(Site::new(Signature::Return, 0, true))?;
        }
        Ok(programs)
    }

    pub fn has_multi(&self) -> bool {
        self.multi.is_some()
    }

    /// Linux 5.10 has no attach cookies, so a program for perf uprobes gets its site in place of the call that asks.
    fn load_one(&self, name: &str, site: Option<Site>) -> Result<OwnedFd> {
        let program =
            self.object.programs.get(name).with_context(|| format!("the probes have no program {name}"))?;
        let mut function = self.object.functions[&program.function_key()].clone();
        let asks = ((BPF_JMP | BPF_CALL) as u8, 0, bpf_func_id::BPF_FUNC_get_attach_cookie as i32);
        for instruction in &mut function.instructions {
            if let Some(site) =
                site.filter(|_| (instruction.code, instruction.src_reg(), instruction.imm) == asks)
            {
                (instruction.code, instruction.imm) = ((BPF_ALU64 | BPF_MOV) as u8, site.0 as i32);
            }
        }
        sys::load_uprobe_program(&function, &program.license, self.btf.as_fd(), site.is_none())
            .map_err(|error| refusal(&format!("the probe {name}"), &error))
    }

    fn load_single(&self, site: Site) -> Result<()> {
        if !lock(&self.single).contains_key(&site.0) {
            let program =
                self.load_one(if site.is_exit() { "heap_exit" } else { "heap_entry" }, Some(site))?;
            lock(&self.single).insert(site.0, program);
        }
        Ok(())
    }

    /// A multi link goes by the main thread's memory, which is gone if that thread has ended.
    fn multi_for(&self, order: &Order) -> Option<&OwnedFd> {
        self.multi.as_ref().filter(|_| order.thread == order.pid)
    }

    /// Loads what `link` will need.
    pub fn prepare(&self, order: &Order) -> Result<()> {
        let mut points = order.points.iter().filter(|_| self.multi_for(order).is_none());
        points.try_for_each(|point| self.load_single(Site(point.site)))
    }

    /// On failure, `links` has those that were made.
    pub fn link(&self, order: &Order, links: &mut Links) -> Result<()> {
        if let Some(multi) = self.multi_for(order) {
            links.multi = Some(link_multi(multi, order, order.pid)?);
            return Ok(());
        }
        let (path, programs) = (CString::new(order.file.as_os_str().as_bytes())?, lock(&self.single));
        for point in &order.points {
            let link = sys::link_perf(programs[&point.site].as_fd(), &path, point.offset, order.thread)?;
            links.single.push((point.rank, ClosedApart::new(link)));
        }
        links.single.sort_by_key(|(rank, _)| *rank);
        Ok(())
    }

    /// Whenever a probe comes off an instruction, the kernel clears that in every process which has no probe of its
    /// own there. So the keeper puts the same probes on itself, and takes them off.
    pub fn sweep(&self, order: &Order) {
        self.multi.iter().for_each(|multi| _ = link_multi(multi, order, std::process::id()));
    }
}

fn link_multi(program: &OwnedFd, order: &Order, pid: u32) -> Result<OwnedFd> {
    let (offsets, cookies): (Vec<u64>, Vec<u64>) =
        order.points.iter().map(|point| (point.offset, u64::from(point.site))).unzip();
    Ok(sys::link_multi(
        program.as_fd(),
        &CString::new(order.file.as_os_str().as_bytes())?,
        &offsets,
        &cookies,
        pid,
    )?)
}

/// Both attempts name a directory, so neither can succeed; the errors tell what the kernel can do.
fn check_support(program: &OwnedFd) -> Result<()> {
    let error = |pid| sys::link_multi(program.as_fd(), c"/", &[0], &[0], pid).err()?.raw_os_error();
    ensure!(error(std::process::id()) == Some(libc::EBADF), "the kernel has no uprobe_multi");
    // The first kernels to have it matched one thread of a pid. The same change made them refuse negative pids.
    ensure!(error(u32::MAX) == Some(libc::EINVAL), "the kernel's uprobe_multi misses threads");
    Ok(())
}
