//! `doctor`, with all rights and with some taken away.

use std::process::Command;

use serde_json::Value;

use crate::errors::unprivileged;
use crate::support::*;

fn examine(command: &mut Command) -> (Option<i32>, impl Fn(&str) -> Value + use<>) {
    let output = command.args(["doctor", "--format", "json"]).output().unwrap();
    let checkup: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", said(&output)));
    assert_eq!(checkup["can_trace"], output.status.success());
    let checks = checkup["checks"].as_array().unwrap().clone();
    assert!(checks.iter().all(|check| check["remedy"].is_string()
        == ["failed", "limited"].contains(&check["status"].as_str().unwrap())));
    (output.status.code(), move |name: &str| {
        checks.iter().find(|check| check["name"] == name).unwrap().clone()
    })
}

#[test]
fn root_can_trace() {
    let (status, check) = examine(&mut leakbpf());
    assert_eq!(status, Some(0));
    for name in ["kernel types", "ring buffer", "tracepoints", "uprobes", "a whole trace"] {
        assert_eq!(check(name)["status"], "ok", "{}", check(name));
    }
}

#[test]
fn an_ordinary_user_is_told_of_sudo_and_of_dockers_flags() {
    let folder = tempfile::tempdir().unwrap();
    let output = unprivileged(&folder).arg("doctor").output().unwrap();
    let text = said(&output);
    assert!(output.status.code() == Some(1) && text.starts_with("leakbpf cannot trace here."), "{text}");
    assert!(
        text.contains("sudo") && text.contains("--privileged --pid=host") && text.contains("not tried"),
        "{text}"
    );
}

/// Root of a user namespace has every capability on paper.
#[test]
fn rights_that_do_not_work_are_found_by_trying_them() {
    let (status, check) =
        examine(Command::new("unshare").args(["--user", "--map-root-user"]).arg(leakbpf().get_program()));
    assert_eq!(status, Some(1));
    assert!(
        ["ring buffer", "tracepoints"].iter().any(|name| check(name)["status"] == "failed")
            && check("rights")["status"] == "ok"
    );
}

#[test]
fn a_kernel_without_btf_is_named() {
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", r#"mount -t tmpfs none /sys/kernel/btf && exec "$0" "$@""#]);
    let (status, check) = examine(command.arg(leakbpf().get_program()));
    assert!(
        status == Some(1) && check("kernel types")["remedy"].to_string().contains("CONFIG_DEBUG_INFO_BTF")
    );
}
