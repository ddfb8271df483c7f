//! `leakbpf agent`: an audit without end. It runs in periods, each with a collector and a recording of its own, so
//! that nothing which it learns can pile up.

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, oneshot};

use super::collecting::{self, Collecting, Request, Signals};
use super::reporter::read_suppressions;
use super::session::Session;
use crate::agent::archive::Archive;
use crate::agent::handover::Handover;
use crate::agent::server::{self, Answer, Question, Route};
use crate::agent::token::Token;
use crate::analysis::{self, ProcessReport, Report, Suppressions};
use crate::cli::AgentOptions;
use crate::host::file;
use crate::host::group::Group;
use crate::host::{Process, limits};
use crate::ledger::Filter;
use crate::output::metrics::{self, Totals};
use crate::output::{Document, Format, Style};
use crate::recording::Recorder;
use crate::stacks::Symbols;

/// A report answers for so long, so that requests cannot keep the agent busy.
const FRESH: Duration = Duration::from_secs(2);
const CHORES_PAUSE: Duration = Duration::from_secs(5);
/// Even at its memory cap a period lasts this long.
const SHORTEST_PERIOD: Duration = Duration::from_secs(60);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

struct Agent<'a> {
    options: &'a AgentOptions,
    archive: Archive,
    suppressions: Suppressions,
    signals: Signals,
    questions: mpsc::Receiver<Question>,
    /// With the time until which it is used.
    report: Option<(Report, Instant)>,
    handover: Option<Handover>,
    period_began: Instant,
    /// Of the periods that are over.
    totals: Totals,
    is_asked_to_stop: bool,
}

pub fn run(options: &AgentOptions) -> Result<ExitCode> {
    let (suppressions, archive) =
        (read_suppressions(&options.suppressions)?, Archive::open(&options.record_dir, options.max_disk)?);
    let token_path = options.token_file.clone().unwrap_or_else(|| archive.token_path());
    let token = Token::read_or_make(&token_path)?;
    limits::raise();
    let runtime = collecting::runtime()?;
    let (address, questions) = runtime.block_on(server::start(options.listen, token))?;
    let signals = Signals::new(&runtime)?;
    let mut agent = Agent {
        options,
        archive,
        suppressions,
        signals,
        questions,
        report: None,
        handover: None,
        period_began: Instant::now(),
        totals: Totals::default(),
        is_asked_to_stop: false,
    };
    let mut is_first = true;
    while !agent.is_asked_to_stop {
        let mut collecting = agent.between_periods(&runtime, || start(options, &runtime))?;
        if std::mem::take(&mut is_first) {
            log::info!("the bearer token for stacks and locations is in {}", token_path.display());
            log::info!("tracing this machine; metrics are at http://{address}/metrics");
        }
        agent.period_began = Instant::now();
        let path = agent.archive.path(".leakbpf");
        let about = collecting::about(&options.probing, Filter::default(), Some(&Group::All));
        let mut session =
            Session::new(about, Symbols::new(options.probing.debug_dir.clone()), Some(Recorder::new(&path)));
        runtime.block_on(agent.serve(&mut session, &mut collecting, &path));
        agent.totals = agent.totals(&session);
        agent.handover = Some(Handover::new(agent.new_report(&mut session), agent.period_began.elapsed()));
        agent.report = None;
        let is_whole = agent.between_periods(&runtime, move || {
            let is_whole = collecting.finish();
            session.finish_recording(is_whole);
            is_whole
        });
        ensure!(is_whole, "the collector has failed; start the agent again");
        agent.archive.prune(&path);
        limits::trim_heap();
    }
    Ok(ExitCode::SUCCESS)
}

fn start(options: &AgentOptions, runtime: &Runtime) -> Result<Collecting> {
    let (mut collector, streams) = collecting::prepare(&options.probing, Filter::default(), true)
        .context("cannot audit this machine")?;
    collector.audit(Group::All, false);
    Collecting::start(collector, streams, runtime)
}

/// `updated` is when the collector was last heard from.
fn answer<'a>(route: Route, updated: Instant, totals: Totals, report: impl FnOnce() -> &'a Report) -> Answer {
    if updated.elapsed() > LONGEST_SILENCE {
        return Err("The collector has sent nothing for a minute.".into());
    }
    let mut body = Vec::new();
    match route {
        Route::Health => body.extend(b"ok\n"),
        Route::Metrics(locations) => body = metrics::render(report(), totals, locations).into(),
        Route::Heap => {
            report().write(Format::Pprof, Style::default(), &mut body).map_err(|error| error.to_string())?;
        }
    }
    Ok(body)
}

fn is_alive(process: &ProcessReport) -> bool {
    Process::find(process.pid).is_some_and(|found| found.start_ticks() == process.start_ticks)
}

impl Agent<'_> {
    /// Runs until the period's collector has sent its last update.
    async fn serve(&mut self, session: &mut Session, collecting: &mut Collecting, recording: &Path) {
        let mut updated = Instant::now();
        let mut end = std::pin::pin!(tokio::time::sleep(self.options.rotate));
        let mut chores = tokio::time::interval(CHORES_PAUSE);
        let (mut kills_told, mut kills_seen) = (0, 0);
        loop {
            tokio::select! {
                request = self.signals.next() => match request {
                    Request::Report => {
                        self.is_asked_to_stop = true;
                        collecting.stop();
                    }
                    Request::Suspension => collecting.suspend(),
                },
                () = &mut end, if !collecting.is_stopping() => collecting.stop(),
                update = collecting.updates.recv() => {
                    let is_last = update.map(|update| session.absorb(update)).is_none();
                    updated = Instant::now();
                    // The kernel counts a kill before the victim has ended, so the report waits for one more update.
                    let kills = session.history().oom_kills;
                    if kills_seen > kills_told || (is_last && kills > kills_told) {
                        kills_told = kills;
                        self.save_report(session);
                    }
                    kills_seen = kills;
                    if is_last {
                        return;
                    }
                }
                Some((route, asker)) = self.questions.recv() => {
                    let _ = asker.send(answer(route, updated, self.totals(session), || self.report(session)));
                }
                _ = chores.tick() => {
                    self.archive.prune(recording);
                    if self.is_full(session, recording) && self.period_began.elapsed() > SHORTEST_PERIOD {
                        collecting.stop();
                    }
                }
            }
        }
    }

    /// Removing and loading probes can take longer than a scrape may, and a failed scrape resets an alert. So another
    /// thread answers from the last period's report until `work` is done.
    fn between_periods<T>(&mut self, runtime: &Runtime, work: impl FnOnce() -> T) -> T {
        let Some(Handover { report, .. }) = &self.handover else { return work() };
        let (questions, totals, began) = (&mut self.questions, self.totals, Instant::now());
        let (working, mut done) = oneshot::channel::<()>();
        let answering = async move {
            loop {
                tokio::select! {
                    _ = &mut done => return,
                    Some((route, asker)) = questions.recv() => {
                        let _ = asker.send(answer(route, began, totals, || report));
                    }
                }
            }
        };
        std::thread::scope(|scope| {
            let _working = working;
            // Without the thread, questions only wait.
            let _ = std::thread::Builder::new().spawn_scoped(scope, || runtime.block_on(answering));
            work()
        })
    }

    /// Whether the period has used up its memory or its share of the disk.
    fn is_full(&self, session: &Session, recording: &Path) -> bool {
        let own = Process::own().counters().map_or(0, |counters| counters.anonymous + counters.swap);
        let disk = recording.metadata().map_or(0, |about| about.len());
        own + session.helper_bytes() > self.options.probing.max_memory || disk > self.options.max_disk / 2
    }

    fn totals(&self, session: &Session) -> Totals {
        let history = session.history();
        Totals {
            oom_kills: self.totals.oom_kills + history.oom_kills,
            lost_events: self.totals.lost_events + history.losses.total(),
        }
    }

    fn report(&mut self, session: &mut Session) -> &Report {
        let fresh = self.report.take().filter(|(_, until)| *until >= Instant::now());
        let fresh = fresh.unwrap_or_else(|| (self.new_report(session), Instant::now() + FRESH));
        &self.report.insert(fresh).0
    }

    fn new_report(&mut self, session: &mut Session) -> Report {
        self.handover.take_if(|handover| handover.is_over(self.period_began.elapsed()));
        let mut report = analysis::report(session.trace(), &self.suppressions);
        self.handover.iter().for_each(|handover| handover.fill(&mut report, is_alive));
        report
    }

    fn save_report(&self, session: &mut Session) {
        let report = analysis::report(session.trace(), &self.suppressions);
        let text = self.archive.path("-oom.txt");
        for (path, format) in [(text.with_extension("json"), Format::Json), (text, Format::Text)] {
            match file::replace(&path, |to| report.write(format, Style::default(), to)) {
                Ok(_) => log::info!("a process was killed for lack of memory; wrote {}", path.display()),
                Err(error) => log::warn!("{}", file::cannot_write(&path, &error)),
            }
        }
    }
}
