//! Takes in the collector's updates: keeps the history, names the stacks, and writes the recording.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::analysis::{About, History, Trace};
use crate::collector::Update;
use crate::host::file;
use crate::ids::{Pid, StackId};
use crate::recording::Recorder;
use crate::stacks::{RawStack, Symbols};
use crate::units::{Bytes, Count, Delta, Seconds};

/// Updates come at least every four seconds, so the recording is never five behind.
const FLUSH_PAUSE: Duration = Duration::from_secs(1);

pub struct Session {
    trace: Trace,
    unnamed: FxHashMap<StackId, Arc<RawStack>>,
    symbols: Symbols,
    recorder: Option<Recorder>,
    next_flush: Instant,
    is_failing_to_record: bool,
    records: u64,
    has_process: Arc<AtomicBool>,
}

impl Session {
    pub fn new(about: About, symbols: Symbols, recorder: Option<Recorder>) -> Self {
        Self {
            trace: Trace { about, ..Trace::default() },
            unnamed: FxHashMap::default(),
            symbols,
            recorder,
            next_flush: Instant::now(),
            is_failing_to_record: false,
            records: 0,
            has_process: Arc::default(),
        }
    }

    pub fn absorb(&mut self, update: Update) {
        self.unnamed.extend(update.stacks);
        self.records = update.records;
        let news = self.trace.history.news(update.snapshot);
        self.recorder.iter_mut().for_each(|recorder| recorder.add(&news));
        self.trace.history.absorb(news);
        let has_process = self.trace.history.processes().any(|process| process.latest.ended.is_none());
        self.has_process.store(has_process, Ordering::Relaxed);
        if self.recorder.is_some() && Instant::now() >= self.next_flush {
            self.next_flush = Instant::now() + FLUSH_PAUSE;
            self.record(Recorder::flush);
        }
    }

    /// A full disk does not stop the trace, and is told once.
    fn record(&mut self, write: fn(&mut Recorder, &Trace) -> std::io::Result<()>) {
        self.trace();
        let Some(recorder) = &mut self.recorder else { return };
        let outcome = write(recorder, &self.trace);
        if let (Err(error), false) = (&outcome, self.is_failing_to_record) {
            log::warn!("{}", file::cannot_write(recorder.path(), error));
        }
        self.is_failing_to_record = outcome.is_err();
    }

    /// Tells whether the recording, if there is one, has all of the trace. It is marked as ended if the trace `is_whole`.
    pub fn finish_recording(&mut self, is_whole: bool) -> bool {
        self.record(if is_whole { Recorder::finish } else { Recorder::flush });
        !self.is_failing_to_record
    }

    /// Keeps the trace in a temporary file, unless it is recorded already.
    pub fn rescue(&mut self) -> anyhow::Result<()> {
        if self.recorder.is_none() || self.is_failing_to_record {
            let path = file::temporary(".leakbpf")?.into_temp_path();
            Recorder::new(&path).finish(self.trace()).map_err(|error| file::cannot_write(&path, &error))?;
            log::info!("the trace is not lost: leakbpf report {}", path.keep()?.display());
        }
        Ok(())
    }

    /// The trace so far, with names for its stacks.
    pub fn trace(&mut self) -> &Trace {
        let needed = self.trace.history.stacks().into_iter();
        let (ids, stacks): (Vec<_>, Vec<_>) = needed.filter_map(|id| self.unnamed.remove_entry(&id)).unzip();
        self.trace.names.extend(ids.into_iter().zip(self.symbols.name(&stacks)));
        &self.trace
    }

    /// The memory that naming takes, outside this process.
    pub fn helper_bytes(&self) -> u64 {
        self.symbols.helper_bytes()
    }

    pub fn history(&self) -> &History {
        &self.trace.history
    }

    /// Lets another thread ask whether any process is still running.
    pub fn has_process(&self) -> impl Fn() -> bool + Send + 'static {
        let has_process = Arc::clone(&self.has_process);
        move || has_process.load(Ordering::Relaxed)
    }

    pub fn is_running(&self, pid: Pid) -> bool {
        self.trace
            .history
            .processes()
            .any(|process| process.latest.id.pid == pid && process.latest.ended.is_none())
    }

    pub fn status(&self, elapsed: Duration) -> String {
        let history = &self.trace.history;
        let live = || history.processes().filter(|process| process.latest.ended.is_none());
        let rss: u64 = live().map(|process| process.latest.account.now.rss()).sum();
        let at_start: u64 = live().map(|process| process.latest.account.start.rss()).sum();
        let held = live().flat_map(|process| process.sites.values()).map(|site| site.held.resident).sum();
        let lost = (history.losses.total() > 0).then(|| format!(", {} lost", history.losses.total()));
        format!(
            "{}: RSS {} ({}), {} held by new allocations, {}{}",
            Seconds(elapsed.as_secs_f64().max(1.0)),
            Bytes(rss),
            Delta(rss as i64 - at_start as i64),
            Bytes(held),
            Count(self.records, "event"),
            lost.unwrap_or_default()
        )
    }
}
