//! Reaches a target's files as the target's user, where root is turned away.
//!
//! A user's FUSE mount, such as a rootless Apptainer's image, answers only callers whose real, effective and saved ids
//! are all that user's. With `allow_other` it answers only those inside its user namespace. A thread with such ids
//! could be killed by the user, and the tracer with it, and the user's daemon could keep it waiting for ever. So a
//! helper process takes the ids, and is waited for only so long.

mod channel;
mod helper;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use helper::serve;

use super::{Process, Stamp};
use crate::lock;
use channel::{Answer, Channel, Ids, Request};

const LONGEST_SILENCE: Duration = Duration::from_secs(5);
const LONGEST_COPY: Duration = Duration::from_secs(60);
/// A user whose helper has failed gets no other for so long, and so cannot keep the tracer waiting.
const PAUSE: Duration = Duration::from_secs(60);

/// Helpers with nothing to do, by their ids and namespace, and since when.
static IDLE: Mutex<BTreeMap<(Ids, u64), (Channel, Instant)>> = Mutex::new(BTreeMap::new());
/// When each user's helper failed.
static FAILED: Mutex<BTreeMap<u32, Instant>> = Mutex::new(BTreeMap::new());

/// Who a process is to a file system. It stays usable after the process has ended.
pub struct Owner {
    ids: Ids,
    /// Its user namespace, if that is not the tracer's, with its inode.
    namespace: Option<(File, u64)>,
}

/// Whether the owner might succeed where the tracer got this. FUSE gives `EOVERFLOW` to a user that its namespace
/// does not map.
pub fn is_denial(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EACCES | libc::EOVERFLOW))
}

impl Owner {
    /// `None` if the tracer is that user already.
    pub fn of(process: Process) -> Option<Arc<Self>> {
        let status = process.status().ok()?;
        let numbers = |name| status.text(name).unwrap_or_default().split_whitespace().flat_map(str::parse);
        let ids = Ids {
            uid: numbers("Uid").nth(1)?,
            gid: numbers("Gid").nth(1)?,
            groups: numbers("Groups").collect(),
        };
        let own = Path::new("/proc/self/ns/user").metadata().map(|about| about.ino()).ok();
        let namespace = File::open(process.path("ns/user")).ok().and_then(|file| {
            let inode = file.metadata().ok()?.ino();
            (Some(inode) != own).then_some((file, inode))
        });
        (ids.uid != nix::unistd::geteuid().as_raw() || namespace.is_some())
            .then(|| Arc::new(Self { ids, namespace }))
    }

    pub fn uid(&self) -> u32 {
        self.ids.uid
    }

    pub fn has_own_namespace(&self) -> bool {
        self.namespace.is_some()
    }

    /// Finds a file under `root` without opening it.
    pub fn locate(&self, root: &File, path: &Path, follows_link: bool) -> io::Result<File> {
        let request = Request::Locate { path: path.into(), follows_link };
        self.ask(&request, &[root])?.1.pop().ok_or(ErrorKind::InvalidData.into())
    }

    /// It fails for all but a regular file.
    pub fn stamp(&self, located: &File) -> io::Result<Stamp> {
        match self.ask(&Request::Stamp, &[located])?.0 {
            Answer::Stamp(stamp) => Ok(stamp),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }

    /// Gives the file's first bytes, and brings the pages at `offsets` into the page cache.
    pub fn read(&self, located: &File, offsets: &[u64]) -> io::Result<Vec<u8>> {
        match self.ask(&Request::Read { offsets: offsets.into() }, &[located])?.0 {
            Answer::Start(bytes) => Ok(bytes),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }

    /// Copies an ELF file, with holes for its large data sections.
    pub fn copy(&self, located: &File, to: &File, most_bytes: u64) -> io::Result<()> {
        self.ask(&Request::Copy { most_bytes }, &[located, to]).map(drop)
    }

    fn ask(&self, request: &Request, files: &[&File]) -> io::Result<(Answer, Vec<File>)> {
        let uid = self.ids.uid;
        if lock(&FAILED).get(&uid).is_some_and(|time| time.elapsed() < PAUSE) {
            return Err(io::Error::other(format!("the files of user {uid} are left alone for now")));
        }
        let answer = self.ask_helper(request, files).map_err(|error| {
            lock(&FAILED).insert(uid, Instant::now());
            let reason = match error.kind() {
                ErrorKind::WouldBlock => {
                    "their FUSE mount does not answer; resume or restart its daemon".into()
                }
                _ => crate::os_reason(&error),
            };
            log::warn!("frames in files that only user {uid} can read may have no names: {reason}");
            io::Error::other(reason)
        })?;
        match answer {
            (Answer::Failed(reason), _) => Err(io::Error::other(reason)),
            answer => Ok(answer),
        }
    }

    fn ask_helper(&self, request: &Request, files: &[&File]) -> io::Result<(Answer, Vec<File>)> {
        let key = (self.ids.clone(), self.namespace.as_ref().map_or(0, |(_, inode)| *inode));
        let idle = {
            let mut idle = lock(&IDLE);
            idle.retain(|_, (_, since)| since.elapsed() < helper::LONGEST_IDLE);
            idle.remove(&key)
        };
        let ask = |channel: Channel| exchange(&channel, request, files).map(|answer| (channel, answer));
        let (channel, answer) = match idle.map(|(channel, _)| ask(channel)) {
            Some(Ok(done)) => done,
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => return Err(error),
            // An idle helper may have ended, as when a batch system ends all of a user's processes.
            _ => ask(self.start_helper()?)?,
        };
        lock(&IDLE).insert(key, (channel, Instant::now()));
        Ok(answer)
    }

    /// The helper ends when its channel is closed.
    fn start_helper(&self) -> io::Result<Channel> {
        let (ours, theirs) = Channel::pair()?;
        ours.set_patience(LONGEST_SILENCE)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("leakbpf").arg("owner").current_dir("/").process_group(0);
        let mut child =
            command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        drop(command);
        // Even SIGKILL does not end a wait for a FUSE daemon, so nothing that matters may wait for the helper.
        std::thread::Builder::new().name("reaper".into()).stack_size(64 << 10).spawn(move || child.wait())?;
        let namespace = Vec::from_iter(self.namespace.as_ref().map(|(file, _)| file));
        match exchange(&ours, &Request::Become(self.ids.clone()), &namespace)?.0 {
            Answer::Failed(reason) => Err(io::Error::other(format!(
                "cannot act as that user ({reason}); run leakbpf as root, or add CAP_SETUID and CAP_SETGID"
            ))),
            _ => Ok(ours),
        }
    }
}

/// A timeout is `WouldBlock`.
fn exchange(channel: &Channel, request: &Request, files: &[&File]) -> io::Result<(Answer, Vec<File>)> {
    channel.send(request, files)?;
    let began = Instant::now();
    while began.elapsed() < LONGEST_COPY {
        match channel.receive()? {
            (Answer::Progress, _) => {}
            answer => return Ok(answer),
        }
    }
    Err(ErrorKind::WouldBlock.into())
}
