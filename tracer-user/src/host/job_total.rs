//! The memory of several processes together, with each page that they share counted once.

use std::time::Duration;

use super::{Fields, Process, load};
use crate::ids::Pid;

#[derive(Default)]
pub struct Total {
    pub processes: u32,
    pub resident: u64,
    /// What the kernel cannot drop, in RAM or swap.
    pub committed: u64,
    /// For each process, the written pages that it shares with none.
    pub private: Vec<(Pid, u64)>,
    /// The longest that reading one process's page tables took.
    pub longest_lock: Duration,
}

/// The kernel's proportional sizes divide a page among all that map it, outsiders too. So the largest process's own
/// size is a floor for each kind of memory, and for one process it is the answer.
pub fn read(processes: &[Process]) -> Total {
    let (mut total, mut sums, mut largest) = (Total::default(), [0; 4], [0; 4]);
    for process in processes {
        let began = load::thread_time();
        let rollup = (processes.len() > 1).then(|| Fields::read(process.path("smaps_rollup")).ok()).flatten();
        total.longest_lock = total.longest_lock.max(load::thread_time() - began);
        let Some(own) = process.counters() else { continue };
        let kinds = [
            ("Pss_Anon", own.anonymous),
            ("Pss_Shmem", own.shared),
            ("Pss_File", own.file),
            ("SwapPss", own.swap),
        ];
        for (index, (name, bytes)) in kinds.into_iter().enumerate() {
            sums[index] += rollup.as_ref().and_then(|rollup| rollup.number(name)).unwrap_or(bytes);
            largest[index] = largest[index].max(bytes);
        }
        total
            .private
            .extend(rollup.as_ref().and_then(|rollup| Some((process.pid, rollup.number("Private_Dirty")?))));
        sums[0] += rollup.and_then(|rollup| rollup.number("Private_Hugetlb")).unwrap_or(0);
        total.processes += 1;
    }
    let [anonymous, shared, file, swap] = std::array::from_fn(|index| sums[index].max(largest[index]));
    Total { resident: anonymous + shared + file, committed: anonymous + shared + swap, ..total }
}
