//! The tracer's side of the keeper.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Answer, Effort, Order, Point, Request, Setup};
use crate::allocator::ProbePoint;
use crate::host::Process;
use crate::probes::monotonic_ns;

pub struct Keeper {
    maps: Vec<(String, OwnedFd)>,
    /// It is started again if it has been killed.
    running: Option<Running>,
    attachments: u64,
    /// When it took all probes off, until the collector has been told.
    interrupted_ns: Option<u64>,
}

struct Running {
    child: Child,
    requests: Arc<UnixStream>,
    answers: BufReader<UnixStream>,
    notices: UnixStream,
    /// Its answer to the setup, once that is read.
    has_multi: Option<bool>,
}

/// The probes on one allocator in one process. They stay until this is dropped, unless the keeper ends them first.
pub struct Attachment {
    number: u64,
    requests: Arc<UnixStream>,
    pub effort: Effort,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let _ = send(&self.requests, &Request::Detach { number: self.number });
    }
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

impl Running {
    fn start(maps: &[(String, OwnedFd)]) -> Result<Self> {
        let ((requests, input), (notices, output)) = (UnixStream::pair()?, UnixStream::pair()?);
        notices.set_nonblocking(true)?;
        let maps: Vec<_> = maps.iter().map(|(name, map)| (name.clone(), map.as_raw_fd())).collect();
        let inherited: Vec<RawFd> = maps.iter().map(|(_, descriptor)| *descriptor).collect();
        let mut command = Command::new("/proc/self/exe");
        command.arg0(super::NAME).arg("keeper");
        command.stdin(OwnedFd::from(input)).stdout(OwnedFd::from(output)).stderr(Stdio::null());
        // SAFETY: the child makes only system calls, on descriptors that are open.
        unsafe {
            command.pre_exec(move || {
                inherited.iter().for_each(|descriptor| _ = libc::fcntl(*descriptor, libc::F_SETFD, 0));
                // A signal to the tracer's group must not reach it.
                Ok(nix::unistd::setsid().map(drop)?)
            })
        };
        let child = command.spawn().context("cannot start the process that keeps the probes")?;
        let answers = BufReader::new(requests.try_clone()?);
        let running = Self { child, requests: Arc::new(requests), answers, notices, has_multi: None };
        send(&running.requests, &Setup { maps })?;
        Ok(running)
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        let _ = self.answers.read_line(&mut line);
        let answer: Answer<T> = serde_json::from_str(&line)
            .map_err(|_| anyhow!("the process that keeps the probes has ended"))?;
        answer.map_err(anyhow::Error::msg)
    }

    fn has_multi(&mut self) -> Result<bool> {
        let has_multi = self.has_multi.map_or_else(|| self.receive(), Ok)?;
        Ok(*self.has_multi.insert(has_multi))
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.has_multi()?;
        send(&self.requests, request)?;
        self.receive()
    }
}

impl Drop for Running {
    /// Waits until the probes are gone.
    fn drop(&mut self) {
        let _ = self.requests.shutdown(Shutdown::Both);
        let _ = self.child.wait();
    }
}

impl Keeper {
    /// It loads its programs while the caller goes on.
    pub fn start(maps: Vec<(String, OwnedFd)>) -> Result<Self> {
        Ok(Self { running: Some(Running::start(&maps)?), maps, attachments: 0, interrupted_ns: None })
    }

    fn running(&mut self) -> Result<&mut Running> {
        self.read_notices();
        let running = self.running.take().map_or_else(|| Running::start(&self.maps), Ok)?;
        Ok(self.running.insert(running))
    }

    /// Fails if the kernel has refused the programs.
    pub fn has_multi(&mut self) -> Result<bool> {
        self.running()?.has_multi()
    }

    /// `file` is a path under `/proc/self`.
    pub fn attach(
        &mut self,
        process: Process,
        window: u64,
        file: &Path,
        points: &[ProbePoint],
    ) -> Result<Attachment> {
        self.attachments += 1;
        let number = self.attachments;
        let point = |point: &ProbePoint| Point { offset: point.at.0, site: point.site.0, rank: point.rank };
        let order = Order {
            number,
            pid: process.pid.0,
            thread: process.live_thread.0,
            window,
            file: Process::own().path("").join(file.strip_prefix("/proc/self")?),
            points: points.iter().map(point).collect(),
        };
        let running = self.running()?;
        let effort = running.ask(&Request::Attach(order))?;
        Ok(Attachment { number, requests: Arc::clone(&running.requests), effort })
    }

    /// Waits until the probes that are coming off are gone.
    pub fn settle(&mut self) {
        self.running.iter_mut().for_each(|running| _ = running.ask::<()>(&Request::Settle));
    }

    pub fn read_notices(&mut self) {
        let mut time = [0; 8];
        while let Some(running) = &mut self.running {
            let ns = match running.notices.read_exact(&mut time) {
                Ok(()) => u64::from_ne_bytes(time),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => (self.running = None, monotonic_ns()).1,
            };
            self.interrupted_ns = self.interrupted_ns.or(Some(ns));
        }
    }

    /// When all probes came off unasked, if that was by `until_ns`. It tells once.
    pub fn take_interruption(&mut self, until_ns: u64) -> Option<u64> {
        self.interrupted_ns.take_if(|ns| *ns <= until_ns)
    }
}
