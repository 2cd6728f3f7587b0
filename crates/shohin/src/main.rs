//! The `shohin` command.

fn main() -> std::process::ExitCode {
    shohin::cli::main()
}
