//! Works out which of its limits a growing process meets first, and when.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use super::history::{ProcessHistory, Sample};
use super::sites::judged_samples;
use super::trend::{self, Point};
use super::verdict::NOISE;
use super::{LimitReport, ProcessReport, Verdict};
use crate::ledger::{Context, Limit, LimitKind};

/// The rates that only some limits go by.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// The part of its growth that is in its RSS. Files in tmpfs, swap and copied pages are not.
    rss_share: f64,
    /// Zero unless it has a limit on its address space, and that grows steadily.
    address_space_bytes_per_s: f64,
}

impl Pace {
    pub fn of(history: &ProcessHistory) -> Self {
        let samples = judged_samples(history);
        let rise =
            |part: fn(&Sample) -> f64| samples.last().map_or(0.0, |last| part(last) - part(&samples[0]));
        let in_all = rise(|sample| sample.live as f64 + sample.free as f64);
        let in_rss = rise(|sample| sample.growth.parts().iter().map(|part| *part as f64).sum());
        let point = |sample: &Sample| Some((sample.time.seconds(), sample.address_space? as f64));
        let sizes: Vec<Point> = samples.iter().filter_map(point).collect();
        let trend = (!trend::is_too_short(&sizes)).then(|| trend::classify(&sizes, NOISE));
        Self {
            rss_share: if in_all > 0.0 { (in_rss / in_all).clamp(0.0, 1.0) } else { 1.0 },
            address_space_bytes_per_s: trend
                .filter(|trend| trend.is_growing())
                .map_or(0.0, |trend| trend.rate),
        }
    }
}

/// Every limit that a process is under, with no forecast yet.
pub fn limits(context: &Context) -> Vec<LimitReport> {
    // An early recording has only the lowest limit of the cgroups.
    let recorded = context.cgroup.as_ref().filter(|_| context.limits.is_empty()).and_then(|cgroup| {
        let bytes = cgroup.limit_bytes?;
        let used_bytes = bytes.saturating_sub(cgroup.headroom_bytes.unwrap_or(bytes));
        Some(Limit { kind: LimitKind::Cgroup, scope: cgroup.limit_path.clone(), bytes, used_bytes })
    });
    let machine = (context.machine_bytes > 0).then(|| Limit {
        kind: LimitKind::Machine,
        scope: None,
        bytes: context.machine_bytes,
        used_bytes: context.machine_bytes.saturating_sub(context.machine_available_bytes),
    });
    let report = |Limit { kind, scope, bytes, used_bytes }| LimitReport {
        kind,
        scope,
        limit_bytes: bytes,
        used_bytes,
        growth_bytes_per_s: 0,
        seconds_left: None,
        is_shared: false,
        is_upper_bound: false,
    };
    context.limits.iter().cloned().chain(recorded).chain(machine).map(report).collect()
}

/// Processes under the same limit use up the same room. Each gets its limits in the order in which it meets them.
pub fn forecast(processes: &mut [ProcessReport]) {
    let key = |limit: &LimitReport| (limit.kind, limit.scope.clone(), limit.limit_bytes);
    let mut totals: BTreeMap<_, (f64, usize)> = BTreeMap::new();
    for process in processes.iter() {
        for limit in &process.limits {
            if let Some(rate) = filling_rate(process, limit) {
                let (sum, count) = totals.entry(key(limit)).or_default();
                (*sum, *count) = (*sum + rate, *count + 1);
            }
        }
    }
    for process in processes {
        let foresee = |limit: &LimitReport| match limit.kind {
            LimitKind::AddressSpace => address_space(process, limit),
            _ => {
                let &(rate, count) = filling_rate(process, limit).and(totals.get(&key(limit)))?;
                Some(LimitReport { is_shared: count > 1, ..limit.filled(limit.room(), rate) })
            }
        };
        let mut limits: Vec<LimitReport> =
            process.limits.iter().map(|limit| foresee(limit).unwrap_or_else(|| limit.clone())).collect();
        let time = |limit: &LimitReport| limit.seconds_left.unwrap_or(f64::INFINITY);
        limits.sort_by(|a, b| time(a).total_cmp(&time(b)).then(a.room().cmp(&b.room())));
        process.seconds_to_limit = limits.first().and_then(|limit| limit.seconds_left);
        process.limits = limits;
    }
}

/// How fast the growth of its memory brings a process toward a limit, if it does.
fn filling_rate(process: &ProcessReport, limit: &LimitReport) -> Option<f64> {
    // A collector does know the machine's size.
    let is_bounded = process.verdict == Verdict::GcSlack
        && !process.limits.iter().any(|limit| {
            limit.kind != LimitKind::Machine
                && limit.kind != LimitKind::AddressSpace
                && limit.room() <= process.machine.available_bytes
        });
    let share = match limit.kind {
        LimitKind::Cgroup | LimitKind::CgroupHigh | LimitKind::Machine => 1.0,
        LimitKind::SlurmJob | LimitKind::SlurmStep | LimitKind::AddressSpace => process.pace.rss_share,
    };
    let rate = process.filling_bytes_per_s as f64 * share;
    (!is_bounded && process.ended.is_none() && process.is_climbing && rate >= 1.0).then_some(rate)
}

/// Mappings that are never touched use up the address space too, so this needs no verdict.
fn address_space(process: &ProcessReport, limit: &LimitReport) -> Option<LimitReport> {
    let rate = process.pace.address_space_bytes_per_s;
    let by_size = (process.ended.is_none() && rate >= 1.0).then(|| limit.filled(limit.room(), rate));
    // A leak may be filling space that was reserved before, as in a thread's arena, and the size then shows no
    // trend. It still cannot have more resident than it may map. Garbage stays inside its heap's reservation.
    let by_rss = filling_rate(process, limit).filter(|_| process.verdict != Verdict::GcSlack).map(|rate| {
        let room = limit.limit_bytes.saturating_sub(process.rss_end_bytes);
        LimitReport { is_upper_bound: true, ..limit.filled(room, rate) }
    });
    match (by_size, by_rss) {
        (Some(by_size), Some(by_rss)) if by_rss.seconds_left < by_size.seconds_left => Some(by_rss),
        (by_size, by_rss) => by_size.or(by_rss),
    }
}

impl LimitReport {
    pub fn room(&self) -> u64 {
        self.limit_bytes.saturating_sub(self.used_bytes)
    }

    fn filled(&self, room: u64, rate: f64) -> Self {
        Self { growth_bytes_per_s: rate as i64, seconds_left: Some(room as f64 / rate), ..self.clone() }
    }
}

impl ProcessReport {
    /// The limit that `seconds_to_limit` counts down to.
    pub fn next_limit(&self) -> Option<&LimitReport> {
        self.limits.first().filter(|limit| limit.seconds_left.is_some())
    }

    /// The lowest limit on its resident memory, if that is below the machine's.
    pub fn lowest_limit(&self) -> Option<&LimitReport> {
        let is_on_memory = |limit: &&LimitReport| limit.kind != LimitKind::AddressSpace;
        let lowest = self.limits.iter().filter(is_on_memory).min_by_key(|limit| limit.limit_bytes);
        lowest.filter(|limit| limit.kind != LimitKind::Machine)
    }
}
