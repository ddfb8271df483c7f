use super::*;
use crate::analysis::tests::{MIB, stack, trace};
use crate::analysis::{self, Suppressions, Trace};
use crate::ids::StackId;

fn render(trace: &Trace, format: Format) -> String {
    let mut bytes = Vec::new();
    let report = analysis::report(trace, &Suppressions::default());
    report.write(format, Style::default(), &mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

#[test]
fn the_text_leads_with_the_answer() {
    let expected = "\
app (pid 7): LEAK, +2.0 MiB/s. At this rate the machine's memory runs out in about 5 h.

Resident memory went from 0 B to 60 MiB (+60 MiB) in 30 s
  live heap              +60 MiB 100%

1. app.c:10 in site0    60 MiB in 1 block, +2.0 MiB/s    thread app (7)
     site0                 app.c:10
     main                  app.c:11

Traced for 30 s in exact mode. Cost to the target: under 0.1% of its time. No events lost.
";
    let mut trace = trace(|t| vec![2.0 * t], |_| ());
    trace.about.mode = "exact".into();
    assert_eq!(render(&trace, Format::Text), expected);
}

#[test]
fn folded_stacks_start_at_the_root_and_mark_a_cut() {
    let mut trace = trace(|_| vec![1.0, 2.0], |_| ());
    trace.names.get_mut(&StackId(2)).unwrap().is_cut = true;
    assert_eq!(render(&trace, Format::Folded), format!("[cut];main;site1 {}\nmain;site0 {MIB}\n", 2 * MIB));
}

#[test]
fn names_from_a_target_stay_text() {
    let mut trace = trace(|_| vec![1.0], |snapshot| snapshot.processes[0].name = "a\x1b[2Jb".into());
    trace.names.insert(StackId(1), stack(&["x;y\n<script> 12", "main"]));
    assert!(!render(&trace, Format::Text).contains(['\x1b']));
    assert_eq!(render(&trace, Format::Folded), format!("main;x:y\\n<script>_12 {MIB}\n"));
    assert!(render(&trace, Format::Svg).contains("x:y\\n&lt;script&gt;_12 (1,048,576 bytes"));
}

#[test]
fn a_flame_graph_of_nothing_says_so() {
    assert!(render(&trace(|_| Vec::new(), |_| ()), Format::Svg).contains("Nothing"));
}
