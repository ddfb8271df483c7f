//! A bounded number of threads for closing links. A close takes its breakpoints out at once, and then blocks for
//! about a tenth of a second, so closes must run side by side.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use crate::lock;

const MAX_THREADS: usize = 32;
/// Work that can be repeated leaves the other threads to the end of windows.
const MAX_REPEATABLE: usize = 8;

type Work = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Pool(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    urgent: VecDeque<Work>,
    repeatable: VecDeque<(u64, Work)>,
    threads: usize,
}

impl Pool {
    pub fn run(&self, work: impl FnOnce() + Send + 'static) {
        lock(&self.0.0).urgent.push_back(Box::new(work));
        self.add_thread(MAX_THREADS);
    }

    /// Unless work with the same key is still waiting.
    pub fn run_once(&self, key: u64, work: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.0.0);
        if state.repeatable.iter().all(|(waiting, _)| *waiting != key) {
            state.repeatable.push_back((key, Box::new(work)));
            drop(state);
            self.add_thread(MAX_REPEATABLE);
        }
    }

    fn add_thread(&self, most: usize) {
        let mut state = lock(&self.0.0);
        if state.threads >= most {
            return;
        }
        state.threads += 1;
        drop(state);
        let pool = Self(Arc::clone(&self.0));
        if std::thread::Builder::new().stack_size(128 << 10).spawn(move || pool.work()).is_err() {
            self.work();
        }
    }

    fn work(&self) {
        loop {
            let mut state = lock(&self.0.0);
            let Some(work) = state.urgent.pop_front().or_else(|| Some(state.repeatable.pop_front()?.1))
            else {
                state.threads -= 1;
                return self.0.1.notify_all();
            };
            drop(state);
            work();
        }
    }

    pub fn wait_until_idle(&self) {
        drop(
            self.0
                .1
                .wait_while(lock(&self.0.0), |state| state.threads > 0)
                .unwrap_or_else(PoisonError::into_inner),
        );
    }
}

#[cfg(test)]
mod tests {
    use std::sync::RwLock;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn all_work_is_done_by_a_bounded_number_of_threads_and_waiting_repeats_are_joined() {
        let (pool, gate, done) = (Pool::default(), Arc::new(RwLock::new(())), Arc::new(AtomicUsize::new(0)));
        let work = || {
            let (gate, done) = (Arc::clone(&gate), Arc::clone(&done));
            move || drop((gate.read(), done.fetch_add(1, SeqCst)))
        };
        let closed = gate.write();
        (0..200).for_each(|_| pool.run(work()));
        (0..200).for_each(|index| pool.run_once(index % 2, work()));
        assert_eq!(lock(&pool.0.0).threads, MAX_THREADS);
        drop(closed);
        pool.wait_until_idle();
        assert_eq!(done.load(SeqCst), 202);
    }
}
