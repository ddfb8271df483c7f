//! The `leakbpf` program.

fn main() -> std::process::ExitCode {
    leakbpf::main()
}
