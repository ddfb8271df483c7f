//! A gzipped pprof profile, with the sample types of a Go heap profile.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;

use super::{Weight, printable, shares};
use crate::analysis::Report;
use crate::stacks::Frame;

const TYPES: [(&str, &str, Weight); 4] = [
    ("inuse_objects", "count", Weight::Count),
    ("inuse_space", "bytes", Weight::Retained),
    ("resident_space", "bytes", Weight::Resident),
    ("page_faults", "count", Weight::Faults),
];

/// Names are positions in `strings`, and ids count from one.
#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "10")]
    duration_ns: i64,
    #[prost(int64, tag = "14")]
    default_sample_type: i64,
}

#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    name: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(int64, tag = "1")]
    key: i64,
    #[prost(int64, tag = "2")]
    value: i64,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    file: i64,
}

#[derive(Default)]
struct Builder<'a> {
    profile: Profile,
    strings: FxHashMap<String, i64>,
    locations: FxHashMap<&'a Frame, u64>,
}

impl<'a> Builder<'a> {
    fn string(&mut self, text: &str) -> i64 {
        *self.strings.entry(text.into()).or_insert_with(|| {
            self.profile.strings.push(printable(text).into());
            self.profile.strings.len() as i64 - 1
        })
    }

    fn location(&mut self, frame: &'a Frame) -> u64 {
        if let Some(id) = self.locations.get(frame) {
            return *id;
        }
        let id = self.locations.len() as u64 + 1;
        let function = Function {
            id,
            name: self.string(&frame.function),
            file: self.string(frame.file.as_deref().unwrap_or_default()),
        };
        self.profile.functions.push(function);
        self.profile
            .locations
            .push(Location { id, lines: vec![Line { function: id, line: frame.line.unwrap_or(0).into() }] });
        self.locations.insert(frame, id);
        id
    }
}

pub fn write(report: &Report, to: &mut dyn Write) -> io::Result<()> {
    let unknown = Frame { function: shares::CUT.into(), ..Frame::default() };
    let mut builder = Builder::default();
    builder.string("");
    for (name, unit, _) in TYPES {
        let sample_type = ValueType { name: builder.string(name), unit: builder.string(unit) };
        builder.profile.sample_types.push(sample_type);
    }
    builder.profile.default_sample_type = builder.string("inuse_space");
    builder.profile.duration_ns = (report.duration_s * 1e9) as i64;
    for process in &report.processes {
        let pid = process.pid.to_string();
        let own = [("host", &process.host), ("pid", &pid), ("comm", &process.comm)];
        let labels =
            || own.into_iter().chain(process.labels.iter().map(|(name, value)| (name.as_str(), value)));
        for share in shares::of(process) {
            let frames = share.stack.iter().map(|frame| &**frame).chain(share.is_cut.then_some(&unknown));
            let thread = Label { key: builder.string("thread"), value: builder.string(&share.thread_name()) };
            let sample = Sample {
                locations: frames.map(|frame| builder.location(frame)).collect(),
                values: TYPES.map(|(.., weight)| share.amount(weight) as i64).into(),
                labels: labels()
                    .map(|(key, value)| Label { key: builder.string(key), value: builder.string(value) })
                    .chain([thread])
                    .collect(),
            };
            builder.profile.samples.push(sample);
        }
    }
    let mut zipped = GzEncoder::new(to, Compression::fast());
    zipped.write_all(&builder.profile.encode_to_vec())?;
    zipped.finish().map(drop)
}
