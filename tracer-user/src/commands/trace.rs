//! `leakbpf TARGET`: trace, then report.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::collecting::{self, Collecting, StopSignals};
use super::reporter::Reporter;
use super::session::Session;
use crate::cli::TraceOptions;
use crate::collector::Collector;
use crate::console;
use crate::host::allocator::Custom;
use crate::host::group::Group;
use crate::host::{Held, Process, limits};
use crate::ids::{Pid, ProcessId};
use crate::ledger::HeapProbes;
use crate::output::file;
use crate::recording::Recorder;
use crate::stacks::Symbols;
use crate::units::{Count, Seconds};

const STATUS_PAUSE: Duration = Duration::from_millis(250);

pub fn run(options: &TraceOptions) -> Result<ExitCode> {
    let mut pids: Vec<Pid> = options.pid.iter().flat_map(|pids| &pids.0).copied().collect();
    pids.sort_unstable();
    pids.dedup();
    let mut outputs = plan_outputs(options, if let [only] = pids[..] { only.0 } else { std::process::id() })?;
    let cannot_trace = |pid: Pid| format!("cannot trace pid {pid}");
    let find = |&pid| Process::for_tracing(pid).with_context(|| cannot_trace(pid));
    let processes: Vec<Process> = pids.iter().map(find).collect::<Result<_>>()?;
    let group = group(options)?;
    let subject = match (options.command.first(), &group) {
        (Some(name), _) => format!("cannot trace {}", name.display()),
        (None, Some(group)) => format!("cannot audit {group}"),
        (None, None) => cannot_trace(pids[0]),
    };

    let inherited = limits::raise();
    let (mut collector, streams) =
        collecting::prepare(&options.probing, group.is_some()).context(subject.clone())?;
    let mut targets = Vec::new();
    for process in processes {
        let id = collector.attach(process).with_context(|| cannot_trace(process.pid))?;
        targets.push(probe_heap(&mut collector, id, process));
        collector.catch_up(&streams.drain);
    }
    let held = (!options.command.is_empty()).then(|| Held::spawn(&options.command, inherited)).transpose()?;
    if let Some(held) = &held {
        outputs = plan_outputs(options, held.pid.0)?;
        let process = Process::for_tracing(held.pid).context(subject.clone())?;
        let id = collector.attach_new(process).context(subject.clone())?;
        held.load_libraries().context(subject)?;
        targets.push(probe_heap(&mut collector, id, process));
    }
    if let Some(group) = &group {
        let count = collector.audit(group.clone(), options.duration.is_none());
        if count == 0 {
            let hint = if let Group::Container(_) = group { " (give its id, not its name)" } else { "" };
            log::warn!("{group} has no process here{hint}; waiting for one");
        }
        targets.push(format!("{group} ({})", Count(count as u64, "process")));
    }
    for Custom { library, prefix } in collector.unmatched_allocators() {
        log::warn!(
            "no file with {library} in its name has {prefix}malloc and {prefix}free so far; check --allocator with nm"
        );
    }

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let signals = StopSignals::new(&runtime)?;
    let mut collecting = Collecting::start(collector, streams, &runtime)?;
    announce(&targets, options);
    let command = held.map(Held::release);

    let (reporter, recorder) = outputs;
    let about = collecting::about(&options.probing, group.as_ref());
    let mut session = Session::new(about, Symbols::new(options.probing.debug_dir.clone()), recorder);
    runtime.block_on(supervise(options, &mut session, &reporter, &mut collecting, signals));
    console::clear_status();
    let is_whole = collecting.finish();
    limits::trim_heap();

    let is_recorded = session.finish_recording();
    let report = reporter.judge(session.trace());
    let status = reporter.finish(&report);
    if let Some(group) = group.filter(|group| *group != Group::All && report.processes.is_empty()) {
        anyhow::bail!("{group} had no process to report on this node; check its id");
    }
    let command_failure = command.and_then(|command| command_failure(command, &session));
    Ok(command_failure.unwrap_or(if is_whole && is_recorded { status } else { ExitCode::FAILURE }))
}

fn group(options: &TraceOptions) -> Result<Option<Group>> {
    let cgroup = options.cgroup.as_deref().map(Group::cgroup).transpose()?;
    let (container, job) =
        (options.container.clone().map(Group::Container), options.slurm_job.clone().map(Group::SlurmJob));
    Ok(options.all.then_some(Group::All).or(cgroup).or(container).or(job))
}

/// `pid` is what `%p` stands for.
fn plan_outputs(options: &TraceOptions, pid: u32) -> Result<(Reporter, Option<Recorder>)> {
    let reporter = Reporter::new(&options.output, pid)?;
    let Some(path) = options.record.as_deref().map(|path| file::expand(path, pid)) else {
        return Ok((reporter, None));
    };
    let is_output = |output: &std::path::PathBuf| {
        std::path::absolute(file::expand(output, pid)).ok() == std::path::absolute(&path).ok()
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
fn announce(targets: &[String], options: &TraceOptions) {
    let what = if targets.len() <= 3 {
        targets.join(", ")
    } else {
        Count(targets.len() as u64, "process").to_string()
    };
    match options.duration {
        Some(duration) => log::info!("tracing {what} for {}", Seconds(duration.as_secs_f64())),
        None => log::info!("tracing {what}; press Ctrl-C for the report"),
    }
}

/// Ticks after each `period`, or never.
fn timer(period: Option<Duration>) -> Interval {
    let period = period.unwrap_or(Duration::from_secs(u32::MAX.into()));
    let mut timer = tokio::time::interval_at(Instant::now() + period, period);
    timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
    timer
}

/// Runs until the collector has sent its last update.
async fn supervise(
    options: &TraceOptions,
    session: &mut Session,
    reporter: &Reporter,
    collecting: &mut Collecting,
    mut signals: StopSignals,
) {
    let began = Instant::now();
    let (mut deadline, mut interim) = (timer(options.duration), timer(options.interval));
    // A command shares the terminal, and a status line would get mixed up with what it prints.
    let mut status = timer(options.command.is_empty().then_some(STATUS_PAUSE));
    loop {
        tokio::select! {
            biased;
            () = signals.next() => collecting.stop(),
            _ = deadline.tick(), if !collecting.is_stopping() => collecting.stop(),
            update = collecting.updates.recv() => match update {
                Some(update) => session.absorb(update),
                None => return,
            },
            _ = interim.tick(), if !collecting.is_stopping() => {
                console::clear_status();
                reporter.interim(session.trace());
                interim.reset();
            }
            _ = status.tick() => console::show_status(&session.status(began.elapsed())),
        }
    }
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
