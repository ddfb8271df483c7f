//! Finds a module's separate debug file, in the target's file system and then in the tracer's.

use std::fs::File;
use std::path::{Path, PathBuf};

use object::Object;

use super::Module;
use super::elf::parse;
use crate::host::{Root, map, path_from_bytes};

const SYSTEM_DIRECTORY: &str = "/usr/lib/debug";
const MAX_SUMMED_BYTES: usize = 4 << 30;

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
    roots
        .into_iter()
        .flatten()
        .find_map(|root| candidates.iter().flat_map(|path| root.open(path)).find(matches))
}
