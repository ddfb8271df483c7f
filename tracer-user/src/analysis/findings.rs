//! Joins the sites that have one cause: the same line of the user's code, holding the same sort of memory in the
//! same way.

use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Finding, Shape, Site};
use crate::ledger::Memory;
use crate::stacks::{Frame, Language, is_in_library, is_in_runtime};

pub fn is_users_code(frame: &Frame) -> bool {
    !is_in_library(frame)
}

/// The innermost frame that is the user's and has a line, or else the best that there is.
pub fn headline(stack: &[Arc<Frame>]) -> Option<&Arc<Frame>> {
    let find = |wanted: &dyn Fn(&Frame) -> bool| stack.iter().find(|frame| wanted(frame));
    // An installed program is nobody's own code, and its innermost library says more than its main loop.
    let is_installed = |frame: &Frame| {
        frame.module_directory.as_deref().is_some_and(|path| matches!(path, "/usr/bin" | "/usr/sbin"))
    };
    find(&|frame| is_users_code(frame) && (frame.line.is_some() || Language::of(frame).is_some()))
        .or_else(|| find(&|frame| is_users_code(frame) && !is_installed(frame)))
        .or_else(|| find(&|frame| Language::of(frame).is_some() && !is_in_runtime(frame)))
        .or_else(|| find(&|frame| !is_in_runtime(frame)))
        .or_else(|| find(&|frame| Language::of(frame).is_some()))
        .or_else(|| find(&|frame| frame.module.as_ref().is_some_and(|module| !module.starts_with("libc.so"))))
        .or(stack.first())
}

/// The next function of the user's beyond the headline.
pub fn caller(stack: &[Arc<Frame>]) -> Option<&Arc<Frame>> {
    let headline = headline(stack)?;
    stack
        .iter()
        .skip_while(|frame| !Arc::ptr_eq(frame, headline))
        .find(|frame| frame.function != headline.function && is_users_code(frame))
}

/// What sites with one cause have in common.
pub fn cause(stack: &[Arc<Frame>], memory: Memory) -> impl Hash + Eq {
    (headline(stack).map(|frame| (&frame.function, &frame.file, frame.line)), memory)
}

/// In the order of each finding's first site.
pub fn group(sites: &[Site]) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    let mut positions = FxHashMap::default();
    for (index, site) in sites.iter().enumerate().filter(|(_, site)| !site.suppressed) {
        let frame = headline(&site.stack);
        let cause = (cause(&site.stack, site.memory), site.trend == Shape::Growing);
        let position = *positions.entry(cause).or_insert(findings.len());
        if position == findings.len() {
            findings.push(Finding {
                frame: frame.cloned(),
                retained_bytes: 0,
                resident_bytes: 0,
                growth_bytes_per_s: 0,
                sites: Vec::new(),
            });
        }
        let finding = &mut findings[position];
        finding.retained_bytes += site.retained_bytes;
        finding.resident_bytes += site.resident_bytes;
        finding.growth_bytes_per_s += site.growth_bytes_per_s;
        finding.sites.push(index);
    }
    findings
}
