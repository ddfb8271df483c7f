//! Reads the values of options as people type them.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::allocator::Custom;
use crate::ids::Pid;
use crate::units::{parse_duration, parse_size};

#[derive(Clone)]
pub struct Hosts(pub Vec<String>);

#[derive(Clone)]
pub struct Pids(pub Vec<Pid>);

/// Commas or white space separate them, so that the output of pgrep or pidof will do.
pub fn parse_pids(text: &str) -> Result<Pids, String> {
    let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    let pids: Option<Vec<Pid>> = words
        .map(|word| word.parse::<i32>().ok().filter(|pid| *pid > 0).map(|pid| Pid(pid as u32)))
        .collect();
    pids.filter(|pids| !pids.is_empty())
        .map(Pids)
        .ok_or_else(|| "give a process id, such as ps or pgrep prints".into())
}

pub fn parse_allocator(text: &str) -> Result<Custom, String> {
    let (path, prefix) = text.rsplit_once(':').unwrap_or((text, ""));
    let library = match path.rsplit('/').next().unwrap_or(path).trim() {
        "" => {
            return Err(
                "give a library, and any prefix of its malloc and free, such as libarrow:je_arrow_".into()
            );
        }
        // BCC's name for it.
        "c" => "libc.so",
        name => name,
    };
    Ok(Custom { library: library.into(), prefix: prefix.trim().into() })
}

pub fn parse_id(text: &str) -> Result<String, String> {
    // Kubernetes gives a container as `containerd://ID`.
    let id = text.trim().rsplit("://").next().unwrap_or_default();
    if id.is_empty() { Err("give an id, as docker ps or squeue prints it".into()) } else { Ok(id.into()) }
}

pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let port = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
    port.map(|port| SocketAddr::from(([127, 0, 0, 1], port)))
        .or_else(|_| text.parse())
        .map_err(|_| "give a port, or an address and a port, such as 9477 or 0.0.0.0:9477".into())
}

pub fn parse_cap(text: &str) -> Result<u64, String> {
    let bytes = parse_size(text).ok().filter(|bytes| *bytes >= 1 << 20);
    bytes.ok_or_else(|| "give a size of 1MiB or more, such as 512MiB or 1.5G".into())
}

/// A bare number is in milliseconds, as it is to BCC's memleak.
pub fn parse_age(text: &str) -> Result<Duration, String> {
    match text.trim().parse() {
        Ok(milliseconds) => Ok(Duration::from_millis(milliseconds)),
        Err(_) if text.trim().parse::<f64>().is_ok() => {
            Err(format!("give it a unit, such as {}s", text.trim()))
        }
        Err(_) => parse_duration(text),
    }
}

pub fn parse_output(path: PathBuf) -> Result<PathBuf, String> {
    match path.to_str().filter(|name| name.parse::<u64>().is_ok() || parse_duration(name).is_ok()) {
        Some(name) => Err(format!(
            "-o names an output file. For the age of BCC's memleak -o, use --older {name}; for a file of that name, ./{name}"
        )),
        None => Ok(path),
    }
}
