//! Unpacks packages of any Debian release, without installing them.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::setup;

/// It has package lists of its own, since the release need not be this machine's.
pub struct Archive<'a> {
    sh: &'a Shell,
    work: &'a Path,
    options: Vec<String>,
}

impl<'a> Archive<'a> {
    /// `work` is an empty folder for the lists and one package.
    pub fn open(sh: &'a Shell, work: &'a Path, release: &str) -> Result<Self> {
        setup::debian_packages(sh, &["debian-archive-keyring"])?;
        let _inside = sh.push_dir(work);
        let listed =
            cmd!(sh, "apt-get indextargets --no-release-info --format $(REPO_URI)").quiet().read()?;
        let mirror =
            listed.lines().find(|uri| uri.ends_with("/debian/")).unwrap_or("http://deb.debian.org/debian/");
        let source = format!(
            "deb [arch=amd64 target=Packages signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {}",
            mirror.trim_end_matches('/')
        );
        sh.write_file(
            "sources.list",
            format!("{source} {release} main\n{source}-security {release}-security main\n"),
        )?;
        sh.create_dir("lists/partial")?;
        sh.write_file("status", "")?;
        let paths = [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("State::Lists", "lists"),
            ("State::status", "status"),
            ("Cache", "."),
        ];
        let options = paths.map(|(option, name)| format!("-oDir::{option}={}", work.join(name).display()));
        let options = &[
            &options[..],
            &["-oAPT::Sandbox::User=root".into(), "-oAcquire::Check-Valid-Until=false".into()],
        ]
        .concat();
        // An old release's security archive may be gone, and its main one is enough.
        cmd!(sh, "apt-get -qq {options...} update").quiet().ignore_status().run()?;
        Ok(Self { sh, work, options: options.clone() })
    }

    /// A line for each package whose name matches.
    pub fn search(&self, pattern: &str) -> Result<String> {
        let options = &self.options;
        Ok(cmd!(self.sh, "apt-cache {options...} search --names-only {pattern}").quiet().read()?)
    }

    pub fn unpack(self, package: &str, into: &Path) -> Result<()> {
        let Self { sh, work, options } = self;
        let _inside = sh.push_dir(work);
        eprintln!("Fetching {package}");
        cmd!(sh, "apt-get -qq {options...} download {package}").quiet().run()?;
        let file = sh
            .read_dir(".")?
            .into_iter()
            .find(|path| path.extension().is_some_and(|extension| extension == "deb"));
        let file = file.context("apt fetched no package")?;
        Ok(cmd!(sh, "dpkg-deb --extract {file} {into}").quiet().run()?)
    }
}
