//! The names of a process's threads. A program can start threads for ever, so only the first are told apart.

use rustc_hash::FxHashMap;

use super::By;
use crate::ids::Tid;

const MAX_THREADS: usize = 8192;
/// It stands for all the rest.
pub const LATER: Tid = Tid(0);

#[derive(Default)]
pub struct Threads(FxHashMap<Tid, String>);

impl Threads {
    pub fn rename(&mut self, tid: Tid, name: String) {
        if self.0.len() < MAX_THREADS || self.0.contains_key(&tid) {
            self.0.insert(tid, name);
        }
    }

    pub fn name(&self, tid: Tid) -> Option<&str> {
        if tid == LATER { Some("later threads") } else { self.0.get(&tid).map(String::as_str) }
    }

    /// Under whom something is to be booked.
    pub fn booked(&self, by: By) -> By {
        if self.0.len() < MAX_THREADS || self.0.contains_key(&by.tid) { by } else { By { tid: LATER, ..by } }
    }
}
