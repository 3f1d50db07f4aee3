//! The `snapsync` program.

fn main() -> std::process::ExitCode {
    snapsync::main()
}
