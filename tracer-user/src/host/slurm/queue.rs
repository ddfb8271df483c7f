//! Asks Slurm whether a job still has this node. Between two steps nothing on the node shows that.

use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// With no controller to be reached, squeue keeps trying for longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);

/// `None` if Slurm cannot be asked.
pub fn has_job(job: &str) -> Option<bool> {
    let mut squeue = Command::new("squeue");
    squeue.args(["--noheader", "--format=%A", "--states=configuring,running,suspended,stopped"]);
    squeue.arg(format!("--jobs={job}"));
    // A job that was requeued may be running elsewhere.
    squeue.args(std::env::var("SLURMD_NODENAME").ok().map(|node| format!("--nodelist={node}")));
    // A user's defaults could hide the job.
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_")) {
        squeue.env_remove(name);
    }
    let (has_succeeded, said) = run(&mut squeue)?;
    answer(job, has_succeeded, &said)
}

fn answer(job: &str, has_succeeded: bool, said: &str) -> Option<bool> {
    if !has_succeeded {
        // The controller forgets a job a few minutes after its end.
        return said.contains("Invalid job id").then_some(false);
    }
    // The number of an array's last task also stands for the whole array.
    let mut numbers = said.lines().map(str::trim).filter(|line| line.parse::<u32>().is_ok());
    Some(numbers.any(|number| number == job || job.parse::<u32>().is_err()))
}

/// Whether it succeeded, and all that it printed.
fn run(command: &mut Command) -> Option<(bool, String)> {
    // A pipe could fill up, and so could a disk.
    let mut output = crate::host::file_of(&[])?;
    command.stdin(Stdio::null()).stdout(output.try_clone().ok()?).stderr(output.try_clone().ok()?);
    let (mut child, began) = (command.spawn().ok()?, Instant::now());
    while child.try_wait().ok()?.is_none() {
        if began.elapsed() > LONGEST_WAIT {
            child.kill().ok()?;
        }
        std::thread::sleep(POLL);
    }
    let mut said = String::new();
    output.rewind().and_then(|()| output.read_to_string(&mut said)).ok()?;
    Some((child.wait().ok()?.success(), said))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_is_over_is_told_from_a_controller_that_is_down() {
        assert_eq!(answer("81", true, "81\n"), Some(true));
        assert_eq!(answer("80_3", true, "84\n"), Some(true));
        assert_eq!(answer("81", true, "82\n83\n"), Some(false), "only other tasks of its array run");
        assert_eq!(answer("81", false, "slurm_load_jobs error: Invalid job id specified\n"), Some(false));
        assert_eq!(answer("81", false, "slurm_load_jobs error: Unable to contact slurm controller\n"), None);
    }
}
