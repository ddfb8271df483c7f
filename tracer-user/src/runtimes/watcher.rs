//! Marks collected heaps again and again on a thread of its own, with rests in proportion to the work.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::marking::{Heap, Marks, Wrappers};
use crate::host::{Fetch, Memory, Peek, limits, load};
use crate::ledger::{Growth, PageSet, Reachable, WrapperCounts};

const SHORTEST_PAUSE: Duration = Duration::from_millis(400);
/// How many times its own length a marking is followed by rest. A trend needs its first points soon.
const EARLY_REST: f64 = 5.0;
const REST: f64 = 30.0;
const EARLY_READINGS: i32 = 6;
/// Rests lengthen gradually. Growth across one gap that is far longer than the others would look like a single jump.
const LENGTHENING: f64 = 1.3;
const CACHED_PAGES: usize = 2048;
const NAMES_TOLD: usize = 3;

type Reading = (Reachable, Option<PageSet>);
type Slot = Mutex<Option<Reading>>;

/// The heap is marked for as long as this lives.
pub struct Watch(Arc<Slot>);

impl Watch {
    pub fn latest(&self) -> Option<Reading> {
        self.0.lock().ok()?.clone()
    }
}

#[derive(Default)]
pub struct Watcher(Option<mpsc::Sender<Watched>>);

struct Watched {
    heap: Box<dyn Heap>,
    memory: Memory,
    slot: Weak<Slot>,
    due: Instant,
    attempts: i32,
    reachable: Reachable,
    /// By type, and by holder.
    first_bytes: Option<[FxHashMap<String, u64>; 2]>,
    first_wrappers: Option<FxHashMap<String, Wrappers>>,
}

impl Watcher {
    pub fn watch(&mut self, heap: Box<dyn Heap>, memory: Memory) -> Watch {
        let sender = self.0.get_or_insert_with(|| {
            let (sender, newcomers) = mpsc::channel();
            // Without the thread there are no readings, which a report allows for.
            let _ = std::thread::Builder::new().name("marker".into()).spawn(move || run(&newcomers));
            sender
        });
        let slot = Arc::default();
        let _ = sender.send(Watched {
            heap,
            memory,
            slot: Arc::downgrade(&slot),
            due: Instant::now(),
            attempts: 0,
            reachable: Reachable::default(),
            first_bytes: None,
            first_wrappers: None,
        });
        Watch(slot)
    }
}

fn run(newcomers: &mpsc::Receiver<Watched>) {
    limits::defer_this_thread();
    let (mut all, mut rested) = (Vec::<Watched>::new(), Instant::now());
    loop {
        all.retain(|watched| watched.slot.strong_count() > 0);
        let next = all.iter_mut().min_by_key(|watched| watched.due);
        let wait = next
            .as_ref()
            .map_or(Duration::MAX, |next| next.due.max(rested).saturating_duration_since(Instant::now()));
        match (newcomers.recv_timeout(wait), next) {
            (Ok(newcomer), _) => all.push(newcomer),
            (Err(RecvTimeoutError::Timeout), Some(watched)) => rested = Instant::now() + watched.read(),
            _ => return,
        }
    }
}

impl Watched {
    /// Gives the rest that the work has earned.
    fn read(&mut self) -> Duration {
        let (began, mut marks) = (load::thread_time(), Marks::new());
        self.memory.refresh();
        let outcome = self.heap.mark(&mut Peek::new(&self.memory, CACHED_PAGES, Fetch::Nothing), &mut marks);
        let (cost, is_cut) = (load::thread_time() - began, marks.is_cut);
        log::debug!("marked {} bytes in {cost:?}; trusted: {}", marks.bytes, outcome.is_some());
        if outcome.is_some() {
            self.absorb(marks);
        }
        self.attempts += 1;
        // A heap that is too large now will be so for a long while.
        self.due = Instant::now() + if is_cut { Duration::from_secs(3600) } else { SHORTEST_PAUSE };
        cost.mul_f64(rest(self.attempts))
    }

    fn absorb(&mut self, marks: Marks) {
        let pages = (!self.heap.moves_objects()).then(|| Arc::new(marks.pages()));
        let now = [marks.types, marks.holders];
        let first = self.first_bytes.get_or_insert_with(|| now.clone());
        let [growing_types, growing_holders] = [0, 1].map(|index| growth(&first[index], &now[index]));
        let mut wrappers = std::mem::take(&mut self.reachable.wrappers);
        if let Some(now) = marks.wrappers {
            let first = self.first_wrappers.get_or_insert_with(|| now.clone());
            let count = |(class, now): (&String, &Wrappers)| {
                let before = first.get(class).copied().unwrap_or_default();
                let most_dead =
                    wrappers.iter().find(|known| known.class == *class).map_or(0, |known| known.most_dead);
                let live_growth = now.live as i64 - before.live as i64;
                WrapperCounts {
                    class: class.clone(),
                    live_growth,
                    dead: now.dead,
                    most_dead: most_dead.max(now.dead),
                }
            };
            wrappers = now
                .iter()
                .map(count)
                .filter(|counts| counts.live_growth > 0 || counts.most_dead > 0)
                .collect();
            wrappers.sort_by(|a, b| a.class.cmp(&b.class));
        }
        self.reachable = Reachable {
            reading: self.reachable.reading + 1,
            bytes: marks.bytes,
            block_bytes: marks.block_bytes,
            growing_types,
            growing_holders,
            wrappers,
        };
        if let Some(Ok(mut slot)) = self.slot.upgrade().as_deref().map(Mutex::lock) {
            *slot = Some((self.reachable.clone(), pages));
        }
    }
}

fn rest(attempts: i32) -> f64 {
    (EARLY_REST * LENGTHENING.powi(attempts - EARLY_READINGS)).clamp(EARLY_REST, REST)
}

fn growth(first: &FxHashMap<String, u64>, now: &FxHashMap<String, u64>) -> Vec<Growth> {
    let grown =
        now.iter().map(|(name, bytes)| (bytes.saturating_sub(first.get(name).copied().unwrap_or(0)), name));
    let mut grown: Vec<_> = grown.filter(|(bytes, _)| *bytes > 0).collect();
    grown.sort_unstable_by(|a, b| b.cmp(a));
    grown
        .into_iter()
        .take(NAMES_TOLD)
        .map(|(growth_bytes, name)| Growth { name: name.clone(), growth_bytes })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::trend;

    #[test]
    fn steady_growth_shows_as_such_however_many_markings_there_have_been() {
        let (mut time, mut points) = (0.0, Vec::new());
        for attempts in 1..40 {
            points.push((time, time * 1e6));
            time += 0.15 * (1.0 + rest(attempts));
            assert!(trend::is_too_short(&points) || trend::classify(&points, 1e5).is_growing(), "{attempts}");
        }
        assert_eq!(rest(i32::MAX), REST);
    }
}
