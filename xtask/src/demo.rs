//! A first look: traces a small leaky program.

use anyhow::Result;
use xshell::Shell;

use crate::setup;

pub fn run(sh: &Shell) -> Result<()> {
    let leakbpf = setup::leakbpf(sh)?;
    let program = setup::workload(sh, "demo", &[])?;
    setup::as_root(sh, &[], leakbpf).args(["-o", "leakbpf-demo.html", "--"]).arg(program).run()?;
    println!(
        "\nThe program is tests/workloads/demo.c. Open leakbpf-demo.html in a browser for the whole report."
    );
    Ok(())
}
