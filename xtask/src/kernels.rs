//! Fetches Debian kernels for guests. They are unpacked into the cache, never installed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{debian, setup};

/// For a 9p root, a RAM disk, overlays and FUSE, in an order in which they load. Some kernels have a few of them built in.
const MODULES: [&str; 13] = [
    "virtio",
    "virtio_ring",
    "virtio_pci_legacy_dev",
    "virtio_pci_modern_dev",
    "virtio_pci",
    "netfs",
    "fscache",
    "9pnet",
    "9pnet_virtio",
    "9p",
    "brd",
    "overlay",
    "fuse",
];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Version {
    #[value(name = "5.10")]
    V5_10,
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

pub struct Kernel {
    pub image: PathBuf,
    /// Uncompressed, and named so that they sort in loading order.
    pub modules: PathBuf,
}

impl Version {
    /// Its number, and the Debian release that has it.
    pub fn source(self) -> (&'static str, &'static str) {
        match self {
            Self::V5_10 => ("5.10", "bullseye"),
            Self::V6_1 => ("6.1", "bookworm"),
            Self::V6_12 => ("6.12", "bookworm"),
        }
    }
}

pub fn fetch(sh: &Shell, version: Version) -> Result<Kernel> {
    let (number, release) = version.source();
    let directory = sh.create_dir(setup::cache()?.join(format!("linux-{number}")))?;
    let kernel = Kernel { image: directory.join("vmlinuz"), modules: directory.join("modules") };
    let (list, wanted) = (directory.join("modules.txt"), MODULES.join("\n"));
    if sh.read_file(&list).is_ok_and(|fetched| fetched == wanted) {
        return Ok(kernel);
    }
    setup::debian_packages(sh, &["xz-utils"])?;
    let work = tempfile::tempdir_in(&directory)?;
    let _inside = sh.push_dir(work.path());
    download(sh, work.path(), number, release)?;

    sh.create_dir(&kernel.modules)?;
    let files = cmd!(sh, "find unpacked -type f").quiet().read()?;
    let named = |is_wanted: &dyn Fn(&str) -> bool| {
        files.lines().find(|path| path.rsplit('/').next().is_some_and(is_wanted))
    };
    for (position, module) in MODULES.iter().enumerate() {
        if let Some(path) = named(&|name| name.trim_end_matches(".xz") == format!("{module}.ko")) {
            let bytes = cmd!(sh, "xz --decompress --stdout --force {path}").quiet().output()?.stdout;
            sh.write_file(kernel.modules.join(format!("{position:02}-{module}.ko")), bytes)?;
        }
    }
    let image = named(&|name| name.starts_with("vmlinuz")).context("the package has no kernel")?;
    std::fs::rename(work.path().join(image), &kernel.image)?;
    // Last, as it says that all is there.
    sh.write_file(list, wanted)?;
    Ok(kernel)
}

fn download(sh: &Shell, work: &Path, number: &str, release: &str) -> Result<()> {
    let archive = debian::Archive::open(sh, work, release)?;
    let pattern =
        format!(r"^linux-image-{}\.[-+.0-9]*(deb[0-9]+)?-amd64-unsigned$", number.replace('.', r"\."));
    let found = archive.search(&pattern)?;
    let numbers =
        |name: &&str| name.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect::<Vec<u32>>();
    let newest = found.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
    let package = newest.with_context(|| format!("Debian {release} has no Linux {number}"))?;
    archive.unpack(package, &work.join("unpacked"))
}
