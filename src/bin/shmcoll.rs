//! The `shmcoll` command.

fn main() -> std::process::ExitCode {
    shmcoll::cli::main(std::env::args_os()).into()
}
