//! The terminal view, in a tmux of 80 columns by 24 rows.

use std::process::Command;

use nix::sys::signal::{Signal, kill};
use tempfile::TempDir;

use crate::support::*;

/// A tmux server of the test's own. After leakbpf, its shell says whether the terminal's settings are as before.
pub struct Terminal(TempDir);

impl Terminal {
    pub fn start(arguments: &str) -> Self {
        Self::start_after(":", arguments)
    }

    /// A leakbpf that stops is continued at the next line of input.
    fn start_after(setup: &str, arguments: &str) -> Self {
        let terminal = Self(tempfile::tempdir().unwrap());
        let (program, folder) = (leakbpf().get_program().display().to_string(), terminal.0.path().display());
        let script = format!(
            r#"{setup}; cd {folder}; unset SUDO_UID; export TMPDIR={folder}; before=$(stty -g); sh -c 'echo $$ >pid; exec env --default-signal=HUP "$@"' sh {program} {arguments}
            status=$?; [ $status = 148 ] && {{ echo suspended; read line; fg; status=$?; }}
            echo "status $status"; [ "$before" = "$(stty -g)" ] && echo restored; exec sleep 120"#
        );
        terminal.tmux(&["-f", "/dev/null", "new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", &script]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        said(
            &Command::new("tmux")
                .args(["-u", "-S"])
                .arg(self.0.path().join("socket"))
                .args(arguments)
                .output()
                .unwrap(),
        )
    }

    fn signal(&self, signal: Signal) {
        let pid = std::fs::read_to_string(self.0.path().join("pid")).unwrap();
        kill(nix::unistd::Pid::from_raw(pid.trim().parse().unwrap()), signal).unwrap();
    }

    fn press(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
    }

    #[track_caller]
    pub fn wait_for(&self, part: &str) -> String {
        eventually(|| {
            let screen = self.tmux(&["capture-pane", "-p"]);
            if screen.contains(part) { Ok(screen) } else { Err(format!("{part:?} in\n{screen}")) }
        })
    }

    /// Gives all that has been printed.
    #[track_caller]
    fn wait_until_restored(&self) -> String {
        assert!(self.wait_for("restored").contains("status 0"));
        assert_eq!(self.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"]).trim(), "0 1");
        self.tmux(&["capture-pane", "-p", "-J", "-S", "-"])
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

#[test]
fn from_a_live_process_to_its_sites_to_a_stack() {
    let terminal = Terminal::start(&format!(
        "top -- sh -c 'echo hello; exec {} 20'",
        Workload::Workers.path().display()
    ));
    let screen = terminal.wait_for("> LEAK");
    assert!(
        screen.contains("MiB/s")
            && screen.contains('█')
            && screen.contains("q quit")
            && !screen.contains("hello"),
        "{screen}"
    );
    terminal.press(&["Enter"]);
    terminal.wait_for("Retained Resident");
    terminal.press(&["/", "write_", "Enter"]);
    terminal.wait_for("/ write_");
    terminal.press(&["Enter"]);
    let screen = terminal.wait_for("Stack 1 of 1");
    let place = format!("workers.c:{}", line_of("workers.c", "log"));
    assert!(
        screen.contains(&place) && screen.contains("thread logger") && screen.contains("\nwork "),
        "{screen}"
    );
    terminal.press(&["f"]);
    terminal.wait_for("clone");
    terminal.press(&["Left", "Left", "Space"]);
    assert!(terminal.wait_for("paused").contains("Verdict"));
    terminal.wait_for("ended after");
    terminal.press(&["q"]);
    let printed = terminal.wait_until_restored();
    assert!(printed.contains("in take_order") && printed.contains("the command's output is in"), "{printed}");
}

#[test]
fn a_recording_fits_any_size_of_terminal() {
    let terminal = Terminal::start(&format!("top {}", crate::recordings::version_1().display()));
    assert!(!terminal.wait_for("recording of").contains("Where"));
    for (columns, rows) in [("3", "2"), ("20", "5"), ("160", "50")] {
        terminal.tmux(&["resize-window", "-x", columns, "-y", rows]);
        terminal.press(&["Enter", "End", "PageUp", "Enter", "End", "n", "Left", "s", "Left"]);
    }
    terminal.wait_for("Where");
    terminal.press(&["q"]);
    terminal.wait_until_restored();
}

#[test]
fn every_way_out_restores_the_terminal_and_gives_the_report() {
    let target = Target::start(&mut Workload::Simple.command());
    for way in ["C-c", "SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP", "duration"] {
        let terminal = Terminal::start(&format!(
            "top -p {} -d {}",
            target.pid(),
            if way == "duration" { "1" } else { "1h" }
        ));
        if way != "duration" {
            terminal.wait_for("tracing for");
        }
        match way.parse::<Signal>() {
            Ok(signal) => terminal.signal(signal),
            Err(_) if way == "duration" => {}
            Err(_) => terminal.press(&[way]),
        }
        assert!(terminal.wait_until_restored().contains("No events lost"), "{way}");
    }
}

#[test]
fn a_suspension_gives_the_terminal_back_until_it_is_continued() {
    let terminal =
        Terminal::start_after("set -m", &format!("top {}", crate::recordings::version_1().display()));
    terminal.wait_for("recording of");
    terminal.signal(Signal::SIGTSTP);
    terminal.wait_for("suspended");
    assert_eq!(terminal.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"]).trim(), "0 1");
    terminal.press(&["Enter"]);
    terminal.wait_for("recording of");
    terminal.press(&["q"]);
    terminal.wait_until_restored();
}

#[test]
fn without_a_shell_that_could_continue_it_a_suspension_does_not_stop_it() {
    let terminal = Terminal::start(&format!("top {}", crate::recordings::version_1().display()));
    terminal.wait_for("recording of");
    terminal.signal(Signal::SIGTSTP);
    std::thread::sleep(std::time::Duration::from_millis(500));
    terminal.signal(Signal::SIGTERM);
    terminal.wait_until_restored();
}

#[test]
fn without_a_terminal_it_names_the_other_way() {
    crate::errors::assert_fails(
        leakbpf().arg("top").arg(crate::recordings::version_1()),
        &["needs a terminal", "--interval"],
    );
}
