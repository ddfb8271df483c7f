//! The tools for the HTML report's scripts: a linter, a type checker and a browser's driver.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{runtimes, setup};

const SOURCES: &str = "tracer-user/src/output/html";

/// Installs them beside the runtimes, and gives their folder.
pub fn install(sh: &Shell) -> Result<PathBuf> {
    runtimes::install(sh, &[runtimes::NODE])?;
    let (folder, lock) = (
        sh.create_dir(runtimes::folder()?.join("browser"))?,
        sh.read_file("tests/browser/package-lock.json")?,
    );
    for name in ["package.json", "package-lock.json", "eslint.config.mjs"] {
        sh.copy_file(format!("tests/browser/{name}"), &folder)?;
    }
    if sh.read_file(folder.join("installed")).ok().as_ref() != Some(&lock) {
        let npm = runtimes::folder()?.join("node/bin/npm");
        cmd!(sh, "{npm} ci --ignore-scripts --no-audit --no-fund --prefix {folder}")
            .env("PATH", path()?)
            .run()?;
        sh.write_file(folder.join("installed"), lock)?;
    }
    Ok(folder)
}

fn path() -> Result<String> {
    setup::path_with(&runtimes::folder()?.join("node/bin"))
}

pub fn lint(sh: &Shell) -> Result<()> {
    let tools = install(sh)?;
    cmd!(sh, "{tools}/node_modules/.bin/eslint --config {tools}/eslint.config.mjs {SOURCES} tests/browser tests/workloads")
        .env("PATH", path()?)
        .run()?;
    Ok(cmd!(sh, "{tools}/node_modules/.bin/tsc --noEmit --strict --checkJs --allowJs --target es2021 --module es2020 {SOURCES}/main.js")
        .env("PATH", path()?)
        .run()?)
}
