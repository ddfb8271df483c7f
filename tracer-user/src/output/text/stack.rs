//! A stack in a few lines: runs of library frames and recursion are folded, and long names are shortened.

use std::sync::Arc;

use super::printable;
use crate::analysis::is_users_code;
use crate::stacks::{Frame, Language, is_in_runtime};
use crate::units::Count;

pub const CUT: &str = "... cut: the rest of the stack is not known";
const MAX_LINES: usize = 16;
const NAME_WIDTH: usize = 60;

enum Line<'a> {
    Frame(&'a Frame),
    Folded(String),
}

/// "train.c:19 in validate"
pub fn place(frame: Option<&Frame>) -> String {
    let Some(frame) = frame else { return "an unknown stack".into() };
    let text = match (frame.line, location(frame)) {
        (Some(_), location) => format!("{location} in {}", shorten(&frame.function)),
        (None, location) if location.is_empty() => shorten(&frame.function),
        (None, location) => format!("{} in {location}", shorten(&frame.function)),
    };
    printable(&text).into_owned()
}

pub fn location(frame: &Frame) -> String {
    match (&frame.file, frame.line, &frame.module) {
        (Some(file), Some(line), _) => format!("{}:{line}", file.rsplit('/').next().unwrap_or(file)),
        (Some(file), None, _) if Language::of(frame).is_some() => {
            file.rsplit('/').next().unwrap_or(file).into()
        }
        (_, _, Some(module)) if !frame.function.starts_with(&format!("{module}+")) => module.clone(),
        _ => String::new(),
    }
}

/// Leaves out what is between brackets in a name that is too long, and then the start of it.
pub fn shorten(name: &str) -> String {
    if name.chars().count() <= NAME_WIDTH {
        return name.into();
    }
    let (mut short, mut depth) = (String::new(), 0_usize);
    for c in name.chars() {
        match c {
            '<' | '(' if short.is_empty() || short.ends_with("operator") => short.push(c),
            '<' | '(' => {
                short.extend((depth == 0).then_some([c, '…']).into_iter().flatten());
                depth += 1;
            }
            '>' | ')' if depth > 0 => {
                depth -= 1;
                short.extend((depth == 0).then_some(c));
            }
            _ => short.extend((depth == 0).then_some(c)),
        }
    }
    match short.chars().count().checked_sub(NAME_WIDTH) {
        None | Some(0) => short,
        Some(excess) => std::iter::once('…').chain(short.chars().skip(excess + 1)).collect(),
    }
}

pub fn lines(stack: &[Arc<Frame>], is_cut: bool) -> Vec<String> {
    // Outside the first frame of a language, its runtime's native frames only pass calls on.
    let first_managed = stack.iter().position(|frame| Language::of(frame).is_some()).unwrap_or(stack.len());
    let is_plumbing =
        |index, frame: &Frame| index > first_managed && Language::of(frame).is_none() && is_in_runtime(frame);
    let stack: Vec<&Arc<Frame>> = (0..)
        .zip(stack)
        .filter(|(index, frame)| !is_plumbing(*index, frame))
        .map(|(_, frame)| frame)
        .collect();
    // What lies beyond the user's outermost frame only starts the thread.
    let end = stack
        .iter()
        .rposition(|frame| is_users_code(frame))
        .filter(|_| !is_cut)
        .map_or(stack.len(), |last| last + 1);
    let folds_libraries = stack.iter().any(|frame| is_users_code(frame) && frame.line.is_some());
    let is_foldable = |frame: &Frame| is_in_runtime(frame) || (folds_libraries && !is_users_code(frame));
    let mut lines = Vec::new();
    let mut shown = Vec::new();
    for run in stack[..end].chunk_by(|a, b| a == b || (is_foldable(a) && is_foldable(b))) {
        let (first, last) = (&run[0], &run[run.len() - 1]);
        let folded =
            |count: usize, what: &str| Line::Folded(format!("... {} {what}", Count(count as u64, "frame")));
        match run.len() {
            ..=3 => lines.extend(run.iter().map(|frame| Line::Frame(frame))),
            count if !is_foldable(first) => {
                lines.extend([Line::Frame(first), folded(count - 1, "more of the same")])
            }
            count => {
                lines.extend([Line::Frame(first), folded(count - 2, "of library code"), Line::Frame(last)])
            }
        }
        shown.push((lines.len(), run.len()));
    }
    if let Some(first_hidden) = shown.iter().position(|(line_count, _)| *line_count > MAX_LINES) {
        lines.truncate(shown[first_hidden - 1].0);
        let hidden: usize = shown[first_hidden..].iter().map(|(_, frames)| frames).sum();
        lines.push(Line::Folded(format!("... {}", Count(hidden as u64, "outer frame"))));
    }
    if is_cut {
        lines.push(Line::Folded(CUT.into()));
    }

    let name = |frame: &Frame| printable(&shorten(&frame.function)).into_owned();
    let width = lines
        .iter()
        .map(|line| if let Line::Frame(frame) = line { name(frame).chars().count() } else { 0 })
        .max();
    let width = width.unwrap_or(0).max(20);
    let show = |line: &Line| match line {
        Line::Frame(frame) => {
            format!("{:width$}  {}", name(frame), printable(&location(frame))).trim_end().to_owned()
        }
        Line::Folded(text) => text.clone(),
    };
    lines.iter().map(show).collect()
}
