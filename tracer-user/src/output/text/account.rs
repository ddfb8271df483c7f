//! Where a process's memory is, by category.

use std::io::{self, Write};

use super::printable;
use super::words::CATEGORIES;
use crate::analysis::{ProcessReport, Verdict};
use crate::ledger::Growth;
use crate::output::limits;
use crate::units::{Bytes, Count, Delta, Seconds};

/// Smaller figures are left out of the sentences under the table.
const WORTH_A_MENTION: u64 = 1 << 20;

pub fn write(process: &ProcessReport, to: &mut dyn Write) -> io::Result<()> {
    let (start, end) = (process.rss_start_bytes, process.rss_end_bytes);
    let change = end as i64 - start as i64;
    writeln!(
        to,
        "Resident memory went from {} to {} ({}) in {}",
        Bytes(start),
        Bytes(end),
        Delta(change),
        Seconds(process.duration_s)
    )?;
    let has_shares = change > 0 && process.growth.parts().iter().all(|bytes| *bytes > -change / 100);
    for ((label, growth), before) in
        CATEGORIES.iter().zip(process.growth.parts()).zip(process.before_trace.parts())
    {
        if growth == 0 && before <= 0 {
            continue;
        }
        let share = if has_shares {
            format!("{:3.0}%", (100.0 * growth as f64 / change as f64).abs())
        } else {
            String::new()
        };
        let before = if before > 0 {
            format!("   {:>8} before the trace", Bytes(before as u64))
        } else {
            String::new()
        };
        writeln!(to, "{}", format!("  {label:<20} {:>9} {share}{before}", Delta(growth)).trim_end())?;
    }
    remarks(process).try_for_each(|line| writeln!(to, "{line}"))?;
    writeln!(to)
}

/// What goes under the table.
pub fn remarks(process: &ProcessReport) -> impl Iterator<Item = String> {
    [outside_rss(process), free_heap(process), managed_heap(process), cgroup(process)]
        .into_iter()
        .flatten()
        .chain(limits::usage(process))
}

fn outside_rss(process: &ProcessReport) -> Option<String> {
    let outside = &process.outside_rss;
    let parts = [
        (outside.swap_growth_bytes, "in swap"),
        (outside.copied_on_write_bytes as i64, "copied on write"),
        (outside.memory_files_growth_bytes, "in tmpfs or shared memory files"),
    ];
    let parts = parts.iter().filter(|(bytes, _)| bytes.unsigned_abs() >= WORTH_A_MENTION);
    let parts: Vec<String> = parts.map(|(bytes, what)| format!("{} {what}", Delta(*bytes))).collect();
    (!parts.is_empty()).then(|| format!("Outside RSS: {}.", parts.join(", ")))
}

fn free_heap(process: &ProcessReport) -> Option<String> {
    const ARENAS_SHOWN: usize = 4;
    let free = process.free_heap.as_ref().filter(|free| free.resident_bytes >= WORTH_A_MENTION)?;
    (process.verdict == Verdict::AllocatorRetention).then_some(())?;
    let mut arenas: Vec<_> =
        free.arena_bytes.iter().copied().enumerate().filter(|(_, bytes)| *bytes >= WORTH_A_MENTION).collect();
    arenas.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    let name = |&(index, bytes): &(usize, u64)| match index {
        0 => format!("{} in the main arena", Bytes(bytes)),
        _ => format!("{} in arena {index}", Bytes(bytes)),
    };
    let mut places: Vec<String> = arenas.iter().take(ARENAS_SHOWN).map(name).collect();
    if let Some(rest) = arenas.get(ARENAS_SHOWN..).filter(|rest| !rest.is_empty()) {
        places.push(format!(
            "{} in {}",
            Bytes(rest.iter().map(|arena| arena.1).sum()),
            Count(rest.len() as u64, "other")
        ));
    }
    let older = free.pinned_bytes.saturating_sub(process.sites.iter().map(|site| site.pins_bytes).sum());
    let older =
        (older >= WORTH_A_MENTION).then(|| format!(" Blocks that were not traced pin {}.", Bytes(older)));
    (!places.is_empty())
        .then(|| format!("Free in the heap: {}.{}", places.join(", "), older.unwrap_or_default()))
}

fn managed_heap(process: &ProcessReport) -> Option<String> {
    const NOTABLE_WRAPPERS: i64 = 100;
    let heap = process.managed_heap.as_ref()?;
    let mut text = format!(
        "{} heap: {} reachable ({})",
        heap.runtime,
        Bytes(heap.reachable_bytes),
        Delta(heap.reachable_growth_bytes)
    );
    let list = |growths: &[Growth]| {
        let notable =
            growths.iter().filter(|growth| growth.growth_bytes as i64 >= heap.reachable_growth_bytes / 10);
        let names: Vec<String> = notable
            .map(|growth| format!("{} ({})", printable(&growth.name), Delta(growth.growth_bytes as i64)))
            .collect();
        (heap.reachable_growth_bytes >= WORTH_A_MENTION as i64 / 4 && !names.is_empty())
            .then(|| names.join(", "))
    };
    text.extend(list(&heap.growing_types).map(|names| format!("\n  growing: {names}")));
    text.extend(list(&heap.growing_holders).map(|names| format!("\n  kept by: {names}")));
    for wrappers in
        heap.wrappers.iter().filter(|found| found.reachable_growth.max(found.dead as i64) >= NOTABLE_WRAPPERS)
    {
        let (kept, dead) =
            (Count(wrappers.reachable_growth.max(0) as u64, "more object"), Count(wrappers.dead, "dead one"));
        text += &format!(
            "\n  owning native memory: {}, with {kept} reachable and {dead}",
            printable(&wrappers.class)
        );
    }
    Some(text)
}

fn cgroup(process: &ProcessReport) -> Option<String> {
    let machine = Bytes(process.machine.memory_bytes);
    let cgroup = process.cgroup.as_ref()?;
    let limit = Bytes(cgroup.limit_bytes?);
    let set_on = cgroup
        .limit_path
        .as_ref()
        .filter(|path| **path != cgroup.path)
        .map(|path| format!(", set on {path}"));
    let parts = [
        (cgroup.page_cache_bytes, "page cache"),
        (cgroup.unmapped_shmem_bytes, "unmapped shared memory"),
        (cgroup.kernel_bytes, "kernel"),
    ];
    let parts = parts.iter().filter(|(bytes, _)| *bytes >= WORTH_A_MENTION);
    let parts: Vec<String> = parts.map(|(bytes, what)| format!("{} {what}", Bytes(*bytes))).collect();
    let parts = if parts.is_empty() { String::new() } else { format!(" ({})", parts.join(", ")) };
    let line = format!(
        "Cgroup {} uses {}{parts}. Its limit is {limit}{}; the machine has {machine}.",
        cgroup.path,
        Bytes(cgroup.usage_bytes),
        set_on.unwrap_or_default()
    );
    Some(printable(&line).into_owned())
}
