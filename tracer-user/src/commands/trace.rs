//! `leakbpf TARGET`: trace, then report.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::collecting::{self, Request};
use super::tracing::{Tracing, timer};
use crate::cli::TraceOptions;
use crate::console;

const STATUS_PAUSE: Duration = Duration::from_millis(250);

pub fn run(options: &TraceOptions) -> Result<ExitCode> {
    let runtime = collecting::runtime()?;
    let mut tracing = Tracing::start(options, &runtime, None)?;
    runtime.block_on(supervise(options, &mut tracing));
    console::clear_status();
    tracing.finish()
}

/// Runs until the collector has sent its last update.
async fn supervise(options: &TraceOptions, tracing: &mut Tracing) {
    let Tracing { session, collecting, reporter, signals, .. } = tracing;
    let began = Instant::now();
    let (mut deadline, mut interim) = (timer(options.duration), timer(options.interval));
    // A command shares the terminal, and a status line would get mixed up with what it prints.
    let mut status = timer(options.command.is_empty().then_some(STATUS_PAUSE));
    loop {
        tokio::select! {
            biased;
            request = signals.next() => match request {
                Request::Report => collecting.stop(),
                Request::Suspension => collecting.suspend(),
            },
            _ = deadline.tick(), if !collecting.is_stopping() => collecting.stop(),
            update = collecting.updates.recv() => match update {
                Some(update) => session.absorb(update),
                None => return signals.leave_suspensions_to_the_kernel().await,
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
