//! A trace from its start to its report, whatever is shown meanwhile.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::runtime::Runtime;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::collecting::{self, Collecting, Signals};
use super::reporter::Reporter;
use super::session::Session;
use crate::allocator::Custom;
use crate::analysis::NodeStatus;
use crate::cli::TraceOptions;
use crate::collector::Collector;
use crate::host::file;
use crate::host::group::{self, Group};
use crate::host::{Held, Process, limits, slurm};
use crate::ids::{Pid, ProcessId};
use crate::ledger::HeapProbes;
use crate::output;
use crate::recording::Recorder;
use crate::stacks::Symbols;
use crate::units::{Count, Seconds};

pub struct Tracing {
    pub session: Session,
    pub collecting: Collecting,
    pub reporter: Reporter,
    pub signals: Signals,
    group: Option<Group>,
    command: Option<Child>,
}

impl Tracing {
    /// Without a target it audits every process. If there is a `log`, a command gets that in place of the terminal.
    pub fn start(options: &TraceOptions, runtime: &Runtime, log: Option<&File>) -> Result<Self> {
        let (filter, group, processes) = (options.filter(), group(options)?, find_processes(options)?);
        let mut outputs =
            plan_outputs(options, if let [only] = processes[..] { only.pid.0 } else { std::process::id() })?;
        let subject = match (options.command.first(), &group) {
            (Some(name), _) => format!("cannot trace {}", name.display()),
            (None, Some(group)) => format!("cannot audit {group}"),
            (None, None) => cannot_trace(processes[0].pid),
        };
        let inherited = limits::raise();
        let (mut collector, mut streams) =
            collecting::prepare(&options.probing, filter, group.is_some()).context(subject.clone())?;

        let left_out = if options.no_children { group::descendants(&processes) } else { Vec::new() };
        let mut targets = Vec::new();
        for process in processes {
            let id = collector.attach(process).with_context(|| cannot_trace(process.pid))?;
            targets.push(probe_heap(&mut collector, id, process));
            collector.catch_up(&mut streams.drain);
        }
        let held = (!options.command.is_empty())
            .then(|| Held::spawn(&options.command, inherited, log))
            .transpose()?;
        if let Some(held) = &held {
            outputs = plan_outputs(options, held.pid.0)?;
            let process = Process::for_tracing(held.pid).context(subject.clone())?;
            let id = collector.attach_new(process).context(subject.clone())?;
            held.load_libraries().context(subject)?;
            targets.push(probe_heap(&mut collector, id, process));
        }
        let covered = if group.is_none() { collector.cover_descendants(left_out) } else { 0 };
        let descendants = covered.saturating_sub(targets.len());
        if let Some(group) = &group {
            targets.push(audit(&mut collector, group, options.duration.is_none() && !options.until_job_ends));
        }
        for Custom { library, prefix } in collector.unmatched_allocators() {
            log::warn!(
                "no file with {library} in its name has {prefix}malloc and {prefix}free so far; check --allocator with nm"
            );
        }

        let signals = Signals::new(runtime)?;
        let collecting = Collecting::start(collector, streams, runtime)?;
        announce(&targets, descendants, options);
        let command = held.map(Held::release);
        let (reporter, recorder) = outputs;
        let about = collecting::about(&options.probing, filter, group.as_ref());
        let session = Session::new(about, Symbols::new(options.probing.debug_dir.clone()), recorder);
        if let Some(job) = options.slurm_job.clone().filter(|_| options.until_job_ends) {
            let has_process = session.has_process();
            collecting.stop_after(move || slurm::wait_for_end(&job, has_process))?;
        }
        Ok(Self { session, collecting, reporter, signals, group, command })
    }

    /// Writes the report, once the collector has sent its last update.
    pub fn finish(self) -> Result<ExitCode> {
        let Self { mut session, collecting, reporter, group, command, .. } = self;
        let is_whole = collecting.finish();
        limits::trim_heap();
        let is_recorded = session.finish_recording(is_whole);
        let mut report = reporter.judge(session.trace());
        if !is_whole {
            log::error!("the collector has failed, and the report ends where it did; trace it again");
            report.nodes.iter_mut().for_each(|node| node.status = NodeStatus::Unfinished);
        }
        let status = reporter.finish(&report, &[&report]);
        if (status == ExitCode::FAILURE || !is_recorded)
            && let Err(error) = session.rescue()
        {
            log::warn!("{error}");
        }
        if let Some(group) = group.filter(|group| *group != Group::All && report.processes.is_empty()) {
            anyhow::bail!("{group} had no process to report on this node; check its id");
        }
        let command_failure = command.and_then(|command| command_failure(command, &session));
        Ok(command_failure.unwrap_or(if is_whole && is_recorded { status } else { ExitCode::FAILURE }))
    }
}

fn cannot_trace(pid: Pid) -> String {
    format!("cannot trace pid {pid}")
}

fn find_processes(options: &TraceOptions) -> Result<Vec<Process>> {
    let mut pids: Vec<Pid> = options.pid.iter().flat_map(|pids| &pids.0).copied().collect();
    pids.sort_unstable();
    pids.dedup();
    // A target that descends from another belongs to that one's job.
    pids.sort_by_cached_key(|pid| group::lineage(*pid).count());
    pids.into_iter().map(|pid| Process::for_tracing(pid).with_context(|| cannot_trace(pid))).collect()
}

/// Gives the group's name for messages.
fn audit(collector: &mut Collector, group: &Group, ends_when_empty: bool) -> String {
    let count = collector.audit(group.clone(), ends_when_empty);
    if count == 0 {
        let hint = if let Group::Container(_) = group { " (give its id, not its name)" } else { "" };
        log::warn!("{group} has no process here{hint}; waiting for one");
    }
    format!("{group} ({})", Count(count as u64, "process"))
}

fn group(options: &TraceOptions) -> Result<Option<Group>> {
    let cgroup = options.cgroup.as_deref().map(Group::cgroup).transpose()?;
    let (container, job) =
        (options.container.clone().map(Group::Container), options.slurm_job.clone().map(Group::SlurmJob));
    Ok((options.all || !options.has_target()).then_some(Group::All).or(cgroup).or(container).or(job))
}

/// `pid` is what `%p` stands for.
fn plan_outputs(options: &TraceOptions, pid: u32) -> Result<(Reporter, Option<Recorder>)> {
    let reporter = Reporter::new(&options.output, pid)?;
    let Some(path) = options.record.as_deref().map(|path| output::expand(path, pid)) else {
        return Ok((reporter, None));
    };
    let is_output = |other: &std::path::PathBuf| {
        std::path::absolute(output::expand(other, pid)).ok() == std::path::absolute(&path).ok()
    };
    ensure!(
        !options.output.outputs.iter().any(is_output),
        "{} is both the recording and a report; give them different names",
        path.display()
    );
    file::check(&path).map_err(|error| file::cannot_write(&path, &error))?;
    Ok((reporter, Some(Recorder::new(&path))))
}

/// Gives the target's name for messages.
fn probe_heap(collector: &mut Collector, id: ProcessId, process: Process) -> String {
    let name = format!("{} (pid {})", process.name(), id.pid);
    if let HeapProbes::Unavailable { reason } = collector.probe_heap(id) {
        log::warn!("only pages are traced in {name}: {reason}");
    }
    name
}

/// Scripts wait for this line.
fn announce(targets: &[String], descendants: usize, options: &TraceOptions) {
    let mut what = if targets.len() <= 3 {
        targets.join(", ")
    } else {
        Count(targets.len() as u64, "process").to_string()
    };
    what.extend((descendants > 0).then(|| format!(" and {}", Count(descendants as u64, "descendant"))));
    match options.duration {
        Some(duration) => log::info!("tracing {what} for {}", Seconds(duration.as_secs_f64())),
        None => log::info!("tracing {what}; press Ctrl-C for the report"),
    }
}

/// Ticks after each `period`, or never.
pub fn timer(period: Option<Duration>) -> Interval {
    let period = period.unwrap_or(Duration::from_secs(u32::MAX.into()));
    let mut timer = tokio::time::interval_at(Instant::now() + period, period);
    timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
    timer
}

/// The command's status as a shell would give it, if it has failed. One that is still running is left to run.
fn command_failure(mut command: Child, session: &Session) -> Option<ExitCode> {
    let pid = Pid(command.id());
    let status = if session.is_running(pid) { command.try_wait().ok()? } else { command.wait().ok() };
    let Some(status) = status else {
        log::info!("the command is still running, as pid {pid}");
        return None;
    };
    let code = status.code().or(status.signal().map(|signal| 128 + signal))?;
    (code != 0).then(|| ExitCode::from(code as u8))
}
