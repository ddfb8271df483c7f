//! `leakbpf top`: a trace or recordings, in the terminal.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::collecting::{self, Request, Signals};
use super::recordings;
use super::reporter::Reporter;
use super::tracing::{Tracing, timer};
use crate::cli::{TopOptions, TraceOptions};
use crate::host::{file, suspension};
use crate::top::{Screen, View};
use crate::units::Seconds;

const USUAL_PAUSE: Duration = Duration::from_secs(1);
/// How many times its own length the making of a report is followed by rest.
const REST: u32 = 10;

pub fn run(options: &TopOptions) -> Result<ExitCode> {
    ensure!(
        std::io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|terminal| terminal != "dumb"),
        "top needs a terminal; for reports in a pipe or a log, use leakbpf --interval TIME"
    );
    if options.files.is_empty() { live(&options.trace) } else { recorded(options) }
}

fn recorded(options: &TopOptions) -> Result<ExitCode> {
    let reporter = Reporter::new(&options.trace.output, std::process::id())?;
    let Some(report) = recordings::merge(&options.files, &[], &reporter.suppressions, true) else {
        return Ok(ExitCode::FAILURE);
    };
    let runtime = collecting::runtime()?;
    let (mut signals, mut view) = (Signals::new(&runtime)?, View::default());
    view.status = format!("recording of {}", Seconds(report.duration_s));
    view.set_report(report);
    let mut screen = Screen::open()?;
    runtime.block_on(async {
        while tokio::select! {
            request = signals.next() => match request {
                Request::Report => false,
                Request::Suspension => screen.leave_during(|| suspension::suspend_after(|| ())),
            },
            goes_on = screen.serve(&mut view) => goes_on,
        } {}
    });
    drop(screen);
    runtime.block_on(signals.leave_suspensions_to_the_kernel());
    let has_files = !options.trace.output.outputs.is_empty();
    Ok(if has_files { reporter.finish(&view.report, &[&view.report]) } else { ExitCode::SUCCESS })
}

fn live(options: &TraceOptions) -> Result<ExitCode> {
    let runtime = collecting::runtime()?;
    let log = (!options.command.is_empty()).then(|| file::temporary(".log")).transpose()?;
    let mut tracing = Tracing::start(options, &runtime, log.as_ref().map(|log| log.as_file()))?;
    let log = log.map(|log| log.keep()).transpose()?;
    let screen = Screen::open().inspect_err(|error| log::error!("{error:#}"));
    runtime.block_on(async {
        if let Ok(screen) = screen {
            watch(options, &mut tracing, screen).await;
        }
        tracing.collecting.stop();
        while let Some(update) = tracing.collecting.updates.recv().await {
            tracing.session.absorb(update);
        }
        tracing.signals.leave_suspensions_to_the_kernel().await;
    });
    let status = tracing.finish();
    log.iter().for_each(|(_, path)| log::info!("the command's output is in {}", path.display()));
    status
}

/// Runs until the user leaves. After the last target has ended, its figures stay on the screen.
async fn watch(options: &TraceOptions, tracing: &mut Tracing, mut screen: Screen) {
    let Tracing { session, collecting, reporter, signals, .. } = tracing;
    let (mut view, mut deadline) = (View::default(), timer(options.duration));
    let (mut due, mut is_over) = (Instant::now(), false);
    view.is_live = true;
    loop {
        tokio::select! {
            request = signals.next() => match request {
                Request::Report => return,
                Request::Suspension => if !screen.leave_during(|| collecting.suspend()) { return },
            },
            _ = deadline.tick() => return,
            goes_on = screen.serve(&mut view) => if !goes_on { return },
            update = collecting.updates.recv(), if !is_over => {
                is_over = update.map(|update| session.absorb(update)).is_none();
                let began = Instant::now();
                if is_over || (due <= began && !view.is_paused) {
                    view.set_report(reporter.judge(session.trace()));
                    let length = Seconds(view.report.duration_s);
                    view.status = if is_over { format!("ended after {length}") } else { format!("tracing for {length}") };
                    (view.is_live, view.is_paused) = (!is_over, false);
                    due = began + options.interval.unwrap_or(USUAL_PAUSE).max(began.elapsed() * REST);
                }
            }
        }
    }
}
