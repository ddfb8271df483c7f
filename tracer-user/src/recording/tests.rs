use std::fs;
use std::path::Path;

use super::*;
use crate::analysis::tests::{MIB, snapshot, stack};
use crate::analysis::{self, Suppressions, Trace, Verdict};

/// Records `snapshots`, with a flush after each, and tells `flushed` about it.
fn record(path: &Path, snapshots: impl Iterator<Item = Snapshot>, mut flushed: impl FnMut(&Trace)) -> Trace {
    let (mut trace, mut recorder) = (Trace::default(), Recorder::new(path));
    for snapshot in snapshots {
        let news = trace.history.news(snapshot);
        recorder.add(&news);
        trace.history.absorb(news);
        for id in trace.history.stacks() {
            trace.names.entry(id).or_insert_with(|| stack(&[&format!("site{}", id.0), "main"]));
        }
        recorder.flush(&trace).unwrap();
        flushed(&trace);
    }
    recorder.finish(&trace).unwrap();
    trace
}

#[test]
fn a_recording_cut_at_any_byte_opens_up_to_its_last_whole_snapshot() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("job");
    let mut states = Vec::new();
    let snapshots = (0..4).map(|second| snapshot(second * 1000, &[second * MIB, second % 2 * MIB]));
    record(&path, snapshots, |trace| {
        states.push((fs::metadata(&path).unwrap().len() as usize, trace.clone()))
    });
    let bytes = fs::read(&path).unwrap();
    for length in 0..=bytes.len() {
        let expected = states.iter().rfind(|(needed, _)| *needed <= length).map(|(_, trace)| trace);
        let found = read(&bytes[..length]).ok();
        assert_eq!(found.as_ref().map(|found| &found.trace), expected, "at {length}");
        assert_eq!(found.is_some_and(|found| found.is_finished), length == bytes.len());
    }
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let error = read(&[&MAGIC[..], &7_u32.to_le_bytes()].concat()[..]).err().unwrap();
    assert!(error.to_string().contains("version 7"), "{error}");
}

#[test]
fn many_entries_together_unpack_to_no_more_than_one_may() {
    let blank = vec![b' '; 8 * MIB as usize];
    let recording = pack([&blank[..]; 10].into_iter());
    let unpacked: usize = unpack(&recording).map(|json| json.len()).sum();
    assert!((16 << 20..=(16 << 20) + 500 * recording.len()).contains(&unpacked), "{unpacked}");
}

/// Twenty sites change every five seconds.
#[test]
fn a_week_stays_small_and_reads_back_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("week");
    let week = (0..7 * 86_400 / 5).map(|step: u64| {
        let swing = |site: u64| (step + site).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 44;
        snapshot(
            step * 5000,
            &(0..20).map(|site| if site == 0 { step * 4096 } else { swing(site) }).collect::<Vec<_>>(),
        )
    });
    let mut largest = 0;
    let trace = record(&path, week, |_| largest = largest.max(fs::metadata(&path).unwrap().len()));
    assert!(largest < 2 * MIB, "{largest}");
    let recording = read(fs::File::open(&path).unwrap()).unwrap();
    assert_eq!(recording.trace.history, trace.history);
    let found = analysis::report(&recording.trace, &Suppressions::default()).processes.remove(0);
    assert_eq!((found.verdict, found.sites[0].stack[0].function.as_str()), (Verdict::Leak, "site1"));
}
