//! Feeds arbitrary bytes to the parsers that read what others control. `tests/fuzz` drives them with libFuzzer,
//! and the test below with seeded damage.

use std::path::Path;
use std::sync::Arc;

use crate::allocator::Allocator;
use crate::analysis::{self, Suppressions, diff};
use crate::host::{self, Fetch, PageBytes, Pages, Peek, Root};
use crate::ids::Address;
use crate::output::{Document, Format, Split, Style};
use crate::stacks::Module;
use crate::{arch, probes, recording, runtimes};

const RECORDING: &[u8] = include_bytes!("../../tests/recordings/version-1.leakbpf");

pub struct Parser {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// A sound input.
    pub seed: Vec<u8>,
}

pub fn parsers() -> [Parser; 8] {
    let mut vdso = Vec::new();
    let _ = host::own_vdso().map(|file| host::map(&file).map(|bytes| vdso.extend(&*bytes)));
    let entries = recording::unpack(RECORDING).take(3).collect::<Vec<_>>().join(&b'\n');
    let jitdump = [&b"DTiJ\x01\0\0\0\x10\0\0\0\0\0\0\0"[..], &[0, 0, 0, 0, 60], &[0; 51], b"run\0"].concat();
    let prologue = b"\xf3\x0f\x1e\xfa\x48\x85\xff\x74\x0a\x55\x48\x83\xec\x18\x48\x83\xc4\x18\x5d\xc3";
    let procfs =
        b"1000-3000 r-xp 00002000 fe:00 77 /a.so (deleted)\n/kubepods/pod0a1b/slurm/job_81/step_0\nRANK=3\0";
    let words = (0..64_u16).flat_map(|index| (0x1000 + index * index % 64 * 16).to_le_bytes());
    let parser = |name, run, seed| Parser { name, run, seed };
    [
        parser("elf", elf as fn(&[u8]), vdso),
        parser("code", code, prologue.to_vec()),
        parser("recording", recording_json, entries),
        parser("text", text, b"leak:cache::* # known\r\nnode[01-03,7],login".to_vec()),
        parser("record", record, [&[8, 0][..], &[1; 120]].concat()),
        parser("jit", runtimes::fuzz, [&jitdump[..], b"\n1000 20 JS:*load /app/main.js:4:14\n"].concat()),
        parser("procfs", host::fuzz, procfs.to_vec()),
        parser("heap", heap, words.collect()),
    ]
}

pub fn parser(name: &str) -> Option<Parser> {
    parsers().into_iter().find(|parser| parser.name == name)
}

fn elf(bytes: &[u8]) {
    let open =
        |bytes: &[u8]| Module::open(host::file_of(bytes)?, Path::new("/a"), Arc::new(Root::own().ok()?)).ok();
    let mut linked = bytes.to_vec();
    arch::object::link(&mut linked, 64);
    for module in [open(bytes), open(&linked)].into_iter().flatten() {
        let _ = (Allocator::of(&module, &[]), runtimes::detect(&module), module.interpreter());
        for function in module.functions(true, |_| true).iter().take(8) {
            module.jump_targets(&function.addresses);
            function
                .addresses
                .clone()
                .step_by(7)
                .take(16)
                .for_each(|address| _ = module.rule(address, address % 2 == 0));
        }
    }
}

fn code(bytes: &[u8]) {
    let needs = arch::prologue::Needs {
        arguments: 1,
        is_release: bytes.len().is_multiple_of(2),
        fails_with_null: true,
    };
    let places = arch::prologue::probe_places(bytes, 0, needs, &|_| None);
    assert!(
        places.iter().all(|place| place.at <= bytes.len() as u64),
        "a probe would lie outside its function"
    );
    let exits = arch::flow::exits(bytes, 0);
    assert!(exits.returns.iter().all(|at| *at < bytes.len() as u64));
    exits.returns.iter().take(4).for_each(|at| _ = arch::last_branch::find(bytes, 0, *at, &[]));
    (0..bytes.len().min(16)).for_each(|resume| _ = arch::epilogue::rule(bytes, resume, resume % 2 == 0));
}

/// The entries of a recording, unpacked, one on a line. No damage would get past their checksums otherwise.
fn recording_json(bytes: &[u8]) {
    let Ok(found) = recording::read(&recording::pack(bytes.split(|byte| *byte == b'\n'))[..]) else { return };
    let report = analysis::report(&found.trace, &Suppressions::default());
    let style = Style { split: Some(Split::Thread), ..Style::default() };
    for format in [Format::Text, Format::Json, Format::Folded, Format::Html, Format::Pprof] {
        let _ = report.write(format, style, &mut std::io::sink());
    }
    let _ = diff::compare(&report, &report).write(Format::Text, style, &mut std::io::sink());
}

fn text(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    Suppressions::default().add(&text);
    let _ =
        (analysis::expand_hosts(&text), crate::units::parse_size(&text), crate::units::parse_duration(&text));
    assert!(!crate::output::printable(&text).contains(char::is_control));
}

/// A memory that is the same pages over and over, and so is full of cycles.
struct Repeated(Vec<u64>);

impl Pages for Repeated {
    fn read_page(&self, start: Address, _: Fetch, into: &mut PageBytes) -> bool {
        let bytes: &[u8] = bytemuck::cast_slice(&self.0);
        into.copy_from_slice(&bytes[start.0 as usize % bytes.len()..][..size_of::<PageBytes>()]);
        true
    }
}

fn heap(bytes: &[u8]) {
    // Most are small, and so make pointers and counts that lead somewhere.
    let words = bytes.chunks_exact(2).map(|pair| u64::from(u16::from_le_bytes([pair[0], pair[1]])));
    let words = words.map(|word| if word % 61 == 60 { !word } else { word });
    let count = (bytes.len() / 2).max(1).next_multiple_of(size_of::<PageBytes>() / 8);
    let pages = Repeated(words.cycle().chain(std::iter::repeat(0)).take(count).collect());
    let mut memory = Peek::new(&pages, 16, Fetch::Nothing);
    runtimes::fuzz_memory(&mut memory);
    host::fuzz_arenas(&mut memory);
}

fn record(bytes: &[u8]) {
    probes::Record::decode(bytes);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    #[test]
    fn the_seeds_are_sound() {
        let file = host::file_of(&parser("elf").unwrap().seed).unwrap();
        assert!(Module::open(file, Path::new("/a"), Arc::new(Root::own().unwrap())).is_ok());
        let packed = recording::pack(parser("recording").unwrap().seed.split(|byte| *byte == b'\n'));
        assert_eq!(recording::read(&packed[..]).unwrap().trace.history.processes().count(), 1);
    }

    #[test]
    fn no_damage_makes_a_parser_panic() {
        let (parsers, mut runner) = (parsers(), proptest::test_runner::TestRunner::new(crate::seeded(4000)));
        let damage =
            prop::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), b'0'..=b'9', Just(0xff)]), 1..12);
        let outcome = runner.run(&(any::<Index>(), damage), |(parser, damage)| {
            let parser = parser.get(&parsers);
            let mut input = parser.seed.clone();
            damage.iter().for_each(|(at, byte)| *at.get_mut(&mut input) = *byte);
            (parser.run)(&input);
            Ok(())
        });
        outcome.unwrap();
    }

    #[test]
    fn no_number_in_a_recording_makes_a_report_panic() {
        let seed = String::from_utf8(parser("recording").unwrap().seed).unwrap();
        let is_digit = |at: usize| seed.as_bytes()[at].is_ascii_digit();
        for start in (1..seed.len()).filter(|at| is_digit(*at) && !is_digit(at - 1)).take(400) {
            let rest = seed[start..].trim_start_matches(|c: char| c.is_ascii_digit());
            for number in [0, u32::MAX.into(), i64::MAX as u64, u64::MAX] {
                recording_json(format!("{}{number}{rest}", &seed[..start]).as_bytes());
            }
        }
    }
}
