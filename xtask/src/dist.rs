//! Makes a .deb and a tarball. The program is static, since compute nodes often run an old C library.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{ebpf, licences, setup};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/leakbpf"),
    ("zsh", "share/zsh/vendor-completions/_leakbpf"),
    ("fish", "share/fish/vendor_completions.d/leakbpf.fish"),
];

pub fn folder() -> PathBuf {
    setup::target_directory().join("dist")
}

pub fn run(sh: &Shell) -> Result<()> {
    let probes = ebpf::committed()?;
    setup::debian_packages(sh, &["gcc", "libc6-dev", "binutils", "dpkg"])?;
    let (dist, work) = (folder(), tempfile::tempdir()?);
    sh.remove_path(&dist)?;
    sh.create_dir(&dist)?;
    let (root, name) = (work.path().join("deb"), format!("leakbpf-{VERSION}-x86_64-linux"));
    let tree = root.join("usr");
    fill(sh, &tree, &probes)?;
    sh.write_file(
        root.join("DEBIAN/control"),
        control(&cmd!(sh, "du --summarize --apparent-size {tree}").quiet().read()?),
    )?;
    cmd!(sh, "chmod -R u=rwX,go=rX {root}").quiet().run()?;
    cmd!(sh, "dpkg-deb --root-owner-group -Zgzip --build {root} {dist}/leakbpf_{VERSION}_amd64.deb").run()?;
    cmd!(sh, "tar --create --gzip --owner=0 --group=0 --sort=name --file {dist}/{name}.tar.gz")
        .args([
            format!("--directory={}", root.display()),
            format!("--transform=s/^usr/{name}/"),
            "usr".into(),
        ])
        .run()?;
    Ok(())
}

/// Lays everything out as under `/usr`.
fn fill(sh: &Shell, tree: &Path, probes: &[u8]) -> Result<()> {
    let program = sh.create_dir(tree.join("bin"))?.join("leakbpf");
    // The flag reaches the last link only, so all that a usual build has compiled serves again.
    cmd!(
        sh,
        "cargo rustc --locked --release --package leakbpf --bin leakbpf -- -Ctarget-feature=+crt-static"
    )
    .run()?;
    sh.copy_file(setup::target_directory().join("release/leakbpf"), &program)?;
    let needs = cmd!(sh, "readelf --dynamic {program}").quiet().read()?;
    ensure!(!needs.contains("(NEEDED)"), "the program is not static; install the C library's static archive");
    // Cargo goes by the times of files, so it can miss that the object was replaced.
    ensure!(
        sh.read_binary_file(&program)?.windows(probes.len()).any(|part| part == probes),
        "the program has other probes than the committed ones; run `cargo clean --release --package leakbpf`"
    );

    let pages = sh.create_dir(tree.join("share/man/man1"))?;
    cmd!(sh, "{program} manual {pages}").quiet().run()?;
    cmd!(sh, "gzip --recursive --no-name --best {pages}").quiet().run()?;
    for (shell, path) in COMPLETIONS {
        sh.write_file(tree.join(path), cmd!(sh, "{program} completions {shell}").quiet().output()?.stdout)?;
    }
    sh.copy_file("deploy/systemd/leakbpf.service", sh.create_dir(tree.join("lib/systemd/system"))?)?;
    let documents = sh.create_dir(tree.join("share/doc/leakbpf"))?;
    cmd!(sh, "cp -r README.md CHANGELOG.md LICENSE-MIT LICENSE-APACHE docs deploy {documents}")
        .quiet()
        .run()?;
    sh.write_file(documents.join("copyright"), sh.read_file("LICENSE-MIT")? + COPYRIGHT_END)?;
    Ok(sh.write_file(documents.join("THIRD-PARTY-LICENSES"), licences::text(sh)?)?)
}

const COPYRIGHT_END: &str = "
At your option, leakbpf is under the terms in LICENSE-APACHE instead.
THIRD-PARTY-LICENSES has the terms of all that is linked into it.
";

/// `usage` starts with the size in KiB.
fn control(usage: &str) -> String {
    let size = usage.split_whitespace().next().unwrap_or_default();
    format!(
        "Package: leakbpf
Version: {VERSION}
Architecture: amd64
Maintainer: The leakbpf contributors
Section: devel
Priority: optional
Installed-Size: {size}
Description: find why a running process keeps growing
 leakbpf attaches to an unmodified process through eBPF, and names the thread
 and the call stack that retain its memory, or says that it is no leak.
"
    )
}
