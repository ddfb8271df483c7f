//! Starts a collector, for a trace or for the agent.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::Result;
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use crate::analysis::About;
use crate::cli::{Mode, ProbingOptions};
use crate::collector::{Collector, Update};
use crate::host::group::{self, Group};
use crate::host::{self, Fields, limits};
use crate::ledger::Filter;
use crate::probes::{self, Probes, Streams};

pub fn runtime() -> std::io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// A collector that is not running yet. An audit goes on without the rights for eBPF.
pub fn prepare(options: &ProbingOptions, filter: Filter, is_audit: bool) -> Result<(Collector, Streams)> {
    group::check_procfs()?;
    let (probes, streams) = match probes::check_rights() {
        Err(error) if is_audit => {
            log::warn!("only a census is taken, with no stacks: {error}");
            Probes::none()?
        }
        _ => Probes::load(options.mode != Mode::Pages)?,
    };
    limits::trim_heap();
    let budget = (options.mode == Mode::Auto).then_some(options.max_overhead);
    Ok((Collector::new(probes, budget, options.max_memory, options.allocator.clone(), filter), streams))
}

pub fn about(options: &ProbingOptions, filter: Filter, group: Option<&Group>) -> About {
    let slurm = |name| std::env::var(name).ok().filter(|_| group.is_some());
    About {
        host: host::name(),
        mode: options.mode.name(),
        started_at: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        group: group.map(Group::to_string),
        node: slurm("SLURMD_NODENAME"),
        node_list: slurm("SLURM_STEP_NODELIST"),
        filter,
    }
}

pub struct Collecting {
    /// It closes after the last update.
    pub updates: UnboundedReceiver<Update>,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
    log: Option<tokio::task::JoinHandle<std::io::Result<()>>>,
}

impl Collecting {
    pub fn start(
        collector: Collector,
        Streams { mut drain, log }: Streams,
        runtime: &Runtime,
    ) -> Result<Self> {
        let (stop, (sender, updates)) = (Arc::new(AtomicBool::new(false)), mpsc::unbounded_channel());
        let thread = std::thread::Builder::new().name("collector".into()).spawn({
            let stop = Arc::clone(&stop);
            move || collector.run(&mut drain, &stop, move |update| _ = sender.send(update))
        })?;
        Ok(Self { updates, stop, thread, log: log.map(|log| runtime.spawn(log.forward())) })
    }

    pub fn stop(&self) {
        self.stop.store(true, Ordering::Relaxed);
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    /// Waits until the probes are gone, and tells whether the collector ran to its end.
    pub fn finish(self) -> bool {
        self.log.iter().for_each(|log| log.abort());
        self.thread.join().is_ok()
    }
}

/// The signals that ask for the report.
pub struct StopSignals(Vec<Signal>);

impl StopSignals {
    pub fn new(runtime: &Runtime) -> std::io::Result<Self> {
        let _inside = runtime.enter();
        let status = Fields::read("/proc/self/status").ok();
        let ignored = status.and_then(|status| u64::from_str_radix(status.text("SigIgn")?, 16).ok());
        let is_under_nohup = ignored.is_some_and(|mask| mask & 1 << (libc::SIGHUP - 1) != 0);
        let kinds = [
            SignalKind::interrupt(),
            SignalKind::terminate(),
            SignalKind::quit(),
            SignalKind::user_defined1(),
            SignalKind::user_defined2(),
        ]
        .into_iter();
        kinds
            .chain((!is_under_nohup).then(SignalKind::hangup))
            .map(signal)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    pub async fn next(&mut self) {
        use std::task::Poll;
        std::future::poll_fn(|context| {
            match self.0.iter_mut().any(|signal| signal.poll_recv(context).is_ready()) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
    }
}
