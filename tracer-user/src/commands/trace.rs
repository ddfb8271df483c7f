//! `leakbpf TARGET`: trace, then report.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::reporter::Reporter;
use super::session::Session;
use crate::analysis::About;
use crate::cli::{Mode, TraceOptions};
use crate::collector::{Collector, Update};
use crate::console;
use crate::host::allocator::Custom;
use crate::host::{self, Fields, Held, Process, limits};
use crate::ids::{Pid, ProcessId};
use crate::ledger::HeapProbes;
use crate::output::file;
use crate::probes::{Probes, Streams};
use crate::recording::Recorder;
use crate::stacks::Symbols;
use crate::units::{Count, Seconds};

const STATUS_PAUSE: Duration = Duration::from_millis(250);

pub fn run(options: &TraceOptions) -> Result<ExitCode> {
    let reporter = Reporter::new(&options.output)?;
    if let Some(path) = &options.record {
        let is_output = |output| std::path::absolute(output).ok() == std::path::absolute(path).ok();
        ensure!(
            !options.output.outputs.iter().any(is_output),
            "{} is both the recording and a report; give them different names",
            path.display()
        );
        file::check(path).map_err(|error| file::cannot_write(path, &error))?;
    }
    let mut pids: Vec<Pid> = options.pid.iter().flat_map(|pids| &pids.0).copied().collect();
    pids.sort_unstable();
    pids.dedup();
    let cannot_trace = |pid: Pid| format!("cannot trace pid {pid}");
    let find = |&pid| Process::for_tracing(pid).with_context(|| cannot_trace(pid));
    let processes: Vec<Process> = pids.iter().map(find).collect::<Result<_>>()?;
    let subject = options
        .command
        .first()
        .map_or_else(|| cannot_trace(pids[0]), |name| format!("cannot trace {}", name.display()));

    let inherited = limits::raise();
    let (probes, streams) = Probes::load(options.mode != Mode::Pages).context(subject.clone())?;
    limits::trim_heap();
    let Streams { drain, log } = streams;
    let mut collector = Collector::new(
        probes,
        (options.mode == Mode::Auto).then_some(options.max_overhead),
        options.max_memory,
        options.allocator.clone(),
    );
    let mut targets = Vec::new();
    for process in processes {
        let id = collector.attach(process).with_context(|| cannot_trace(process.pid))?;
        targets.push(probe_heap(&mut collector, id, process));
        collector.catch_up(&drain);
    }
    let held = (!options.command.is_empty()).then(|| Held::spawn(&options.command, inherited)).transpose()?;
    if let Some(held) = &held {
        let process = Process::for_tracing(held.pid).context(subject.clone())?;
        let id = collector.attach_new(process).context(subject.clone())?;
        held.load_libraries().context(subject)?;
        targets.push(probe_heap(&mut collector, id, process));
    }

    for Custom { library, prefix } in collector.unmatched_allocators() {
        log::warn!(
            "no file with {library} in its name has {prefix}malloc and {prefix}free so far; check --allocator with nm"
        );
    }

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let signals = runtime.block_on(async { stop_signals() })?;
    runtime.spawn(log.forward());
    let stop = Arc::new(AtomicBool::new(false));
    let (sender, updates) = mpsc::unbounded_channel();
    let collecting = std::thread::Builder::new().name("collector".into()).spawn({
        let stop = Arc::clone(&stop);
        move || collector.run(&drain, &stop, move |update| _ = sender.send(update))
    })?;
    announce(&targets, options);
    let command = held.map(Held::release);

    let started_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let about = About { host: host::name(), mode: options.mode.name(), started_at };
    let recorder = options.record.as_deref().map(Recorder::new);
    let mut session = Session::new(about, Symbols::new(options.debug_dir.clone()), recorder);
    runtime.block_on(supervise(options, &mut session, &reporter, updates, signals, &stop));
    console::clear_status();
    let has_crashed = collecting.join().is_err();
    limits::trim_heap();

    let is_recorded = session.finish_recording();
    let status = reporter.finish(&[session.trace()]);
    let command_failure = command.and_then(|command| command_failure(command, &session));
    Ok(command_failure.unwrap_or(if has_crashed || !is_recorded { ExitCode::FAILURE } else { status }))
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

fn stop_signals() -> std::io::Result<Vec<Signal>> {
    let ignored = Fields::read("/proc/self/status")
        .ok()
        .and_then(|status| u64::from_str_radix(status.text("SigIgn")?, 16).ok());
    let is_under_nohup = ignored.is_some_and(|mask| mask & 1 << (libc::SIGHUP - 1) != 0);
    let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter();
    kinds.chain((!is_under_nohup).then(SignalKind::hangup)).map(signal).collect()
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
    mut updates: UnboundedReceiver<Update>,
    signals: Vec<Signal>,
    stop: &Arc<AtomicBool>,
) {
    for mut signal in signals {
        let stop = Arc::clone(stop);
        tokio::spawn(async move {
            signal.recv().await;
            stop.store(true, Ordering::Relaxed);
        });
    }
    let began = Instant::now();
    let (mut deadline, mut interim) = (timer(options.duration), timer(options.interval));
    // A command shares the terminal, and a status line would get mixed up with what it prints.
    let mut status = timer(options.command.is_empty().then_some(STATUS_PAUSE));
    loop {
        tokio::select! {
            biased;
            _ = deadline.tick(), if !stop.load(Ordering::Relaxed) => stop.store(true, Ordering::Relaxed),
            update = updates.recv() => match update {
                Some(update) => session.absorb(update),
                None => return,
            },
            _ = interim.tick(), if !stop.load(Ordering::Relaxed) => {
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
