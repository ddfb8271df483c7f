//! Growth that the user knows about. Such sites stay in the report, marked, and do not count toward a verdict.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use wildmatch::WildMatch;

use crate::stacks::{Frame, NamedStack};

#[derive(Default)]
pub struct Suppressions(Vec<(WildMatch, AtomicBool)>);

impl Suppressions {
    /// One pattern a line. LeakSanitizer's `leak:` prefix is accepted.
    pub fn add(&mut self, text: &str) {
        let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']).map(str::trim);
        let patterns =
            lines.filter(|line| !line.starts_with('#')).map(|line| line.split(" #").next().unwrap_or(line));
        let patterns = patterns.map(|line| line.strip_prefix("leak:").unwrap_or(line).trim());
        self.0.extend(
            patterns
                .filter(|pattern| !pattern.is_empty())
                .map(|pattern| (WildMatch::new(pattern), AtomicBool::new(false))),
        );
    }

    pub fn matches(&self, stack: &NamedStack) -> bool {
        self.0.iter().any(|(pattern, _)| stack.frames.iter().any(|frame| matches_frame(pattern, frame)))
    }

    /// Takes note of the patterns that match one of `stacks`.
    pub fn try_on<'a>(&self, stacks: impl Iterator<Item = &'a NamedStack> + Clone) {
        for (pattern, is_used) in self.0.iter().filter(|(_, is_used)| !is_used.load(Relaxed)) {
            is_used.fetch_or(
                stacks.clone().flat_map(|stack| &stack.frames).any(|frame| matches_frame(pattern, frame)),
                Relaxed,
            );
        }
    }

    /// The patterns that have matched nothing that they were tried on, which are probably misspelt.
    pub fn unused(&self) -> Vec<String> {
        self.0
            .iter()
            .filter(|(_, is_used)| !is_used.load(Relaxed))
            .map(|(pattern, _)| pattern.to_string())
            .collect()
    }
}

fn matches_frame(pattern: &WildMatch, frame: &Frame) -> bool {
    let without_parameters = frame.function.split('(').next();
    let files = || frame.file.iter().flat_map(|path| [path, path.rsplit('/').next().unwrap_or(path)]);
    [Some(frame.function.as_str()), without_parameters, frame.module.as_deref()]
        .into_iter()
        .flatten()
        .any(|name| pattern.matches(name))
        || files().any(|file| {
            pattern.matches(file) || frame.line.is_some_and(|line| pattern.matches(&format!("{file}:{line}")))
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::tests::stack;

    fn suppresses(text: &str) -> bool {
        let mut suppressions = Suppressions::default();
        suppressions.add(text);
        suppressions.matches(&stack(&["cache::fill(int)", "main"]))
    }

    #[test]
    fn a_pattern_names_a_function_a_file_a_line_or_a_module() {
        for pattern in ["cache::fill", "cache::*", "leak:main", "app.c", "/src/app.c", "app.c:11", "app"] {
            assert!(suppresses(pattern), "{pattern}");
        }
        for pattern in ["fill", "app.c:99", "# main", "leak:", ""] {
            assert!(!suppresses(pattern), "{pattern}");
        }
    }

    #[test]
    fn a_file_from_another_editor_reads_like_a_clean_one() {
        assert!(suppresses("\u{feff}main\r\n"));
        assert!(suppresses("# known\r\n\r\n  leak: main \t # since the start\r\n"));
    }
}
