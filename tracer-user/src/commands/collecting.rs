//! Starts a collector, for a trace or for the agent.

use std::sync::mpsc::{Sender, channel, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use crate::analysis::About;
use crate::cli::{Mode, ProbingOptions};
use crate::collector::{Collector, Order, Update};
use crate::host::group::{self, Group};
use crate::host::{self, Fields, limits, suspension};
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
    orders: Sender<Order>,
    is_stopping: bool,
    thread: JoinHandle<()>,
    log: Option<tokio::task::JoinHandle<std::io::Result<()>>>,
}

impl Collecting {
    pub fn start(
        collector: Collector,
        Streams { mut drain, log }: Streams,
        runtime: &Runtime,
    ) -> Result<Self> {
        let ((orders, inbox), (sender, updates)) = (channel(), mpsc::unbounded_channel());
        let thread = std::thread::Builder::new()
            .name("collector".into())
            .spawn(move || collector.run(&mut drain, &inbox, move |update| _ = sender.send(update)))?;
        Ok(Self {
            updates,
            orders,
            is_stopping: false,
            thread,
            log: log.map(|log| runtime.spawn(log.forward())),
        })
    }

    pub fn stop(&mut self) {
        self.is_stopping = true;
        let _ = self.orders.send(Order::Stop);
    }

    /// Stops the trace when `wait`, which gets a thread of its own, returns.
    pub fn stop_after(&self, wait: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
        let orders = self.orders.clone();
        let stop = move || {
            wait();
            let _ = orders.send(Order::Stop);
        };
        std::thread::Builder::new().name("stopper".into()).spawn(stop).map(drop)
    }

    /// Stops this process as Ctrl-Z asks, once that costs no target more than its budget.
    pub fn suspend(&self) {
        suspension::suspend_after(|| {
            let (asker, answers) = sync_channel(0);
            // A collector that has ended needs no pause.
            if self.orders.send(Order::Pause(asker)).is_ok() {
                let _ = answers.recv();
            }
            answers
        });
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    /// Waits until the probes are gone, and tells whether the collector ran to its end.
    pub fn finish(self) -> bool {
        self.log.iter().for_each(|log| log.abort());
        self.thread.join().is_ok()
    }
}

/// What a signal asks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Request {
    Report,
    Suspension,
}

pub struct Signals(Vec<(Signal, Request)>);

impl Signals {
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
            .map(|kind| (kind, Request::Report))
            .chain([(SignalKind::from_raw(libc::SIGTSTP), Request::Suspension)])
            .map(|(kind, request)| Ok((signal(kind)?, request)))
            .collect::<std::io::Result<_>>()
            .map(Self)
    }

    /// For when nobody will call `next` again. A tracer that went on and ended while its command was stopped would
    /// leave that in an orphaned group, which the kernel hangs up.
    pub async fn leave_suspensions_to_the_kernel(&mut self) {
        suspension::stop_catching(false);
        self.0.retain(|(_, request)| *request == Request::Suspension);
        suspension::stop_catching(tokio::time::timeout(Duration::from_millis(1), self.next()).await.is_ok());
    }

    pub async fn next(&mut self) -> Request {
        use std::task::Poll;
        std::future::poll_fn(|context| {
            let mut signals = self.0.iter_mut();
            let ready = signals
                .find_map(|(signal, request)| signal.poll_recv(context).is_ready().then_some(*request));
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
