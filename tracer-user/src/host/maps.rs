//! Reads `/proc/PID/maps`, whose paths need not be UTF-8.

use std::path::PathBuf;

use super::path_from_bytes;
use crate::ids::{Address, FileOffset, Span};

#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub span: Span,
    pub is_accessible: bool,
    pub is_writable: bool,
    pub is_executable: bool,
    pub is_shared: bool,
    pub offset: FileOffset,
    /// Zero for anonymous memory.
    pub inode: u64,
    /// A file, a label such as `[heap]`, or nothing.
    pub path: PathBuf,
}

impl Mapping {
    pub fn is_labelled(&self, label: &str) -> bool {
        self.path.as_os_str() == label
    }

    /// `MAP_HUGETLB` memory, for which the kernel makes up a file.
    pub fn is_anonymous_hugetlb(&self) -> bool {
        self.is_labelled("/anon_hugepage")
    }
}

pub fn parse(text: &[u8]) -> Vec<Mapping> {
    text.split(|byte| *byte == b'\n').filter_map(parse_line).collect()
}

fn parse_line(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = field()?.split_once('-')?;
    let (rights, offset, _device, inode) = (field()?, field()?, field()?, field()?);
    let path = fields.next().unwrap_or_default().trim_ascii_start();
    Some(Mapping {
        span: Address(hex(start)?)..Address(hex(end)?),
        is_accessible: !rights.starts_with("---"),
        is_writable: rights.contains('w'),
        is_executable: rights.contains('x'),
        is_shared: rights.contains('s'),
        offset: FileOffset(hex(offset)?),
        inode: inode.parse().ok()?,
        path: path_from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_keep_their_spaces_and_bytes_and_lose_the_deleted_mark() {
        let maps = parse(b"1000-3000 r-xp 00002000 fe:00 77     /a b/\xff.so (deleted)\n5000-6000 ---p 00000000 00:00 0 \n");
        assert_eq!(maps[0].span, Address(0x1000)..Address(0x3000));
        assert_eq!((maps[0].offset, maps[0].inode, maps[0].is_executable), (FileOffset(0x2000), 77, true));
        assert_eq!(maps[0].path, path_from_bytes(b"/a b/\xff.so"));
        assert!(!maps[1].is_accessible && maps[1].is_labelled(""));
    }
}
