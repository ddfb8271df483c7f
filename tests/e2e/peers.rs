//! On stripped Debian programs, the totals agree with valgrind's.

use std::process::Command;

use crate::support::*;

/// Bytes in use at the exit, without valgrind's own clean-up of the C library.
fn by_valgrind(command: &[&str]) -> u64 {
    let output = Command::new("valgrind")
        .args(["--run-libc-freeres=no", "--undef-value-errors=no"])
        .args(command)
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stderr).replace(',', "");
    said.split("in use at exit: ").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok()).expect(&said)
}

fn check(command: &[&str]) {
    let (output, report) = trace_command(command);
    assert!(output.status.success());
    let (process, expected) = (report.process(), by_valgrind(command));
    let whole = process.sites.iter().filter(|site| site.kind == "heap" && !site.truncated);
    let (whole, total) = (whole.map(|site| site.retained_bytes).sum::<u64>(), process.total("heap"));
    eprintln!(
        "{}: leakbpf {total} bytes, of which {whole} with whole stacks; valgrind {expected}",
        command[0]
    );
    assert!(expected > 10 * MIB);
    assert_near("retained bytes", total, expected, expected * 3 / 100);
    assert!(whole >= total / 100 * 99, "{whole} of {total}");
    // All that counts as whole must end in the program's own entry point.
    let roots = process
        .sites
        .iter()
        .filter(|site| site.retained_bytes > total / 100)
        .map(|site| site.stack.last().unwrap());
    assert!(roots.into_iter().all(|root| root.module.as_ref().unwrap().starts_with(&process.comm)));
}

#[test]
fn perl_building_a_hash() {
    check(&[
        "/usr/bin/perl",
        "-MPOSIX",
        "-e",
        r#"$h{"key$_"} = [("x" x ($_ % 300)) x 3] for 1..40000; POSIX::_exit(0)"#,
    ]);
}

#[test]
fn sqlite_filling_a_table() {
    let insert = "create table t(a, b); create index i on t(b); \
                  insert into t select value, printf('%0200d', value * 7919 % 40009) from generate_series(1, 40000);";
    check(&["/usr/bin/sqlite3", ":memory:", insert, ".exit 0"]);
}
