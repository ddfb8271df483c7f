//! The process that reads a user's files as that user. It hands out no open file, since closing one waits for the
//! FUSE daemon too.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::unistd::{self, Gid, Uid};
use object::read::ReadCache;
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian as LE, elf};
use rangemap::RangeSet;

use super::channel::{Answer, Channel, Ids, Request};
use crate::host::root::{locate_under, open_regular};
use crate::host::{Stamp, limits};

pub const LONGEST_IDLE: Duration = Duration::from_secs(10);
const MAX_MEMORY: u64 = 256 << 20;
const MAX_OPEN_FILES: usize = 64;
/// It has the headers and, as linkers lay files out, the build id.
const START_BYTES: u64 = 1024;
const CHUNK_BYTES: u64 = 1 << 20;
/// Larger data sections, such as a CUDA library's kernels, are not copied.
const MAX_DATA_BYTES: u64 = 16 << 20;

/// The helper's own life. It ends when it is idle, or with its channel.
pub fn serve() -> Result<()> {
    prctl::set_name(c"leakbpf")?;
    limits::confine(MAX_MEMORY);
    let channel = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    channel.set_patience(LONGEST_IDLE)?;
    let mut helper = Helper { channel, open: BTreeMap::new() };
    while let Ok((request, files)) = helper.channel.receive() {
        let (answer, file) = helper.answer(request, &files).unwrap_or_else(|error| {
            (Answer::Failed(error.downcast_ref().map_or_else(|| error.to_string(), crate::os_reason)), None)
        });
        helper.channel.send(&answer, &Vec::from_iter(&file))?;
    }
    Ok(())
}

struct Helper {
    channel: Channel,
    /// With some daemons each `open` empties the file's page cache, which slows the target.
    open: BTreeMap<Stamp, File>,
}

impl Helper {
    fn answer(&mut self, request: Request, files: &[File]) -> Result<(Answer, Option<File>)> {
        let answer = match (request, files) {
            (Request::Become(ids), namespace) => assume(&ids, namespace.first()).map(|()| Answer::Done)?,
            (Request::Locate { path, follows_link }, [root]) => {
                return Ok((Answer::Done, Some(locate_under(root, Path::new(&path), follows_link)?)));
            }
            (Request::Stamp, [located]) => Answer::Stamp(Stamp::of(located)?),
            (Request::Read { offsets }, [located]) => Answer::Start(self.read(located, &offsets)?),
            (Request::Copy { most_bytes }, [located, to]) => {
                self.copy(&open_regular(located)?, to, most_bytes).map(|()| Answer::Done)?
            }
            _ => bail!("a request came without its files"),
        };
        Ok((answer, None))
    }

    fn read(&mut self, located: &File, offsets: &[u64]) -> io::Result<Vec<u8>> {
        if self.open.len() >= MAX_OPEN_FILES {
            self.open.clear();
        }
        let stamp = Stamp::of(located)?;
        let file = match self.open.entry(stamp) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(open_regular(located)?),
        };
        // An instruction can reach into the next page.
        offsets.iter().try_for_each(|offset| file.read_at(&mut [0; 16], *offset).map(drop))?;
        let mut start = vec![0; stamp.bytes.min(START_BYTES) as usize];
        file.read_exact_at(&mut start, 0)?;
        Ok(start)
    }

    fn copy(&self, from: &File, to: &File, most_bytes: u64) -> Result<()> {
        let length = from.metadata()?.len();
        let parts = needed_parts(from, length).context("it is no 64-bit ELF file")?;
        let bytes: u64 = parts.iter().map(|part| part.end - part.start).sum();
        ensure!(
            bytes <= most_bytes,
            "it needs {} MiB, and has room for {}",
            bytes.div_ceil(1 << 20),
            most_bytes >> 20
        );
        to.set_len(length)?;
        let mut buffer = vec![0; CHUNK_BYTES as usize];
        for part in parts {
            for offset in part.clone().step_by(CHUNK_BYTES as usize) {
                let chunk = &mut buffer[..CHUNK_BYTES.min(part.end - offset) as usize];
                from.read_exact_at(chunk, offset)?;
                to.write_all_at(chunk, offset)?;
                self.channel.send(&Answer::Progress, &[])?;
            }
        }
        Ok(())
    }
}

/// Takes the ids for good. The user can then signal this process, but not look into it.
fn assume(ids: &Ids, namespace: Option<&File>) -> Result<()> {
    let (uid, gid, own) = (Uid::from_raw(ids.uid), Gid::from_raw(ids.gid), unistd::geteuid());
    prctl::set_dumpable(false)?;
    if uid != own {
        unistd::setgroups(&ids.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    }
    unistd::setresgid(gid, gid, gid)?;
    // The effective id keeps the right to join the namespace, inside which `getuid` has the user's number there.
    unistd::setresuid(uid, own, uid)?;
    if let Some(namespace) = namespace {
        // Only a mount with `allow_other` needs it.
        let _ = setns(namespace, CloneFlags::CLONE_NEWUSER);
    }
    let uid = unistd::getuid();
    unistd::setresuid(uid, uid, uid)?;
    Ok(prctl::set_dumpable(false)?)
}

/// All of an ELF file but its large data sections. Code, symbols, call frames and DWARF stay.
fn needed_parts(file: &File, length: u64) -> Option<Vec<Range<u64>>> {
    let cache = &ReadCache::new(file);
    let header = elf::FileHeader64::<LE>::parse(cache).ok()?;
    let sections = header.sections(LE, cache).unwrap_or_default();
    let is_large_data = |section: &&elf::SectionHeader64<LE>| {
        section.sh_type(LE) == elf::SHT_PROGBITS
            && section.sh_flags(LE) as u32 & (elf::SHF_ALLOC | elf::SHF_EXECINSTR) == elf::SHF_ALLOC
            && section.sh_size(LE) > MAX_DATA_BYTES
            && sections.section_name(LE, section).is_ok_and(|name| !name.starts_with(b".eh_frame"))
    };
    let spans = sections.iter().filter(is_large_data).filter_map(|section| {
        Some(section.sh_offset(LE)..section.sh_offset(LE).checked_add(section.sh_size(LE))?)
    });
    Some(spans.collect::<RangeSet<u64>>().gaps(&(0..length)).collect())
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::Command;

    use object::{Object, ObjectSection};

    use super::*;

    fn copy(from: &File, most_bytes: u64) -> Result<Vec<u8>> {
        let ((channel, _tracer), mut to) = (Channel::pair()?, tempfile::tempfile()?);
        Helper { channel, open: BTreeMap::new() }.copy(from, &to, most_bytes)?;
        let mut bytes = Vec::new();
        to.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    #[test]
    fn a_copy_lacks_only_large_data_and_keeps_to_its_room() {
        let folder = tempfile::tempdir().unwrap();
        let source = "const char kernels[20 << 20] = {1}; int launch(int at) { return kernels[at]; }";
        std::fs::write(folder.path().join("a.c"), source).unwrap();
        let compiled =
            Command::new("cc").args(["-g", "-shared", "-fPIC", "a.c"]).current_dir(&folder).status();
        assert!(compiled.unwrap().success());
        let path = folder.path().join("a.out");
        let (file, mut expected) = (File::open(&path).unwrap(), std::fs::read(path).unwrap());
        let elf = object::read::elf::ElfFile64::<LE>::parse(&*expected).unwrap();
        let (start, length) = elf.section_by_name(".rodata").unwrap().file_range().unwrap();
        expected[start as usize..][..length as usize].fill(0);
        assert!(copy(&file, 1 << 20).unwrap() == expected);
        assert!(copy(&file, 1 << 10).unwrap_err().to_string().contains("has room for"));
    }

    #[test]
    fn what_is_not_elf_is_not_copied() {
        let error = copy(&crate::host::file_of(&[b'a'; 100]).unwrap(), u64::MAX).unwrap_err();
        assert!(error.to_string().contains("no 64-bit ELF"));
    }
}
