//! What the tracer and the owner's helper say to each other: a packet of JSON, with descriptors beside it.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType, recvmsg, sendmsg,
    socketpair,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::host::Stamp;

const MAX_PACKET_BYTES: usize = 64 << 10;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// With the user namespace to join, if any.
    Become(Ids),
    /// With the root. The answer comes with the file.
    Locate { path: OsString, follows_link: bool },
    /// With the file.
    Stamp,
    /// With the file.
    Read { offsets: Vec<u64> },
    /// With the file, and an empty one to fill.
    Copy { most_bytes: u64 },
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// A copy is going on, and another answer follows.
    Progress,
    Done,
    Stamp(Stamp),
    Start(Vec<u8>),
    Failed(String),
}

pub struct Channel(UnixDatagram);

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0.into()
    }
}

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        Ok((one.into(), other.into()))
    }

    /// After so long, `receive` fails with `WouldBlock`.
    pub fn set_patience(&self, longest_wait: Duration) -> io::Result<()> {
        self.0.set_read_timeout(Some(longest_wait))
    }

    pub fn send(&self, message: &impl Serialize, files: &[&File]) -> io::Result<()> {
        let packet = serde_json::to_vec(message)?;
        let descriptors: Vec<RawFd> = files.iter().map(|file| file.as_raw_fd()).collect();
        let rights = [ControlMessage::ScmRights(&descriptors)];
        sendmsg::<()>(self.0.as_raw_fd(), &[IoSlice::new(&packet)], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<File>)> {
        let (mut packet, mut control) = (vec![0; MAX_PACKET_BYTES], nix::cmsg_space!([RawFd; 2]));
        let (length, files) = loop {
            let mut parts = [IoSliceMut::new(&mut packet)];
            match recvmsg::<()>(
                self.0.as_raw_fd(),
                &mut parts,
                Some(&mut control),
                MsgFlags::MSG_CMSG_CLOEXEC,
            ) {
                // A call with a timeout is not restarted after a signal.
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
                Ok(received) => break (received.bytes, received.cmsgs()?.flat_map(files_in).collect()),
            }
        };
        if length == 0 {
            return Err(io::Error::other("the helper that reads them was ended; trace again"));
        }
        Ok((serde_json::from_slice(&packet[..length])?, files))
    }
}

fn files_in(message: ControlMessageOwned) -> Vec<File> {
    let ControlMessageOwned::ScmRights(descriptors) = message else { return Vec::new() };
    // SAFETY: the kernel has just made these descriptors, and nothing else has them.
    descriptors.into_iter().map(|descriptor| unsafe { File::from_raw_fd(descriptor) }).collect()
}
