//! A first look: traces a small leaky program.

use anyhow::Result;
use xshell::Shell;

use crate::setup;

pub fn run(sh: &Shell) -> Result<()> {
    let leakbpf = setup::leakbpf(sh)?;
    let program = setup::workload(sh, "demo", &[])?;
    setup::as_root(sh, &[], leakbpf).args(["-o", "leakbpf-demo.svg", "--"]).arg(program).run()?;
    println!(
        "\nThe program is tests/workloads/demo.c. Open leakbpf-demo.svg in a browser for its flame graph."
    );
    Ok(())
}
