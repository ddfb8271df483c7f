//! Reads from `slurm.conf` whether Slurm polls the memory of jobs to enforce their limits, and what it counts.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// The last is where a node without a file of its own keeps the controller's.
const USUAL_PATHS: [&str; 3] =
    ["/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf"];
/// It ends a file that includes itself.
const MAX_INCLUDE_DEPTH: u32 = 8;

/// What Slurm adds up over a job's processes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Measure {
    Rss,
    Pss,
    Anonymous,
}

/// `None` if this node is known not to poll. Where that cannot be told, a job is taken to be held to its request.
pub fn polling() -> Option<Measure> {
    static POLLING: OnceLock<Option<Measure>> = OnceLock::new();
    *POLLING.get_or_init(|| {
        let usual = || USUAL_PATHS.iter().map(PathBuf::from).find(|path| path.exists());
        let path = std::env::var_os("SLURM_CONF").map(PathBuf::from).or_else(usual);
        path.map_or(Some(Measure::Rss), |path| polling_in(&path))
    })
}

fn polling_in(path: &Path) -> Option<Measure> {
    let mut parameters = None;
    let is_whole = find_parameters(path, MAX_INCLUDE_DEPTH, &mut parameters);
    let has = |name| parameters.iter().flat_map(|list| list.split(',')).any(|found| found == name);
    let measure = match (has("usepss"), has("noshare")) {
        (true, _) => Measure::Pss,
        (false, true) => Measure::Anonymous,
        (false, false) => Measure::Rss,
    };
    (has("overmemorykill") || (parameters.is_none() && !is_whole)).then_some(measure)
}

/// Finds the last `JobAcctGatherParams`, in lower case, and tells whether every file could be read.
fn find_parameters(path: &Path, depth: u32, parameters: &mut Option<String>) -> bool {
    let Some(bytes) = (depth > 0 && path.is_file()).then(|| fs::read(path).ok()).flatten() else {
        return false;
    };
    let mut is_whole = true;
    for line in String::from_utf8_lossy(&bytes).replace("\\\n", "").lines() {
        let line = line.split('#').next().unwrap_or_default().replace(['=', '"'], " ");
        let mut words = line.split_whitespace();
        while let (Some(key), Some(value)) = (words.next(), words.next()) {
            if key.eq_ignore_ascii_case("JobAcctGatherParams") {
                *parameters = Some(value.to_ascii_lowercase());
            } else if key.eq_ignore_ascii_case("Include") {
                is_whole &= find_parameters(&path.with_file_name("").join(value), depth - 1, parameters);
            }
        }
    }
    is_whole
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_configuration_can_rule_polling_out() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("slurm.conf");
        fs::write(folder.path().join("more.conf"), "jobacctgatherparams = \"UsePss,OverMemoryKill\"\n")
            .unwrap();
        for (text, expected) in [
            ("ClusterName=a JobAcctGatherParams=OverMemoryKill\n", Some(Measure::Rss)),
            ("JobAcctGatherParams=NoShare,\\\nOverMemoryKill\n", Some(Measure::Anonymous)),
            ("Include more.conf\n", Some(Measure::Pss)),
            ("ClusterName=a # JobAcctGatherParams=OverMemoryKill\n", None),
            ("JobAcctGatherParams=NoOverMemoryKill\n", None),
            ("Include missing.conf\n", Some(Measure::Rss)),
            ("Include slurm.conf\n", Some(Measure::Rss)),
        ] {
            fs::write(&path, text).unwrap();
            assert_eq!(polling_in(&path), expected, "{text}");
        }
    }
}
