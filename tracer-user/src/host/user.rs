//! Accounts, and the user who ran `sudo`, on whose behalf commands run and files are written.
//!
//! The C library's look-ups load the machine's plug-ins, which a static program cannot do safely. So an account that
//! is not in `/etc/passwd` is asked of the system's own programs.

use std::ffi::OsString;
use std::io;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use nix::unistd::{self, Gid, Uid};

use super::path_from_bytes;

pub struct Account {
    pub name: OsString,
    pub home: OsString,
}

fn ask(program: &str, arguments: &[&std::ffi::OsStr]) -> Option<Vec<u8>> {
    let mut command = Command::new(program);
    let output = command.args(arguments).env("PATH", "/usr/bin:/bin").stdin(Stdio::null()).output().ok()?;
    output.status.success().then_some(output.stdout)
}

impl Account {
    pub fn of(uid: u32) -> Option<Self> {
        let uid = uid.to_string();
        let local = std::fs::read("/etc/passwd").ok().and_then(|lines| Self::parse(&lines, &uid));
        local.or_else(|| Self::parse(&ask("getent", &["passwd".as_ref(), uid.as_ref()])?, &uid))
    }

    fn parse(lines: &[u8], uid: &str) -> Option<Self> {
        lines.split(|byte| *byte == b'\n').find_map(|line| {
            match line.split(|byte| *byte == b':').collect::<Vec<_>>()[..] {
                [name, _, id, _, _, home, _] if id == uid.as_bytes() => {
                    Some(Self { name: path_from_bytes(name).into(), home: path_from_bytes(home).into() })
                }
                _ => None,
            }
        })
    }

    pub fn groups(&self) -> Option<Vec<Gid>> {
        let numbers = String::from_utf8(ask("id", &["-G".as_ref(), "--".as_ref(), &self.name])?).ok()?;
        numbers.split_whitespace().map(|number| number.parse().ok().map(Gid::from_raw)).collect()
    }
}

#[derive(Clone, Copy)]
pub struct InvokingUser {
    pub uid: Uid,
    pub gid: Gid,
}

impl InvokingUser {
    /// `None` unless sudo made an ordinary user root.
    pub fn find() -> Option<Self> {
        let number = |name| std::env::var(name).ok()?.parse().ok();
        let (uid, gid) = (Uid::from_raw(number("SUDO_UID")?), Gid::from_raw(number("SUDO_GID")?));
        (!uid.is_root() && unistd::geteuid().is_root()).then_some(Self { uid, gid })
    }

    /// Turns the calling process into this user for good. It is safe between fork and exec.
    pub fn assume(self, groups: &[Gid]) -> io::Result<()> {
        unistd::setgroups(groups)?;
        unistd::setgid(self.gid)?;
        Ok(unistd::setuid(self.uid)?)
    }
}

/// It runs commands and writes files wherever it is told, so it would give its owner's rights to everyone.
pub fn refuse_setuid() -> Result<()> {
    ensure!(
        unistd::getuid() == unistd::geteuid() && unistd::getgid() == unistd::getegid(),
        "it must not be installed setuid or setgid; clear those bits with chmod ug-s, and use sudo"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_is_found_by_its_user_id_and_not_its_group() {
        let lines = b"+::::::\nbroken\na:x:1:7::/a:/bin/sh\nb:x:7:1:B:/home/b:\n";
        let account = Account::parse(lines, "7").unwrap();
        assert_eq!([account.name, account.home], ["b", "/home/b"]);
    }
}
