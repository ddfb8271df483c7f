//! Parses a jitdump: a header, and then records that each start with a type, a length and a time.

use std::sync::Arc;

use bytes::Buf;

use super::Function;

const MAGIC: u32 = 0x4a69_5444;
const LOAD: u32 = 0;
const LINES: u32 = 2;
const RECORD_HEAD: usize = 16;
/// V8 and LLVM move the addresses of lines by the ELF header that `perf inject` will put before the code.
const ELF_HEADER: u64 = 0x40;

#[derive(Default)]
pub struct Parser {
    has_header: bool,
    /// The lines of a function come before it, with its address.
    lines: Option<(u64, Vec<Line>)>,
}

type Line = (u64, Arc<str>, u32);

fn text<'a>(bytes: &mut &'a [u8]) -> Option<std::borrow::Cow<'a, str>> {
    let (text, rest) = bytes.split_at(bytes.iter().position(|byte| *byte == 0)?);
    *bytes = &rest[1..];
    Some(String::from_utf8_lossy(text))
}

impl Parser {
    /// It also gives how many bytes were in whole records.
    pub fn parse(&mut self, bytes: &[u8]) -> (Vec<Function>, usize) {
        let (mut functions, mut rest) = (Vec::new(), bytes);
        while let Some([sort, second, third]) = rest.get(..12).map(bytemuck::pod_read_unaligned::<[u32; 3]>)
            && (self.has_header || sort == MAGIC)
            && let Some((record, after)) =
                rest.split_at_checked(if self.has_header { second } else { third } as usize)
            && let Some(body) = record.get(RECORD_HEAD..)
        {
            match sort {
                LOAD => functions.extend(self.load(body)),
                LINES => self.lines = lines(body),
                _ => {}
            }
            (self.has_header, rest) = (true, after);
        }
        (functions, bytes.len() - rest.len())
    }

    fn load(&mut self, body: &[u8]) -> Option<Function> {
        let (head, mut rest) = body.split_at_checked(40)?;
        let [_ids, _, start, length, _serial] = bytemuck::pod_read_unaligned::<[u64; 5]>(head);
        let mut lines = self.lines.take().filter(|(address, _)| *address == start).unwrap_or_default().1;
        if lines.iter().all(|(address, ..)| address.wrapping_sub(start) >= ELF_HEADER) {
            lines.iter_mut().for_each(|(address, ..)| *address = address.wrapping_sub(ELF_HEADER));
        }
        lines.sort_by_key(|(address, ..)| *address);
        Some(Function { start, length, name: text(&mut rest)?.into(), lines })
    }
}

fn lines(mut body: &[u8]) -> Option<(u64, Vec<Line>)> {
    let (start, count) = (body.try_get_u64_le().ok()?, body.try_get_u64_le().ok()?);
    let mut file: Arc<str> = "".into();
    let line = |_| {
        let (address, line) = (body.try_get_u64_le().ok()?, body.try_get_u64_le().ok()? as u32);
        // A name of the one byte 0xff stands for the last one.
        let is_repeated = body.starts_with(&[0xff, 0]);
        let name = text(&mut body)?;
        if !is_repeated && *name != *file {
            file = name.into();
        }
        Some((address, Arc::clone(&file), line))
    };
    Some((start, (0..count).map(line).collect::<Option<_>>()?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn record(sort: u32, words: &[u64], tail: &[u8]) -> Vec<u8> {
        let length = (RECORD_HEAD + words.len() * 8 + tail.len()) as u32;
        [bytemuck::cast_slice(&[sort, length, 0, 0]), bytemuck::cast_slice(words), tail].concat()
    }

    fn dump() -> Vec<u8> {
        let header = bytemuck::cast_slice(&[MAGIC, 1, 40, 62, 0, 0, 0, 0, 0, 0]).to_vec();
        [
            header,
            record(LINES, &[0x1000, 1, 0x1008, 7], b"app.js\0"),
            record(LOAD, &[0, 0, 0x1000, 32, 1], b"run\0"),
        ]
        .concat()
    }

    #[test]
    fn a_dump_that_arrives_in_two_parts_gives_its_function_with_its_lines() {
        let dump = dump();
        for cut in 0..dump.len() {
            let mut parser = Parser::default();
            let (_, parsed) = parser.parse(&dump[..cut]);
            let frame = parser.parse(&dump[parsed..]).0[0].frame(0x1010);
            assert_eq!(
                (frame.function.as_str(), frame.file.as_deref(), frame.line),
                ("run", Some("app.js"), Some(7))
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn a_damaged_dump_gives_no_more_than_it_had(at: prop::sample::Index, byte: u8) {
            let mut dump = dump();
            *at.get_mut(&mut dump) = byte;
            let (functions, parsed) = Parser::default().parse(&dump);
            prop_assert!(functions.len() <= 2 && parsed <= dump.len());
        }
    }
}
