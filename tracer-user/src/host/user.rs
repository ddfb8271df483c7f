//! The user who ran `sudo`, on whose behalf commands run and files are written.

use std::ffi::CString;
use std::io;

use nix::unistd::{self, Gid, Uid, User};

#[derive(Clone)]
pub struct InvokingUser {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub account: Option<User>,
}

impl InvokingUser {
    /// `None` unless sudo made an ordinary user root.
    pub fn find() -> Option<Self> {
        let number = |name| std::env::var(name).ok()?.parse().ok();
        let (uid, gid) = (Uid::from_raw(number("SUDO_UID")?), Gid::from_raw(number("SUDO_GID")?));
        if uid.is_root() || !unistd::geteuid().is_root() {
            return None;
        }
        let account = User::from_uid(uid).ok().flatten();
        let name = account.as_ref().and_then(|account| CString::new(account.name.as_str()).ok());
        let groups = name.and_then(|name| unistd::getgrouplist(&name, gid).ok()).unwrap_or(vec![gid]);
        Some(Self { uid, gid, groups, account })
    }

    /// Turns the calling process into this user for good. It is safe between fork and exec.
    pub fn assume(&self) -> io::Result<()> {
        unistd::setgroups(&self.groups)?;
        unistd::setgid(self.gid)?;
        Ok(unistd::setuid(self.uid)?)
    }
}
