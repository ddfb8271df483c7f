//! JSON: one report on one line, so that a run of interim reports is JSON Lines.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

/// JSON lets a string have characters that would command a terminal or end a script element.
struct Escaping(fn(char) -> bool);

impl Formatter for Escaping {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, to: &mut W, mut text: &str) -> io::Result<()> {
        while let Some((at, found)) = text.char_indices().find(|(_, c)| self.0(*c)) {
            write!(to, "{}\\u{:04x}", &text[..at], u32::from(found))?;
            text = &text[at + found.len_utf8()..];
        }
        to.write_all(text.as_bytes())
    }
}

pub fn write(value: &impl Serialize, to: &mut dyn Write) -> io::Result<()> {
    value.serialize(&mut Serializer::with_formatter(&mut *to, Escaping(super::is_unprintable)))?;
    writeln!(to)
}

pub fn write_in_html(value: &impl Serialize, to: &mut dyn Write) -> io::Result<()> {
    let escaping = Escaping(|c| c == '<' || super::is_unprintable(c));
    Ok(value.serialize(&mut Serializer::with_formatter(to, escaping))?)
}
