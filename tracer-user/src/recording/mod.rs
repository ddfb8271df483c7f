//! The recording file. docs/recordings.md describes the format, and every released version must stay readable.
//!
//! ```text
//! "LEAKBPF\n"  version  entry  entry ...      entry = length, then zstd of JSON; numbers are 32 bits, little-endian
//! ```
//!
//! The first entry is a checkpoint of the whole history; each later one has the news since. When the news
//! outweighs the checkpoint, the file is replaced by a new checkpoint, so it does not grow with time.

mod reader;
pub mod retention;
#[cfg(test)]
mod tests;
mod writer;

use std::borrow::Cow;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

pub use reader::{Recording, is_recording, read};
pub use writer::Recorder;

use crate::analysis::{About, History, Names};
use crate::ids::StackId;
use crate::ledger::Snapshot;
use crate::stacks::{Frame, NamedStack};

const MAGIC: &[u8; 8] = b"LEAKBPF\n";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
enum Entry<'a> {
    Checkpoint {
        about: Cow<'a, About>,
        history: Cow<'a, History>,
        stacks: Stacks,
    },
    News {
        snapshots: Cow<'a, [Snapshot]>,
        stacks: Stacks,
    },
    /// The trace came to its end, and was not cut off.
    End,
}

/// Stacks as positions in a list of frames, with whether each is cut.
#[derive(Default, Serialize, Deserialize)]
struct Stacks {
    frames: Vec<Arc<Frame>>,
    stacks: Vec<(StackId, Vec<u32>, bool)>,
}

impl Stacks {
    fn pack(ids: impl IntoIterator<Item = StackId>, names: &Names) -> Self {
        let mut packed = Self::default();
        let mut positions = FxHashMap::default();
        for (id, stack) in ids.into_iter().filter_map(|id| Some((id, names.get(&id)?))) {
            let position = |frame: &Arc<Frame>| {
                *positions.entry(Arc::as_ptr(frame)).or_insert_with(|| {
                    packed.frames.push(Arc::clone(frame));
                    packed.frames.len() as u32 - 1
                })
            };
            let frames = stack.frames.iter().map(position).collect();
            packed.stacks.push((id, frames, stack.is_cut));
        }
        packed
    }

    fn unpack(self, names: &mut Names) -> Option<()> {
        for (id, positions, is_cut) in self.stacks {
            let frames = positions.iter().map(|position| self.frames.get(*position as usize).cloned());
            names.insert(id, NamedStack { frames: frames.collect::<Option<_>>()?, is_cut });
        }
        Some(())
    }
}

/// A recording with these entries.
#[cfg(any(test, feature = "fuzzing"))]
pub fn pack<'a>(entries: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let packed = entries.flat_map(|json| zstd::bulk::compress(json, 1));
    let entries = packed.flat_map(|bytes| [(bytes.len() as u32).to_le_bytes().to_vec(), bytes]);
    [MAGIC.to_vec(), VERSION.to_le_bytes().to_vec()].into_iter().chain(entries).flatten().collect()
}

/// The JSON of each entry.
#[cfg(any(test, feature = "fuzzing"))]
pub fn unpack(recording: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    reader::entries(&recording[MAGIC.len() + size_of_val(&VERSION)..])
}
