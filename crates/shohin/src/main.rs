//! The `shohin` command.

fn main() -> std::process::ExitCode {
    shohin_cli::main()
}
