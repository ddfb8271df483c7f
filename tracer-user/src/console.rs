//! Standard error: messages, and on a terminal a status line beneath them.

use std::io::{IsTerminal, Write};
use std::sync::Mutex;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::lock;
use crate::output::printable;

const ERASE_LINE: &str = "\r\x1b[K";
/// With wrapping off, a narrow terminal cuts the line and does not scroll.
const WRAP_OFF: &str = "\x1b[?7l";
const WRAP_ON: &str = "\x1b[?7h";

static STATUS_IS_SHOWN: Mutex<bool> = Mutex::new(false);

/// While the terminal view is shown, messages wait here.
static HELD: Mutex<Option<String>> = Mutex::new(None);
const MAX_HELD_BYTES: usize = 1 << 20;

struct Console;

/// `LEAKBPF_DEBUG=1` adds the details behind a message, such as a verifier's log.
pub fn init() {
    let is_debug = std::env::var_os("LEAKBPF_DEBUG").is_some_and(|value| !value.is_empty() && value != "0");
    log::set_max_level(if is_debug { LevelFilter::Debug } else { LevelFilter::Info });
    let _ = log::set_logger(&Console);
}

impl Log for Console {
    fn enabled(&self, metadata: &Metadata) -> bool {
        let is_ours = ["leakbpf", "probes"].iter().any(|name| metadata.target().starts_with(name));
        is_ours || (log::max_level() == LevelFilter::Debug && metadata.level() <= Level::Warn)
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let text = record.args().to_string();
            let line = match record.level() {
                Level::Error | Level::Info => format!("leakbpf: {}\n", printable(&text)),
                Level::Warn => format!("leakbpf: warning: {}\n", printable(&text)),
                Level::Debug | Level::Trace => format!("leakbpf: debug: {text}\n"),
            };
            match &mut *lock(&HELD) {
                Some(held) if held.len() > MAX_HELD_BYTES => {}
                Some(held) => *held += &line,
                None => write(&line, false),
            }
        }
    }

    fn flush(&self) {}
}

pub fn show_status(text: &str) {
    if std::io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|terminal| terminal != "dumb") {
        write(&format!("{WRAP_OFF}{text}{WRAP_ON}"), true);
    }
}

pub fn hold() {
    *lock(&HELD) = Some(String::new());
}

pub fn release() {
    let held = lock(&HELD).take();
    write(&held.unwrap_or_default(), false);
}

pub fn clear_status() {
    write("", false);
}

/// A closed standard error is no reason to stop.
fn write(text: &str, is_status: bool) {
    let mut is_shown = lock(&STATUS_IS_SHOWN);
    let erase = if *is_shown { ERASE_LINE } else { "" };
    let _ = std::io::stderr().write_all(format!("{erase}{text}").as_bytes());
    *is_shown = is_status;
}
