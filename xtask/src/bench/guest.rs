//! What auto mode needs to find the leak of the `needle` part on a kernel without `uprobe_multi`.

use anyhow::Result;
use xshell::Shell;

use crate::kernels::Version;
use crate::{test, vm};

pub fn run(sh: &Shell) -> Result<()> {
    println!("\nOne leaked block in a thousand, in an emulated guest\n");
    vm::test(sh, &test::build(sh)?, Version::V6_1, &["--nocapture", "with_slow_detaching"])
}
