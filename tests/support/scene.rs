//! Runs a script of tests/scenes in namespaces of its own, where it sees no other process and no network.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{Report, Workload, leakbpf, sources};

/// The files that it left.
pub struct Scene(TempDir);

pub fn deploy() -> PathBuf {
    sources().join("../../deploy")
}

impl Scene {
    pub fn play(name: &str, workloads: &[Workload], variables: &[(&str, &Path)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        // A copy made by this process could not be run while another thread's child still had it open.
        let programs =
            workloads.iter().map(|workload| workload.path()).chain([leakbpf().get_program().into()]);
        assert!(Command::new("cp").args(programs).arg(folder.path()).status().unwrap().success());
        let scenes = sources().join("../scenes");
        let output = Command::new("timeout")
            .args(["-s", "KILL", "8m", "unshare", "--pid", "--kill-child", "--mount-proc", "--net", "--uts"])
            .args(["bash", "-c", r#". "$0"; . "$1""#])
            .args([scenes.join("common.sh"), scenes.join(format!("{name}.sh"))])
            .envs(variables.iter().copied())
            .env("DEPLOY", deploy())
            .env_remove("SUDO_UID")
            .current_dir(&folder)
            .output()
            .unwrap();
        let scene = Self(folder);
        assert!(output.status.success(), "{}{}", String::from_utf8_lossy(&output.stderr), scene.logs());
        scene
    }

    fn logs(&self) -> String {
        let paths = fs::read_dir(&self.0)
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .chain([self.path("shared/job.log")]);
        let tail = |path: PathBuf| {
            let text = fs::read_to_string(&path).unwrap_or_default();
            let lines: Vec<&str> = text.lines().collect();
            format!("\n{}:\n{}", path.display(), lines[lines.len().saturating_sub(12)..].join("\n"))
        };
        paths.filter(|path| path.extension().is_some_and(|end| end == "log")).map(tail).collect()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> serde_json::Value {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    pub fn report(&self, name: &str) -> Report {
        Report::parse(self.text(name).as_bytes(), self.logs().as_bytes())
    }
}
