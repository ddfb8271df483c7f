//! Turns the symbols of Julia's compiled code into the names that its own backtraces show.

use super::jit::MODULE;
use crate::stacks::{Frame, Language};

/// What a symbol starts with, by calling convention. It ends in a serial number.
const FUNCTIONS: [&str; 3] = ["julia_", "japi1_", "japi3_"];
/// These only adapt one convention to another.
const ADAPTERS: [&str; 5] = ["jfptr_", "jlplt_", "jlcapi_", "tojlinvoke", "jsysw_"];

/// `frames` are those at one address, the outermost last. Any but Julia's stay as they are.
pub fn tidy(frames: Vec<Frame>) -> Vec<Frame> {
    let Some(outermost) = frames.last() else { return frames };
    let starts_with = |starts: &[&str]| starts.iter().any(|start| outermost.function.starts_with(start));
    let is_generated = outermost.module.as_deref() == Some(MODULE);
    if starts_with(&ADAPTERS)
        && outermost.function.ends_with(|last: char| last.is_ascii_digit() || last == 't')
    {
        return Vec::new();
    }
    if !is_generated && !outermost.file.as_ref().is_some_and(|file| file.ends_with(".jl")) {
        return frames;
    }
    let tidy = |frame: Frame| {
        let file = frame.file.map(|file| file.trim_start_matches("./").to_owned());
        Frame {
            inlined: frame.inlined,
            ..Language::Julia.frame(function(&frame.function).into(), file, frame.line)
        }
    };
    frames.into_iter().map(tidy).collect()
}

fn function(symbol: &str) -> &str {
    let Some(rest) = FUNCTIONS.iter().find_map(|start| symbol.strip_prefix(start)) else {
        return symbol.trim_end_matches(';');
    };
    // A copy for another processor has a suffix after the number.
    let has_serial = |(_, end): &(&str, &str)| end.starts_with(|first: char| first.is_ascii_digit());
    let rest = rest.rsplit_once(".clone_").map_or(rest, |(name, _)| name);
    rest.rsplit_once('_').filter(has_serial).map_or(rest, |(name, _)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_and_serial_numbers_go_and_a_functions_own_digits_stay() {
        let symbols = ["julia_step_2_1234", "japi1_#print#7_55.clone_1", "layer_2;", "julia_push!_9.1"];
        assert_eq!(symbols.map(function), ["step_2", "#print#7", "layer_2", "push!"]);
    }
}
