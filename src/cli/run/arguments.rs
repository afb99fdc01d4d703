//! The command line of `shmcoll run`.

use std::ffi::OsString;

use crate::cli::placement::parse_ranks;

#[derive(clap::Args)]
#[command(
    after_help = "Each rank gets SHMCOLL_RANK, SHMCOLL_SIZE and SHMCOLL_JOB. Rank 0 gets standard input. \
    The exit status is that of the first rank to fail. Ctrl-C lets the ranks finish; a second kills them."
)]
pub struct Arguments {
    /// How many ranks to start; -np also works [default: one for each core]
    #[arg(short = 'n', long, visible_alias = "np", value_parser = parse_ranks)]
    pub ranks: Option<usize>,
    /// Let the ranks run on any CPU, instead of giving each an equal share of the cores
    #[arg(long)]
    pub no_pin: bool,
    /// Start each line of output with its rank, as in "[3] "
    #[allow(rustdoc::broken_intra_doc_links, reason = "the comment is help text")]
    #[arg(long)]
    pub label: bool,
    /// Let the ranks inherit standard output and error, where their lines may mix
    #[arg(long, conflicts_with = "label")]
    pub direct_output: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

/// Rewrites mpirun's `-np`, which clap reads as `-n p`, in the options that precede the program.
pub fn normalize_options(arguments: &mut [OsString]) {
    let mut arguments = arguments.iter_mut();
    while let Some(argument) = arguments.next() {
        if argument == "-np" || argument.as_encoded_bytes().starts_with(b"-np=") {
            *argument = format!("-{}", argument.display()).into();
        }
        match argument.to_str() {
            Some("-n" | "--np" | "--ranks") => drop(arguments.next()),
            Some(option) if option.starts_with('-') && option != "--" => {}
            _ => break,
        }
    }
}
