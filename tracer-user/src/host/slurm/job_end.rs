//! Decides when a job is over on this node. It may have no process here before its first step and between two, so
//! Slurm is asked. That costs the controller a request, and is done only while there is no process.

use std::time::{Duration, Instant};

use super::queue;

/// Slurm is asked when the job has had no process for this long, and again each time that the gap has doubled.
const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// How long to go on without an answer, for a first process or for a controller that has answered before.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(500);

/// Blocks until the job is over.
pub fn wait_for_end(job: &str, has_process: impl Fn() -> bool) {
    let (began, mut watch) = (Instant::now(), Watch::default());
    // A process may have come while Slurm was being asked.
    while !watch.is_over(began.elapsed(), has_process(), || queue::has_job(job)) || has_process() {
        std::thread::sleep(POLL);
    }
}

/// Times are from the start.
#[derive(Default)]
struct Watch {
    last_process: Option<Duration>,
    last_question: Duration,
    /// When Slurm last had the job.
    confirmed: Option<Duration>,
    unanswered_since: Option<Duration>,
}

impl Watch {
    fn is_over(&mut self, now: Duration, has_process: bool, ask: impl FnOnce() -> Option<bool>) -> bool {
        if has_process {
            (self.last_process, self.unanswered_since) = (Some(now), None);
            return false;
        }
        let empty_since = self.last_process.unwrap_or_default();
        let gap = self.confirmed.unwrap_or_default().saturating_sub(empty_since);
        if now < self.last_question.max(empty_since) + gap.clamp(SHORTEST_PAUSE, LONGEST_PAUSE) {
            return false;
        }
        self.last_question = now;
        match ask() {
            Some(has_job) => {
                (self.confirmed, self.unanswered_since) = (Some(now), None);
                !has_job
            }
            None if self.last_process.is_some() && self.confirmed.is_none() => true,
            None => now >= *self.unanswered_since.get_or_insert(now) + PATIENCE,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which the job is taken to be over, and how often Slurm was asked.
    fn end(has_process: impl Fn(u64) -> bool, has_job: impl Fn(u64) -> Option<bool>) -> (u64, u32) {
        let (mut watch, mut questions) = (Watch::default(), 0);
        let second = (0..100_000).find(|&second| {
            watch.is_over(Duration::from_secs(second), has_process(second), || {
                questions += 1;
                has_job(second)
            })
        });
        (second.unwrap(), questions)
    }

    #[test]
    fn it_ends_with_the_last_process_whether_or_not_slurm_answers() {
        assert_eq!(end(|t| t <= 100, |_| Some(false)), (105, 1));
        assert_eq!(end(|t| t <= 100, |_| None), (105, 1));
    }

    #[test]
    fn a_gap_of_an_hour_is_outlasted_with_few_questions() {
        let (second, questions) = end(|t| t <= 100 || (3700..=4000).contains(&t), |t| Some(t <= 4000));
        assert!(second == 4005 && questions < 20, "{second}, {questions}");
    }

    #[test]
    fn a_job_that_never_starts_a_process_is_not_waited_for_without_end() {
        assert_eq!(end(|_| false, |_| Some(false)).0, 5);
        assert_eq!(end(|_| false, |_| None).0, 65);
        assert!((1000..=1300).contains(&end(|_| false, |t| Some(t < 1000)).0));
    }

    #[test]
    fn a_controller_may_restart_during_a_gap_but_not_stay_away() {
        let has_process = |t| t <= 100 || (200..=300).contains(&t);
        assert_eq!(end(has_process, |t| (!(108..150).contains(&t)).then_some(t <= 300)).0, 305);
        assert_eq!(end(|t| t <= 100, |t| (t < 108).then_some(true)).0, 170);
    }
}
