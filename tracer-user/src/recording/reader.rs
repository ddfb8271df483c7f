//! Reads a recording, as far as it is whole.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::{Entry, MAGIC, VERSION};
use crate::analysis::Trace;

/// The most that one entry may unpack to. A checkpoint with a million sites takes about half of it.
const MAX_ENTRY_BYTES: u64 = 1 << 30;
/// Beyond a small size, a recording may unpack to so many times its length. Real ones stay under 100.
const MAX_RATIO: u64 = 500;
const SMALL_BYTES: u64 = 16 << 20;

pub struct Recording {
    pub trace: Trace,
    /// It is not if the trace is still running, or was killed, or the file is damaged.
    pub is_finished: bool,
}

pub fn is_recording(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == *MAGIC
}

fn number(from: &mut impl Read) -> Option<u32> {
    let mut bytes = [0; 4];
    from.read_exact(&mut bytes).ok().map(|()| u32::from_le_bytes(bytes))
}

/// The JSON of each entry.
pub fn entries(mut from: impl Read) -> impl Iterator<Item = Vec<u8>> {
    let mut allowance = SMALL_BYTES;
    std::iter::from_fn(move || {
        let length = number(&mut from)?;
        let (mut packed, mut json) = (Vec::new(), Vec::new());
        from.by_ref().take(u64::from(length).min(MAX_ENTRY_BYTES)).read_to_end(&mut packed).ok()?;
        allowance += packed.len() as u64 * MAX_RATIO;
        zstd::Decoder::new(&packed[..])
            .ok()?
            .take(allowance.min(MAX_ENTRY_BYTES))
            .read_to_end(&mut json)
            .ok()?;
        allowance -= json.len() as u64;
        Some(json)
    })
}

pub fn read(from: impl Read) -> Result<Recording> {
    let mut from = BufReader::new(from);
    let mut magic = [0; MAGIC.len()];
    ensure!(
        from.read_exact(&mut magic).is_ok() && magic == *MAGIC,
        "it is not a recording; make one with leakbpf --record FILE"
    );
    if let Some(version) = number(&mut from).filter(|version| *version != VERSION) {
        bail!(
            "it is in format version {version}, and this leakbpf reads version {VERSION}; use a newer leakbpf"
        );
    }
    let mut entries = entries(from).map_while(|json| serde_json::from_str(str::from_utf8(&json).ok()?).ok());
    let Some(Entry::Checkpoint { about, history, stacks }) = entries.next() else {
        bail!("it is cut short or damaged before its first snapshot; copy it again");
    };
    let mut trace = Trace { about: about.into_owned(), history: history.into_owned(), ..Trace::default() };
    ensure!(
        stacks.unpack(&mut trace.names).is_some() && trace.history.is_sound(),
        "its figures are damaged; copy it again"
    );
    loop {
        match entries.next() {
            Some(Entry::News { snapshots, stacks }) => match stacks.unpack(&mut trace.names) {
                Some(()) => snapshots.into_owned().into_iter().for_each(|news| trace.history.absorb(news)),
                None => return Ok(Recording { trace, is_finished: false }),
            },
            last => return Ok(Recording { trace, is_finished: matches!(last, Some(Entry::End)) }),
        }
    }
}
