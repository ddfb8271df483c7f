//! Keeps a recording up to date while a trace runs.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{Entry, MAGIC, Stacks, VERSION};
use crate::analysis::Trace;
use crate::host::file;
use crate::ids::StackId;
use crate::ledger::Snapshot;

/// So much news is always allowed, to spare a small recording from being rewritten all the time.
const MIN_NEWS_BYTES: usize = 1 << 20;

pub struct Recorder {
    path: PathBuf,
    /// Missing after a failure, when the file may end in a part of an entry.
    file: Option<File>,
    checkpoint_bytes: usize,
    news_bytes: usize,
    /// The stacks that the file has names for.
    named: BTreeSet<StackId>,
    unwritten: Vec<Snapshot>,
}

fn encode(entry: &Entry) -> io::Result<Vec<u8>> {
    let mut encoder = zstd::Encoder::new(vec![0; 4], 1)?;
    encoder.include_checksum(true)?;
    let mut buffered = io::BufWriter::new(encoder);
    serde_json::to_writer(&mut buffered, entry)?;
    let mut bytes = buffered.into_inner().map_err(io::IntoInnerError::into_error)?.finish()?;
    let length = u32::try_from(bytes.len() - 4).map_err(io::Error::other)?;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    Ok(bytes)
}

impl Recorder {
    /// The file is not touched before the first `flush`.
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            file: None,
            checkpoint_bytes: 0,
            news_bytes: 0,
            named: BTreeSet::new(),
            unwritten: Vec::new(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Takes note of news that the trace is about to absorb.
    pub fn add(&mut self, news: &Snapshot) {
        self.unwritten.push(news.clone());
    }

    /// Brings the file up to `trace`. After a failure the file is still sound, and the next flush tries anew.
    pub fn flush(&mut self, trace: &Trace) -> io::Result<()> {
        let snapshots = std::mem::take(&mut self.unwritten);
        let is_full =
            self.news_bytes > self.checkpoint_bytes.max(MIN_NEWS_BYTES) && !file::is_stream(&self.path);
        let Some(mut file) = self.file.take().filter(|_| !is_full) else { return self.checkpoint(trace) };
        let unnamed = trace.history.stacks().into_iter().filter(|id| self.named.insert(*id));
        let bytes = encode(&Entry::News {
            snapshots: snapshots.into(),
            stacks: Stacks::pack(unnamed, &trace.names),
        })?;
        file.write_all(&bytes)?;
        self.news_bytes += bytes.len();
        self.file = Some(file);
        Ok(())
    }

    fn checkpoint(&mut self, trace: &Trace) -> io::Result<()> {
        self.named = trace.history.stacks();
        let stacks = Stacks::pack(self.named.iter().copied(), &trace.names);
        let bytes = encode(&Entry::Checkpoint {
            about: Cow::Borrowed(&trace.about),
            history: Cow::Borrowed(&trace.history),
            stacks,
        })?;
        let parts = [&MAGIC[..], &VERSION.to_le_bytes(), &bytes];
        self.file =
            Some(file::replace(&self.path, |to| parts.iter().try_for_each(|part| to.write_all(part)))?);
        (self.checkpoint_bytes, self.news_bytes) = (bytes.len(), 0);
        Ok(())
    }

    pub fn finish(&mut self, trace: &Trace) -> io::Result<()> {
        self.flush(trace)?;
        self.file.take().map_or(Ok(()), |mut file| file.write_all(&encode(&Entry::End)?))
    }
}
