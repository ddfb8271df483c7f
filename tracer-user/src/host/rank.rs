//! A process's rank. Launchers nest, as torchrun does within srun, and each passes on the variables of those around
//! it. The rank is the one that the innermost launcher gave.

use super::labels::{is_number, variable};

const TORCH: &str = "RANK";
const SLURM: &str = "SLURM_PROCID";
/// In order of preference, where nothing shows which was set last.
const NAMES: [&str; 6] =
    ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK", TORCH, SLURM];
/// A launcher that sets `RANK` sets one of these too. Alone, it may be anyone's variable.
const WITH_TORCH: [&str; 3] = ["TORCHELASTIC_RUN_ID", "LOCAL_RANK", "WORLD_SIZE"];
const MPI_DAEMONS: [&str; 5] = ["orted", "prted", "hydra_pmi_proxy", "pmi_proxy", "mpispawn"];

/// `ancestors` are the names and environments of its parent, and so on upward. They are read only if its own
/// variables disagree, and only as far as the launcher.
pub fn of(environment: &[u8], ancestors: impl Iterator<Item = (String, Vec<u8>)>) -> Option<&str> {
    let read = |name| Some((name, variable(environment, name).filter(|value| is_number(value))?));
    let mut ranks: Vec<(&str, &str)> = NAMES.into_iter().filter_map(read).collect();
    let &(_, first) = ranks.first()?;
    if ranks.iter().all(|(_, value)| *value == first) {
        return Some(first);
    }

    let mut launcher = String::new();
    for (name, inherited) in ancestors {
        let is_new = |(name, value): &(&str, &str)| variable(&inherited, name) != Some(value);
        if ranks.iter().any(is_new) {
            ranks.retain(is_new);
            launcher = name;
            break;
        }
    }
    // A daemon brings the submitter's variables along with its own, so all of them look new.
    let preferred = if launcher == "slurmstepd" {
        Some(SLURM)
    } else if MPI_DAEMONS.contains(&launcher.as_str()) {
        None
    } else {
        WITH_TORCH.iter().any(|name| variable(environment, name).is_some()).then_some(TORCH)
    };
    ranks.iter().find(|(name, _)| Some(*name) == preferred).or(ranks.first()).map(|(_, value)| *value)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each ancestor is its name, and then its variables.
    fn rank(environment: &str, ancestors: &[&str]) -> String {
        let bytes = |text: &str| text.replace(' ', "\0").into_bytes();
        let ancestors = ancestors.iter().map(|text| (text.split(' ').next().unwrap().into(), bytes(text)));
        of(&bytes(environment), ancestors).unwrap().into()
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank() {
        let both = "SLURM_PROCID=1 PMI_RANK=1 RANK=5 WORLD_SIZE=8";
        let torchrun = "torchrun SLURM_PROCID=1 PMI_RANK=1";
        assert_eq!(rank(both, &[torchrun, "slurmstepd"]), "5");
        assert_eq!(rank(both, &[&format!("python {both}"), torchrun, "slurmstepd"]), "5", "a worker's child");
        assert_eq!(rank(both, &["mpiexec SLURM_PROCID=1 RANK=5 WORLD_SIZE=8", torchrun]), "1");
        assert_eq!(rank(both, &["slurmstepd"]), "1", "srun within torchrun");
        assert_eq!(rank(both, &["hydra_pmi_proxy"]), "1", "on another node");
        assert_eq!(rank("SLURM_PROCID=0 PMIX_RANK=3", &["mpirun SLURM_PROCID=0", "slurmstepd"]), "3");
    }

    #[test]
    fn a_stray_rank_gives_way() {
        assert_eq!(rank("RANK=7 PMIX_RANK=3", &["mpirun RANK=7"]), "3");
        assert_eq!(rank("RANK=7 SLURM_PROCID=3", &["slurmstepd"]), "3");
    }

    #[test]
    fn an_orphan_goes_by_whether_its_rank_is_a_launchers() {
        assert_eq!(rank("PMI_RANK=1 RANK=5 TORCHELASTIC_RUN_ID=none", &["init"]), "5");
        assert_eq!(rank("PMI_RANK=1 RANK=5", &["init"]), "1");
        assert_eq!(rank("RANK=5", &[]), "5");
    }
}
