//! Finds a module's separate debug file, in the target's file system and then in the tracer's.

use std::fs::File;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection};

use super::Module;
use super::elf::parse;
use crate::host::{Root, map, path_from_bytes, reopening_path};

const SYSTEM_DIRECTORY: &str = "/usr/lib/debug";
const MAX_SUMMED_BYTES: usize = 4 << 30;

/// Whether a file names another for its debug information, and a pipe or a device is there. The library that reads
/// DWARF would open that.
pub fn leads_astray(file: &File) -> bool {
    let search = || {
        let (bytes, path) = (map(file).ok()?, std::fs::read_link(reopening_path(file)).ok()?);
        let (elf, folder) = (parse(&bytes).ok()?, path.parent()?);
        let is_astray = |(section, start): &(&str, usize)| {
            let contents =
                elf.section_by_name(section).and_then(|section| section.data().ok()?.get(*start..));
            contents
                .and_then(|contents| contents.split(|byte| *byte == 0).next())
                .map(path_from_bytes)
                .is_some_and(|name| {
                    let places = [folder.join(&name), folder.join(".debug").join(&name), name];
                    places.iter().any(|place| place.metadata().is_ok_and(|about| !about.is_file()))
                })
        };
        Some([(".gnu_debuglink", 0), (".gnu_debugaltlink", 0), (".debug_sup", 3)].iter().any(is_astray))
    };
    search().unwrap_or(false)
}

/// A file is only taken if its build id, or else its checksum, matches.
pub fn find(module: &Module, extra_directories: &[PathBuf]) -> Option<File> {
    let elf = module.elf()?;
    let build_id = elf.build_id().ok().flatten().filter(|id| id.len() > 1);
    let link = elf.gnu_debuglink().ok().flatten();
    let directories = || extra_directories.iter().map(PathBuf::as_path).chain([Path::new(SYSTEM_DIRECTORY)]);

    let mut candidates = Vec::new();
    if let Some(id) = build_id {
        let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
        let name = format!(".build-id/{}/{}.debug", &hex[..2], &hex[2..]);
        candidates.extend(directories().map(|directory| directory.join(&name)));
    }
    if let (Some((name, _)), Some(beside)) = (link, module.path.parent()) {
        let name = path_from_bytes(name);
        let mirrored = beside.strip_prefix("/").unwrap_or(beside).join(&name);
        candidates.extend([beside.join(&name), beside.join(".debug").join(&name)]);
        candidates
            .extend(directories().flat_map(|directory| [directory.join(&mirrored), directory.join(&name)]));
    }

    let matches = |file: &File| {
        let Ok(bytes) = map(file) else { return false };
        let Ok(candidate) = parse(&bytes) else { return false };
        let is_same_build = match build_id {
            Some(id) => candidate.build_id() == Ok(Some(id)),
            None => link.is_some_and(|(_, checksum)| {
                bytes.len() <= MAX_SUMMED_BYTES && crc32fast::hash(&bytes) == checksum
            }),
        };
        is_same_build && (candidate.has_debug_symbols() || candidate.symbol_table().is_some())
    };
    let own_root = Root::own().ok();
    let roots = [Some(&*module.root), own_root.as_ref()];
    let open = |root: &Root, path: &Path| Some(root.open(path).ok()?.readable(path).ok()?.0);
    roots
        .into_iter()
        .flatten()
        .find_map(|root| candidates.iter().filter_map(|path| open(root, path)).find(matches))
}
