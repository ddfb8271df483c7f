//! Finds the same line in two builds of a program. Addresses and line numbers move, so lines are grouped by their
//! function, and told apart within it by their order, the size of their blocks and what they call.

use std::collections::BTreeMap;

use super::Figures;
use crate::analysis::{ProcessReport, Report, caller};
use crate::ledger::Memory;
use crate::stacks::{Frame, Language};

/// In one function, so many of the largest lines are compared each with each.
const COMPARED: usize = 200;

struct Line {
    figures: Figures,
    /// The function that its first stack calls from it.
    callee: Option<String>,
}

/// A function, the name of its file, and a sort of memory.
type Place = (String, String, Memory);

/// A frame's name without what a rebuild changes.
pub fn lasting_name(frame: &Frame) -> String {
    let name = frame.function.as_str();
    if let Some((module, _)) = name.rsplit_once("+0x") {
        return module.split(".so").next().unwrap_or(module).to_owned();
    }
    match Language::of(frame) {
        // Closures are numbered through the whole program or class.
        Some(Language::Julia) if name.contains('#') => {
            name.split('#').filter(|part| part.parse::<u32>().is_err()).collect::<Vec<_>>().join("#")
        }
        Some(Language::Java) if name.contains("lambda$") => {
            name.trim_end_matches(|c: char| c.is_ascii_digit()).into()
        }
        Some(Language::Java) => name.split_once("$$Lambda").map_or(name, |(class, _)| class).into(),
        Some(_) => name.into(),
        None => {
            let clones = [" [clone ", ".constprop", ".isra", ".part.", ".cold", ".llvm.", ".lto_priv"];
            name[..clones.iter().filter_map(|mark| name.find(mark)).min().unwrap_or(name.len())].into()
        }
    }
}

/// The lines of each function, in their order.
fn lines(report: &Report) -> BTreeMap<Place, Vec<Line>> {
    let mut places: BTreeMap<Place, BTreeMap<_, Line>> = BTreeMap::new();
    for process in report.processes.iter().map(ProcessReport::telling) {
        for finding in &process.findings {
            let Some(first) = process.sites_of(finding).next() else { continue };
            let frame = finding.frame.as_deref();
            let file = frame.and_then(|frame| frame.file.as_deref()?.rsplit('/').next()).unwrap_or_default();
            let place = (frame.map(lasting_name).unwrap_or_default(), file.to_owned(), first.memory);
            let lines = places.entry(place).or_default();
            let line = lines.entry(frame.map(|frame| (frame.line, &frame.function))).or_insert_with(|| {
                let inner = first.stack.iter().take_while(|inner| Some(&***inner) != frame);
                let figures = Figures { frame: finding.frame.clone(), ..Figures::default() };
                Line { figures, callee: inner.last().map(|callee| lasting_name(callee)) }
            });
            line.figures.retained_bytes += finding.retained_bytes;
            line.figures.resident_bytes += finding.resident_bytes;
            line.figures.growth_bytes_per_s += process.climb_of(finding);
            line.figures.count += process.sites_of(finding).map(|site| site.count).sum::<u64>();
            for site in process.sites_of(finding) {
                let name = caller(&site.stack).map(|caller| lasting_name(caller)).unwrap_or_default();
                let (rate, bytes) = line.figures.callers.entry(name).or_default();
                *rate += if process.climb_of(finding) > 0 { site.growth_bytes_per_s } else { 0 };
                *bytes += site.retained_bytes as i64;
            }
            line.figures.estimated |= process.sites_of(finding).any(|site| site.estimated);
        }
    }
    places.into_iter().map(|(place, lines)| (place, lines.into_values().collect())).collect()
}

/// Zero for lines that look alike.
fn unlikeness(old: &Line, new: &Line) -> (bool, u32) {
    let mean = |line: &Line| (line.figures.retained_bytes as f64 / line.figures.count.max(1) as f64).max(1.0);
    (old.callee != new.callee, ((mean(old) / mean(new)).log2().abs() * 2.0) as u32)
}

/// For each old line, the position of the new one.
fn partners(old: &[Line], new: &[Line]) -> Vec<Option<usize>> {
    if old.len() == new.len() && old.iter().zip(new).all(|(old, new)| unlikeness(old, new) == (false, 0)) {
        return (0..new.len()).map(Some).collect();
    }
    let largest = |lines: &[Line]| {
        let mut positions: Vec<usize> = (0..lines.len()).collect();
        positions.sort_by_key(|position| std::cmp::Reverse(lines[*position].figures.retained_bytes));
        positions.truncate(COMPARED);
        positions
    };
    let number = |line: &Line| line.figures.frame.as_ref().and_then(|frame| frame.line).unwrap_or(0);
    let candidates = largest(new);
    let mut pairs: Vec<(usize, usize)> =
        largest(old).into_iter().flat_map(|from| candidates.iter().map(move |to| (from, *to))).collect();
    pairs.sort_by_cached_key(|&(from, to)| {
        (unlikeness(&old[from], &new[to]), number(&old[from]).abs_diff(number(&new[to])))
    });
    let (mut partners, mut is_taken) = (vec![None; old.len()], vec![false; new.len()]);
    for (from, to) in pairs {
        if partners[from].is_none() && !std::mem::replace(&mut is_taken[to], true) {
            partners[from] = Some(to);
        }
    }
    partners
}

pub fn pairs(before: &Report, after: &Report) -> Vec<(Memory, Option<Figures>, Option<Figures>)> {
    let (mut pairs, mut after) = (Vec::new(), lines(after));
    for (place, old) in lines(before) {
        let new = after.remove(&place).unwrap_or_default();
        let partners = partners(&old, &new);
        let mut new: Vec<Option<Figures>> = new.into_iter().map(|line| Some(line.figures)).collect();
        for (line, partner) in old.into_iter().zip(partners) {
            pairs.push((place.2, Some(line.figures), partner.and_then(|position| new[position].take())));
        }
        pairs.extend(new.into_iter().flatten().map(|figures| (place.2, None, Some(figures))));
    }
    for (place, new) in after {
        pairs.extend(new.into_iter().map(|line| (place.2, None, Some(line.figures))));
    }
    pairs
}
