//! The verdict on a process with a collected heap, whose total also counts garbage.

use super::{Judgement, MIB, NOTABLE, committed_trend, judgement};
use crate::analysis::history::ProcessHistory;
use crate::analysis::managed::{Managed, Role};
use crate::analysis::sites::{Assessed, judged_samples};
use crate::analysis::trend::{Point, Trend};
use crate::analysis::{Shape, Verdict};
use crate::units::Bytes;

const NOTABLE_GARBAGE: f64 = 16.0 * MIB;
const NATIVE: &str = "Native memory keeps growing.";

/// `live` is the process's total, and `trend` is its trend. It gives nothing where those can be taken as they are.
pub fn judge(
    history: &ProcessHistory,
    managed: &Managed,
    sites: &[Assessed],
    live: &[Point],
    trend: &Trend,
) -> Option<Judgement> {
    let runtime = history.latest.context.runtime.as_deref()?;
    let with = |role| sites.iter().filter(move |site| site.role == role);
    let native = || with(Role::Native).filter(|site| site.is_evidence()).map(|site| site.trend);
    let (native_rise, native_rate): (f64, f64) =
        (native().map(|found| found.rise).sum(), native().map(|found| found.rate).sum());
    let suppressed_rate: f64 =
        with(Role::Collected).filter(|site| site.is_suppressed).map(|site| site.trend.rate).sum();
    let objects = managed.live.map(|objects| match suppressed_rate > objects.rate / 2.0 {
        true => Trend { shape: Shape::Flat, ..objects },
        false => objects,
    });
    if let Some(objects) = objects.filter(|objects| objects.is_growing() && objects.rise >= NOTABLE) {
        let reason = if native_rate > objects.rate {
            NATIVE.into()
        } else {
            format!("Reachable {runtime} objects keep growing.")
        };
        return Some(judgement(Verdict::Leak, objects.rate + native_rate, reason));
    }

    let garbage: f64 = with(Role::Collected).filter(|site| !site.is_suppressed).map(|site| site.most).sum();
    (garbage >= NOTABLE).then_some(())?;
    // A collector's own tables grow with the heap that it has touched.
    if native_rise >= NOTABLE.max(garbage / 100.0) {
        let has_room = trend.is_growing()
            || (trend.rise.max(trend.fall) >= native_rise / 2.0 && garbage >= trend.fall / 2.0);
        return has_room.then(|| judgement(Verdict::Leak, native_rate, NATIVE));
    }
    let growth = live.iter().map(|point| point.1).fold(f64::MIN, f64::max) - live[0].1;
    (garbage >= growth.max(trend.fall) / 4.0).then_some(())?;

    let Some(objects) = objects else {
        let is_bounded = matches!(trend.shape, Shape::Cyclic | Shape::Flat);
        return (!is_bounded).then(|| judgement(Verdict::Inconclusive, trend.rate, cannot_tell(runtime)));
    };
    let is_large = garbage >= NOTABLE_GARBAGE.max(history.latest.account.now.anonymous as f64 / 10.0);
    Some(match objects.shape {
        Shape::Unclear | Shape::Growing if objects.rise >= garbage / 100.0 => {
            let reason = format!(
                "Reachable {runtime} objects have grown, and it is too early to tell how far; trace it for longer."
            );
            judgement(Verdict::Inconclusive, objects.rate, reason)
        }
        Shape::Plateau if objects.rise >= garbage / 2.0 => {
            let reason = format!(
                "Reachable {runtime} objects grew by {}, and then stopped.",
                Bytes(objects.rise as u64)
            );
            judgement(Verdict::Plateau, 0.0, reason)
        }
        _ if is_large || trend.is_growing() => {
            let (garbage, reachable) = (Bytes(garbage as u64), Bytes(managed.live_bytes));
            let reason = format!(
                "Dead objects hold up to {garbage} until {runtime}'s collector runs. The live ones take {reachable}, and are no longer growing."
            );
            let committed = committed_trend(judged_samples(history));
            judgement(Verdict::GcSlack, if committed.is_growing() { committed.rate } else { 0.0 }, reason)
        }
        _ => judgement(Verdict::Stable, 0.0, format!("Reachable {runtime} objects are not growing.")),
    })
}

pub fn cannot_tell(runtime: &str) -> String {
    format!(
        "Memory that {runtime} manages has grown, and leakbpf cannot tell live objects there from dead ones; see \
         whether it falls after a full collection."
    )
}
