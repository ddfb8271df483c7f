//! Where reports go, and in which formats.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::text::paint;
use super::{Document, Format, Style, Weight};
use crate::host::file;

const EXTENSIONS: [(&str, Format); 10] = [
    ("txt", Format::Text),
    ("log", Format::Text),
    ("json", Format::Json),
    ("folded", Format::Folded),
    ("collapsed", Format::Folded),
    ("svg", Format::Svg),
    ("html", Format::Html),
    ("htm", Format::Html),
    ("pprof", Format::Pprof),
    ("pb.gz", Format::Pprof),
];

pub struct Destinations {
    files: Vec<(PathBuf, Format)>,
    standard_output: Format,
    style: Style,
}

fn is_standard_output(path: &Path) -> bool {
    path == Path::new("-") || path == Path::new("/dev/stdout")
}

impl Destinations {
    /// Standard output gets `format`, or text if a file has that format. The error is one of usage.
    pub fn plan(paths: &[PathBuf], format: Option<Format>, style: Style) -> Result<Self, String> {
        let mut files = Vec::new();
        for path in paths.iter().filter(|path| !is_standard_output(path)) {
            let name = path.to_string_lossy().to_lowercase();
            let by_extension =
                EXTENSIONS.iter().find(|(known, _)| name.ends_with(&format!(".{known}"))).map(|row| row.1);
            let format = by_extension.or(format).or(file::is_stream(path).then_some(Format::Text)).ok_or_else(|| {
                format!("cannot tell the format of {}; end it in .txt, .json, .html, .svg, .folded or .pb.gz, or add --format", path.display())
            })?;
            files.push((path.clone(), format));
        }
        let is_asked_for = paths.iter().any(|path| is_standard_output(path));
        let unplaced = format.filter(|format| is_asked_for || files.iter().all(|(_, taken)| taken != format));
        if unplaced == Some(Format::Pprof) && io::stdout().is_terminal() {
            return Err("pprof is not for a terminal; add -o heap.pb.gz".into());
        }
        Ok(Self { files, standard_output: unplaced.unwrap_or(Format::Text), style })
    }

    pub fn has(&self, format: Format) -> bool {
        self.standard_output == format || self.files.iter().any(|(_, taken)| *taken == format)
    }

    /// Whether a format shows series or faults.
    pub fn needs_detail(&self) -> bool {
        self.has(Format::Html)
            || self.has(Format::Pprof)
            || matches!(self.style.weight, Some(Weight::Faults | Weight::Peak))
    }

    pub fn check(&self) -> Result<()> {
        self.files
            .iter()
            .try_for_each(|(path, _)| file::check(path).map_err(|error| file::cannot_write(path, &error)))
    }

    /// Tries every destination, and gives the errors. An interim report is left out where it would spoil the
    /// final one.
    pub fn write(&self, report: &dyn Document, is_final: bool) -> Vec<anyhow::Error> {
        let mut errors = Vec::new();
        if is_final || matches!(self.standard_output, Format::Text | Format::Json) {
            let gap: &[u8] = if !is_final && self.standard_output == Format::Text { b"\n" } else { b"" };
            let style = Style { has_colour: paint::is_wanted(), ..self.style };
            errors.extend(
                print(|to| report.write(self.standard_output, style, to).and_then(|()| to.write_all(gap)))
                    .err(),
            );
        }
        for (path, format) in self.files.iter().filter(|(path, _)| is_final || !file::is_stream(path)) {
            match file::replace(path, |to| report.write(*format, self.style, to)) {
                Ok(_) if is_final => log::info!("wrote {}", path.display()),
                Ok(_) => {}
                Err(error) => errors.push(file::cannot_write(path, &error)),
            }
        }
        errors
    }
}

/// Puts the host's name for `%h`, `pid` for `%p`, and `%` for `%%`.
pub fn expand(path: &Path, pid: u32) -> PathBuf {
    let (mut expanded, mut rest) = (Vec::new(), path.as_os_str().as_encoded_bytes());
    while let Some(first) = rest.split_off_first() {
        let text = match (first, rest.first()) {
            (b'%', Some(b'h')) => crate::host::name().replace('/', "_"),
            (b'%', Some(b'p')) => pid.to_string(),
            (b'%', Some(b'%')) => "%".into(),
            _ => {
                expanded.push(*first);
                continue;
            }
        };
        expanded.extend(text.bytes());
        rest = &rest[1..];
    }
    crate::host::path_from_bytes(&expanded)
}

/// Writes to standard output. A reader that has seen enough, such as `head`, is no failure.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(file::cannot_write(Path::new("the standard output"), &error))
        }
        _ => Ok(()),
    }
}
