//! Starts a command and holds it until the probes are in place.
//!
//! Which allocator a program uses is known only once its libraries are mapped. So the command starts under ptrace,
//! stops before its first instruction, and stops again when the dynamic loader has mapped everything but run
//! nothing. Then it is released, and never stopped again.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow};
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};

use super::limits::Inherited;
use super::user::Account;
use super::{InvokingUser, Process};
use crate::arch;
use crate::ids::{Address, Pid};

/// A command that has not run any of its own code. Dropping it ends it.
pub struct Held {
    child: Option<Child>,
    pub pid: Pid,
}

impl Held {
    /// If there is a `log`, the command is kept from the terminal, and writes there.
    pub fn spawn(arguments: &[OsString], inherited: Inherited, log: Option<&File>) -> Result<Self> {
        let program = arguments.first().context("the command is empty")?;
        let mut command = Command::new(program);
        command.args(&arguments[1..]);
        if let Some(log) = log {
            command
                .stdin(if io::stdin().is_terminal() { Stdio::null() } else { Stdio::inherit() })
                .stdout(log.try_clone()?);
            command.stderr(if io::stderr().is_terminal() {
                log.try_clone()?.into()
            } else {
                Stdio::inherit()
            });
        }
        let user = InvokingUser::find();
        let account = user.and_then(|user| Account::of(user.uid.as_raw()));
        let groups =
            account.as_ref().and_then(Account::groups).unwrap_or(Vec::from_iter(user.map(|user| user.gid)));
        if let Some(account) = &account {
            command.env("HOME", &account.home).env("USER", &account.name).env("LOGNAME", &account.name);
        }
        let prepare = move || {
            inherited.restore()?;
            // While still root, so that a setuid command keeps its rights.
            ptrace::traceme()?;
            user.map_or(Ok(()), |user| user.assume(&groups))
        };
        // SAFETY: `prepare` makes system calls only, and does not allocate.
        let child = unsafe { command.pre_exec(prepare) }.spawn().map_err(|error| {
            let remedy = match error.raw_os_error() {
                Some(libc::ENOENT) => "give its full path, as sudo changes PATH",
                Some(libc::EPERM) => "ptrace is not allowed here, so start it yourself and use --pid",
                _ => "check that it is a program that you may run",
            };
            anyhow!("cannot run {}: {}; {remedy}", program.display(), crate::os_reason(&error))
        })?;
        let held = Self { pid: Pid(child.id()), child: Some(child) };
        held.next_stop()?;
        Ok(held)
    }

    /// Lets the dynamic loader, if there is one, map the libraries.
    pub fn load_libraries(&self) -> Result<()> {
        let Some(process) = Process::find(self.pid) else { return Ok(()) };
        if process.loader_address().is_none() {
            return Ok(());
        }
        let position = || {
            ptrace::getregs(self.pid.into())
                .map(|registers| (arch::instruction_pointer(&registers), registers))
        };
        let start = Address(position()?.0);
        let Some(loader) = process.mappings()?.into_iter().find(|mapping| mapping.span.contains(&start))
        else {
            return Ok(());
        };
        let (mut pending, mut is_first, mut awaits_entry) = (None, true, false);
        loop {
            ptrace::syscall(self.pid.into(), pending.take())?;
            match self.next_stop()? {
                None => return Ok(()),
                Some(Signal::SIGTRAP) => {
                    let (address, registers) = position()?;
                    let is_ready = arch::sets_thread_pointer(&registers);
                    // Such a loader has mapped nothing yet, and runs no library's code before the program's entry.
                    if std::mem::take(&mut is_first) && is_ready {
                        awaits_entry = arch::stop_at(self.pid.into(), process.entry_point()).is_ok();
                    }
                    if (is_ready && !awaits_entry) || !loader.span.contains(&Address(address)) {
                        if awaits_entry {
                            arch::stop_at(self.pid.into(), None)?;
                        }
                        return Ok(());
                    }
                }
                signal => pending = signal,
            }
        }
    }

    /// The signal that stopped it, or `None` if it has ended. Its status stays for `Child::wait` to collect.
    fn next_stop(&self) -> io::Result<Option<Signal>> {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WSTOPPED | WaitPidFlag::WNOWAIT;
        Ok(match waitid(Id::Pid(self.pid.into()), flags)? {
            WaitStatus::Stopped(_, signal) | WaitStatus::PtraceEvent(_, signal, _) => Some(signal),
            _ => None,
        })
    }

    pub fn release(mut self) -> Child {
        // It fails only if the command has ended, as when a library is missing.
        let _ = ptrace::detach(self.pid.into(), None);
        self.child.take().expect("the child is there until it is released")
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
