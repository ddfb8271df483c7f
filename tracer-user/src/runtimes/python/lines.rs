//! The three formats of a code object's line table.

use tracer_ebpf::python::MAX_PART_BYTES;

/// The line of the instruction `offset` bytes into a code object of Python 3.`minor`.
pub fn line(minor: u32, table: &[u8], first_line: u32, offset: u32) -> Option<u32> {
    let (first_line, offset) = (i64::from(first_line), i64::from(offset));
    let line = match minor {
        ..=9 => from_starts(table, first_line, offset),
        10 => from_lengths(table, first_line, offset),
        _ => from_locations(table, first_line, offset),
    };
    u32::try_from(line?).ok().filter(|line| *line > 0)
}

/// Pairs of how far the next line's code is, and by how much its number differs.
fn from_starts(table: &[u8], mut line: i64, offset: i64) -> Option<i64> {
    let mut start = 0;
    for pair in table.chunks_exact(2) {
        start += i64::from(pair[0]);
        if start > offset {
            return Some(line);
        }
        line += i64::from(pair[1] as i8);
    }
    (table.len() < MAX_PART_BYTES).then_some(line)
}

/// Pairs of the length of a run, and by how much its line differs.
fn from_lengths(table: &[u8], mut line: i64, offset: i64) -> Option<i64> {
    let mut end = 0;
    for pair in table.chunks_exact(2) {
        let change = Some(pair[1] as i8).filter(|change| *change != i8::MIN);
        end += i64::from(pair[0]);
        line += i64::from(change.unwrap_or(0));
        if end > offset {
            return change.map(|_| line);
        }
    }
    None
}

/// Each entry starts with the only byte of it that has the top bit, and that gives its form and its length.
fn from_locations(table: &[u8], mut line: i64, offset: i64) -> Option<i64> {
    const NO_LINE: u8 = 15;
    let mut end = 0;
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => {
                let length = entry[1..].iter().take(5).position(|byte| byte & 0x40 == 0)? + 1;
                let number =
                    entry[1..=length].iter().rev().fold(0, |sum, byte| sum << 6 | i64::from(byte & 0x3f));
                if number & 1 == 0 { number >> 1 } else { -(number >> 1) }
            }
            _ => 0,
        };
        end += 2 * (i64::from(entry[0] & 7) + 1);
        if end > offset {
            return (form != NO_LINE).then_some(line);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lines(minor: u32, table: &[u8]) -> [Option<u32>; 4] {
        [0, 4, 8, 12].map(|offset| line(minor, table, 100, offset))
    }

    #[test]
    fn each_format_steps_forwards_and_backwards() {
        assert_eq!(lines(9, &[0, 1, 4, 40, 4, 0xfe]), [101, 141, 139, 139].map(Some));
        assert_eq!(lines(10, &[4, 1, 4, 0x80, 4, 0xfe]), [Some(101), None, Some(99), None]);
        assert_eq!(
            lines(11, &[0xd9, 1, 2, 0xe9, 0x50, 1, 0xe9, 5, 0xf9]),
            [Some(101), Some(141), Some(139), None]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn any_table_gives_a_real_line_or_none(table: Vec<u8>, minor in 9..15_u32, first: u32, offset in 0..400_u32) {
            prop_assert_ne!(line(minor, &table, first, offset), Some(0));
        }
    }
}
