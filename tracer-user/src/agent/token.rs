//! The secret that a client of the agent sends as `Authorization: Bearer TOKEN`, and the file that keeps it.

use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use subtle::ConstantTimeEq;

use crate::host::file;

const RANDOM_BYTES: usize = 32;
/// It must fit in a request's header.
const MAX_FILE_BYTES: usize = 4096;
/// A shorter one could be guessed over a network.
const ADVISED_CHARACTERS: usize = 16;
const BYTE_ORDER_MARK: char = '\u{feff}';
const RENEWAL: &str = "or remove it, and the agent makes a new one";

pub struct Token(String);

impl Token {
    /// Agents that share a folder and start at once all end up with the token of the first.
    pub fn read_or_make(path: &Path) -> Result<Self> {
        if path.symlink_metadata().is_err() {
            make(path)?;
        }
        let token = read(path).with_context(|| format!("cannot use the token file {}", path.display()))?;
        if token.0.len() < ADVISED_CHARACTERS {
            log::warn!("the token in {} is short enough to guess; lengthen it, {RENEWAL}", path.display());
        }
        Ok(token)
    }

    pub(super) fn parse(contents: &[u8]) -> Result<Self> {
        let text = decode(contents);
        let token = trim(&text);
        ensure!(!token.is_empty(), "it is empty; write a token into it, {RENEWAL}");
        ensure!(
            token.chars().all(|character| character.is_ascii_graphic()),
            "a token is one word of printable ASCII; leave only the token in it, {RENEWAL}"
        );
        Ok(Self(token.into()))
    }

    /// Whether the value of an `Authorization` header has this token. The time taken tells only its length.
    pub fn is_in(&self, header: &[u8]) -> bool {
        String::from_utf8_lossy(header).split_once(' ').is_some_and(|(scheme, given)| {
            // Prometheus passes on the byte order mark of its copy of the file.
            scheme.eq_ignore_ascii_case("Bearer") && trim(given).as_bytes().ct_eq(self.0.as_bytes()).into()
        })
    }
}

fn trim(text: &str) -> &str {
    text.trim().trim_start_matches(BYTE_ORDER_MARK).trim_start()
}

/// PowerShell's `>` writes UTF-16.
fn decode(contents: &[u8]) -> String {
    let unit = match contents {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(contents).into(),
    };
    String::from_utf16_lossy(&contents.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
}

fn make(path: &Path) -> Result<()> {
    let mut secret = [0; RANDOM_BYTES];
    getrandom::fill(&mut secret)
        .map_err(|error| anyhow!("cannot draw a token: {error}; give one with --token-file"))?;
    let line: String = secret.iter().map(|byte| format!("{byte:02x}")).chain(["\n".into()]).collect();
    match file::create_secret(path, line.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            Err(file::cannot_write(path, &error).context("cannot make the token"))
        }
        _ => Ok(()),
    }
}

fn read(path: &Path) -> Result<Token> {
    let unreadable =
        |error: io::Error| anyhow!("{}; name another file with --token-file", crate::os_reason(&error));
    let opened = file::open_secret(path).map_err(unreadable)?;
    let about = opened.metadata().map_err(unreadable)?;
    ensure!(
        file::has_trusted_owner(&about),
        "it belongs to user {}, who could read every stack; run `chown root {}`, or name another file with \
         --token-file",
        about.uid(),
        path.display()
    );
    let mut contents = Vec::new();
    opened.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut contents).map_err(unreadable)?;
    ensure!(
        contents.len() <= MAX_FILE_BYTES,
        "it is over {MAX_FILE_BYTES} bytes; name a file with only the token"
    );
    let token = Token::parse(&contents)?;
    if about.mode() & 0o066 != 0 {
        bail!(
            "other users can read or change it (mode {:04o}); run `chmod 600 {}`, {RENEWAL}",
            about.mode() & 0o7777,
            path.display()
        );
    }
    Ok(token)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn saved(contents: &[u8], mode: u32) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, contents).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        Token::read_or_make(file.path()).map(|token| token.0).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn agents_that_start_at_once_share_one_private_token_that_lasts() {
        let folder = tempfile::tempdir().unwrap();
        let start = |name: &str| Token::read_or_make(&folder.path().join(name)).unwrap().0;
        let tokens = std::thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(|| start("token"))).map(|agent| agent.join().unwrap())
        });
        assert!(tokens.iter().all(|token| token.len() == 2 * RANDOM_BYTES && *token == start("token")));
        let files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().metadata().unwrap());
        assert_eq!(files.map(|about| about.mode() & 0o777).collect::<Vec<_>>(), [0o600]);
        assert_ne!(start("other"), tokens[0]);
    }

    #[test]
    fn a_token_is_read_as_editors_and_shells_save_it() {
        let utf16 = |bytes: fn(u16) -> [u8; 2]| "\u{feff}a+b=\r\n".encode_utf16().flat_map(bytes).collect();
        let plain = ["a+b=", "a+b=\n", "a+b=\r\n", "\u{feff}a+b=\r\n", " a+b= \n\n"].map(Vec::from);
        for contents in plain.into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]) {
            assert_eq!(saved(&contents, 0o400).as_deref(), Ok("a+b="), "{contents:?}");
        }
    }

    #[test]
    fn a_file_that_is_no_secret_is_refused_with_the_remedy() {
        for (contents, mode, expected) in [
            ("", 0o600, "it is empty; write a token"),
            ("\u{feff}\r\n", 0o600, "it is empty; write a token"),
            ("hidden\nhidden\n", 0o600, "leave only the token"),
            (&"hidden".repeat(1000), 0o600, "over 4096 bytes"),
            ("hidden", 0o644, "(mode 0644); run `chmod 600 /"),
            ("hidden", 0o640, "(mode 0640); run `chmod 600 /"),
            ("hidden", 0o602, "(mode 0602); run `chmod 600 /"),
        ] {
            let error = saved(contents.as_bytes(), mode).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hidden"), "{error}");
        }
    }

    /// As Kubernetes mounts a secret.
    #[test]
    fn a_link_is_followed_to_a_token_but_none_is_made_through_it() {
        let folder = tempfile::tempdir().unwrap();
        let [link, target] = ["link", "target"].map(|name| folder.path().join(name));
        symlink("target", &link).unwrap();
        assert!(Token::read_or_make(&link).is_err() && !target.exists());
        assert_eq!(Token::read_or_make(&target).unwrap().0, Token::read_or_make(&link).unwrap().0);
    }

    #[test]
    fn only_the_whole_token_under_the_bearer_scheme_matches() {
        let matches = |header: &str| Token("secret".into()).is_in(header.as_bytes());
        assert!(["Bearer secret", "bearer  secret", "Bearer \u{feff}secret"].into_iter().all(matches));
        let wrong = ["", "Bearer", "Bearer ", "Bearer secre", "Bearer secrets", "Basic secret", "secret"];
        assert!(!wrong.into_iter().any(matches));
    }
}
