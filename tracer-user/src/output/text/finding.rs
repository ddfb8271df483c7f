//! The findings of one process, and its holders at the peak.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::paint::STRONG;
use super::{printable, stack, words};
use crate::analysis::{Ended, Finding, Kind, ProcessReport, Shape, Site, is_users_code};
use crate::ledger::{LimitKind, Memory};
use crate::units::{Bytes, Count, Delta, Seconds};

/// Every program touches a few pages of its stack and data, which is noise beside any real finding.
const SMALLEST_PAGES_FINDING: u64 = 64 << 10;
/// A finding under that size is also noise if the first is so many times larger, unless it grows.
const DWARFED: u64 = 1000;

pub fn write_all(process: &ProcessReport, top: usize, to: &mut dyn Write) -> io::Result<()> {
    let sites =
        |finding: &Finding| finding.sites.iter().map(|index| &process.sites[*index]).collect::<Vec<_>>();
    let is_untouched = |finding: &&Finding| {
        sites(finding)
            .iter()
            .all(|site| site.kind == Kind::Mapping && site.resident_bytes + site.swapped_bytes == 0)
    };
    let (untouched, held): (Vec<_>, Vec<_>) = process.findings.iter().partition(is_untouched);
    let is_noise = |finding: &Finding| {
        let is_dwarfed =
            finding.retained_bytes < held[0].retained_bytes / DWARFED && process.climb_of(finding) == 0;
        finding.retained_bytes < SMALLEST_PAGES_FINDING
            && (sites(finding)[0].kind == Kind::Pages || is_dwarfed)
    };
    let shown: Vec<&Finding> = held.iter().copied().filter(|finding| !is_noise(finding)).take(top).collect();

    for (number, finding) in (1..).zip(&shown) {
        write_one(number, finding, &sites(finding), process.peak.rss_bytes, to)?;
    }
    let retained = |findings: &[&Finding]| findings.iter().map(|finding| finding.retained_bytes).sum::<u64>();
    let mut remarks = Vec::new();
    if held.is_empty() {
        remarks.push(words::no_sites(process).into());
    } else if held.len() > shown.len() {
        let rest = Count((held.len() - shown.len()) as u64, "lesser finding");
        remarks.push(format!("Not shown: {rest}, retaining {}.", Bytes(retained(&held) - retained(&shown))));
    }
    if let Some(largest) = untouched.first() {
        let (bytes, place) = (Bytes(retained(&untouched)), stack::place(largest.frame.as_deref()));
        let is_limited = process.limits.iter().any(|limit| limit.kind == LimitKind::AddressSpace);
        let cost = if is_limited { "counts against its address-space limit" } else { "costs nothing" };
        remarks.push(format!("Mapped and not resident, which {cost}: {bytes}, most of all from {place}."));
    }
    remarks.iter().try_for_each(|remark| writeln!(to, "{remark}"))?;
    if remarks.is_empty() { Ok(()) } else { writeln!(to) }
}

fn write_one(
    number: usize,
    finding: &Finding,
    sites: &[&Site],
    most: u64,
    to: &mut dyn Write,
) -> io::Result<()> {
    let first = sites[0];
    writeln!(
        to,
        "{number}. {STRONG}{}{STRONG:#}    {}    {}",
        stack::place(finding.frame.as_deref()),
        figures(finding, sites, most),
        threads(sites)
    )?;
    stack::lines(&first.stack, first.truncated).iter().try_for_each(|line| writeln!(to, "     {line}"))?;
    if sites.len() > 1 {
        let others = Count(sites.len() as u64 - 1, "other stack");
        writeln!(
            to,
            "     and {others} through the same place, retaining {}",
            Bytes(finding.retained_bytes - first.retained_bytes)
        )?;
    }
    let toucher = first.touched_by.iter().flatten().find(|frame| is_users_code(frame));
    if let Some(toucher) =
        toucher.filter(|toucher| finding.frame.as_ref().is_none_or(|own| own.function != toucher.function))
    {
        writeln!(to, "     first touched at {}", stack::place(Some(toucher)))?;
    }
    caveat(first).iter().try_for_each(|caveat| writeln!(to, "     {caveat}"))?;
    writeln!(to)
}

/// Why a site's stack may not be the cause.
pub fn caveat(site: &Site) -> Option<&'static str> {
    match site.memory {
        Memory::HeapPages => {
            Some("this stack extended the heap; the blocks that are kept there may be another's")
        }
        Memory::PoolPages if !site.awaits_collection => Some(
            "this stack first used these pages of the runtime's heap; objects kept there may be another's",
        ),
        _ => None,
    }
}

/// No estimate can be more than `most`.
pub fn figures(finding: &Finding, sites: &[&Site], most: u64) -> String {
    let sum = |field: fn(&Site) -> u64| sites.iter().map(|site| field(site)).sum::<u64>();
    let (count, retained) = (sum(|site| site.count), finding.retained_bytes);
    let noun = match sites[0].memory {
        Memory::Blocks => "block",
        Memory::Mappings => "mapping",
        Memory::SharedFiles => "shared memory file",
        Memory::TouchedPages => "touched page",
        Memory::HeapPages => "heap page",
        Memory::CopiedPages => "copied page",
        Memory::PoolPages => "page",
    };
    let is_estimate = sites.iter().any(|site| site.estimated);
    let mut size = Bytes(retained).to_string();
    if is_estimate {
        let [low, high] = [0, 1].map(|end| {
            sites.iter().map(|site| site.interval_bytes.map_or(site.retained_bytes, |ends| ends[end])).sum()
        });
        let ends = [low, most.max(retained).min(high)].map(|end| Bytes(end).to_string());
        size = if ends[0] == ends[1] {
            format!("~{size}")
        } else {
            format!("~{size} ({} to {})", ends[0], ends[1])
        };
    }
    let mut parts = vec![if is_estimate { size } else { format!("{size} in {}", Count(count, noun)) }];
    if sites[0].awaits_collection {
        return format!("{}, mostly dead and waiting for the collector", parts[0]);
    }
    let is_much = |bytes: u64| bytes > retained / 10;
    if is_much(retained.saturating_sub(finding.resident_bytes)) {
        parts.push(format!("{} resident", Bytes(finding.resident_bytes)));
    }
    for (bytes, words) in [
        (sum(|site| site.swapped_bytes), "in swap"),
        (sum(|site| site.replacing_bytes), "in place of older blocks"),
    ] {
        parts.extend(is_much(bytes).then(|| format!("{} {words}", Bytes(bytes))));
    }
    parts.extend(match sites[0].trend {
        Shape::Growing => Some(format!("{}/s", Delta(finding.growth_bytes_per_s))),
        Shape::Plateau => Some("no longer growing".into()),
        Shape::Cyclic => Some("rises and falls".into()),
        Shape::Flat | Shape::Unclear => None,
    });
    if sites[0].memory == Memory::Blocks && count > 1 && !is_estimate {
        let freed = sum(|site| site.allocations).saturating_sub(count);
        parts.push(if freed == 0 { "none freed".into() } else { format!("{} freed", Count(freed, "other")) });
    }
    let pins = sum(|site| site.pins_bytes);
    parts.extend((pins >= 1 << 20).then(|| format!("pins {} of free heap", Bytes(pins))));
    parts.join(", ")
}

pub fn threads(sites: &[&Site]) -> String {
    let mut shares = BTreeMap::new();
    for share in sites.iter().flat_map(|site| &site.threads) {
        *shares.entry((share.tid, &share.name)).or_insert(0) += share.retained_bytes;
    }
    let Some(((tid, name), _)) = shares.iter().max_by_key(|(_, bytes)| **bytes) else { return String::new() };
    let others = (shares.len() > 1).then(|| format!(" and {}", Count(shares.len() as u64 - 1, "other")));
    format!("thread {} ({}){}", printable(name), tid.0, others.unwrap_or_default())
}

/// For a process that has ended.
pub fn write_peak(process: &ProcessReport, top: usize, to: &mut dyn Write) -> io::Result<()> {
    let (Some(ended), Some(peak)) = (process.ended, &process.at_peak) else { return Ok(()) };
    let (most, at_end) = (Bytes(process.peak.rss_bytes), process.held_bytes());
    if peak.held_bytes() > at_end + at_end / 8 + SMALLEST_PAGES_FINDING {
        writeln!(
            to,
            "Resident memory peaked at {most}. The largest holders, after {}:\n",
            Seconds(peak.duration_s)
        )?;
        write_all(peak, top, to)
    } else if ended == Ended::Exit {
        writeln!(to, "Resident memory peaked at {most}.\n")
    } else {
        Ok(())
    }
}
