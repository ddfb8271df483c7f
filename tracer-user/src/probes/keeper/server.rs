//! The keeper's own life: one thread serves the tracer, and one watches the alarms and the tracer's state.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::SigSet;
use serde::Serialize;
use tracer_ebpf::records::Alarm;
use tracer_ebpf::tables::Gate;

use super::holdings::Holdings;
use super::programs::Programs;
use super::{Answer, Request, Setup};
use crate::host::{Fields, limits};
use crate::probes::loaded::Bits;
use crate::probes::monotonic_ns;

const LOOK_MS: u16 = 50;
/// A debugger or strace stops the tracer for moments, which is no trouble.
const LONGEST_STOP: Duration = Duration::from_millis(200);

pub fn serve() -> Result<()> {
    // A batch system signals every process of a job. This one ends with its input.
    SigSet::all().thread_block()?;
    nix::sys::prctl::set_name(&std::ffi::CString::new(super::NAME)?)?;
    limits::prefer_this_thread();
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut lines = BufReader::new(&socket).lines();
    let Setup { maps } = serde_json::from_str(&lines.next().context("only leakbpf itself starts this")??)?;
    // SAFETY: the tracer has left these descriptors open for this process, and names each once.
    let maps = maps.into_iter().map(|(name, descriptor)| (name, unsafe { OwnedFd::from_raw_fd(descriptor) }));
    let holdings = match start(maps.collect()) {
        Ok(holdings) => holdings,
        Err(error) => return answer::<bool>(&socket, Err(error)),
    };
    let outcome = answer(&socket, Ok(holdings.has_multi())).and_then(|()| {
        lines.try_for_each(|line| match serde_json::from_str(&line?)? {
            Request::Attach(order) => answer(&socket, holdings.attach(order)),
            Request::Detach { number } => {
                holdings.release(|order| order.number == number);
                Ok(())
            }
            Request::Settle => {
                holdings.settle();
                answer(&socket, Ok(()))
            }
        })
    });
    holdings.release(|_| true);
    holdings.settle();
    outcome
}

fn answer<T: Serialize>(mut socket: &UnixStream, outcome: Result<T>) -> Result<()> {
    let answer: Answer<T> = outcome.map_err(|error| error.root_cause().to_string());
    Ok(socket.write_all((serde_json::to_string(&answer)? + "\n").as_bytes())?)
}

fn start(maps: HashMap<String, OwnedFd>) -> Result<Arc<Holdings>> {
    let map = |name: &str| -> Result<Map> {
        Ok(Map::from_map_data(MapData::from_fd(maps.get(name).context("a map is missing")?.try_clone()?)?)?)
    };
    let (alarms, gates) = (RingBuf::try_from(map("ALARMS")?)?, map("GATES")?.try_into()?);
    let wakeups = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    wakeups.add(&alarms, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
    let holdings = Arc::new(Holdings::new(Programs::load(maps)?));
    let mut watch = Watch { holdings: Arc::clone(&holdings), alarms, gates, stop: None };
    std::thread::Builder::new().spawn(move || watch.run(&wakeups))?;
    Ok(holdings)
}

struct Watch {
    holdings: Arc<Holdings>,
    alarms: RingBuf<MapData>,
    gates: aya::maps::HashMap<MapData, u32, Bits<Gate>>,
    /// While the tracer is stopped: its count of context switches, and since when that has been the same.
    stop: Option<(Option<u64>, Instant)>,
}

impl Watch {
    fn run(&mut self, wakeups: &Epoll) {
        let (status, mut looked) = (format!("/proc/{}/status", nix::unistd::getppid()), Instant::now());
        loop {
            let _ = wakeups.wait(&mut [EpollEvent::empty()], LOOK_MS);
            while let Some(bytes) = self.alarms.next() {
                match bytemuck::pod_read_unaligned(&bytes) {
                    Alarm { pid, spent_window: 0 } => self.holdings.clean_children_of(pid as u32),
                    Alarm { pid, spent_window } => {
                        self.holdings
                            .release(|order| (order.pid.into(), order.window) == (pid, spent_window));
                    }
                }
            }
            if looked.elapsed() >= Duration::from_millis(LOOK_MS.into()) {
                looked = Instant::now();
                let pids = self.holdings.pids();
                if !pids.is_empty() && self.is_tracer_stopped(&status) {
                    self.interrupt(&pids);
                }
            }
        }
    }

    fn is_tracer_stopped(&mut self, status: &str) -> bool {
        let status = Fields::read(status).ok();
        let status =
            status.filter(|status| status.text("State").is_some_and(|state| state.starts_with(['T', 't'])));
        let switches = status.map(|status| status.number("voluntary_ctxt_switches"));
        let unchanged = self.stop.filter(|(earlier, _)| Some(*earlier) == switches);
        self.stop = unchanged.or(switches.map(|switches| (switches, Instant::now())));
        self.stop.is_some_and(|(_, since)| since.elapsed() >= LONGEST_STOP)
    }

    /// The gates close first, or blocks would be recorded whose release is not.
    fn interrupt(&mut self, pids: &[u32]) {
        for pid in pids {
            if let Ok(Bits(gate)) = self.gates.get(pid, 0) {
                let _ = self.gates.insert(pid, Bits(Gate { window: 0, fork_ns: 0, ..gate }), 0);
            }
        }
        let _ = nix::unistd::write(std::io::stdout(), &monotonic_ns().to_ne_bytes());
        self.holdings.release(|order| pids.contains(&order.pid));
    }
}
