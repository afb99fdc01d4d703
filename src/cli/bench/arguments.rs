//! The command line of `shmcoll bench`.

use clap::ValueEnum;

use super::data::Source;
use super::ops::{Op, get_value_name};
use crate::cli::placement::parse_ranks;
use crate::{Algorithm, Way};

/// Larger than any machine's memory, and small enough to multiply by the number of ranks.
const MAX_BYTES: u64 = 1 << 48;

#[derive(clap::Args)]
pub struct Arguments {
    /// How many ranks to start
    #[arg(short = 'n', long, default_value_t = 2, value_parser = parse_ranks)]
    pub ranks: usize,
    /// The operations to time
    #[arg(long, value_delimiter = ',', value_parser = parse_op)]
    #[arg(default_value = "barrier,bcast,reduce,allreduce,gather,scatter,allgather,alltoall,reduce_scatter")]
    #[arg(long_help = format!("The operations to time, of: {}", list_op_names()))]
    pub ops: Vec<Op>,
    /// Bytes in the whole vector of a broadcast, reduction or scan, otherwise in one rank's block (k = 1024)
    #[arg(long, value_delimiter = ',', value_parser = parse_size, default_value = "8,256,4k,64k,1m,16m")]
    pub sizes: Vec<usize>,
    /// Where the buffers are allocated
    #[arg(long, ignore_case = true, default_value = "private")]
    pub buffers: Source,
    /// How each call is made
    #[arg(long, ignore_case = true, default_value = "blocking")]
    pub form: CallMode,
    /// The type of the elements
    #[arg(long = "type", value_name = "TYPE", ignore_case = true, default_value = "f32")]
    pub element: Type,
    /// Use one buffer for input and result, where the operation has such a form
    #[arg(long)]
    pub in_place: bool,
    /// Reduce with a closure instead of the built-in sum
    #[arg(long)]
    pub closure: bool,
    /// Offset each buffer by this many bytes from the start of its allocation
    #[arg(long, value_name = "BYTES", value_parser = parse_size, default_value = "0")]
    pub misalign: usize,
    /// Force an algorithm, for the operations that have it
    #[arg(long)]
    pub algorithm: Option<Algorithm>,
    /// Compare the selected algorithm with each forced one. With --raw, print lines of
    /// "op bytes selected ns ratio algorithm=ns..."
    #[arg(long, conflicts_with = "algorithm")]
    pub all_algorithms: bool,
    /// Force a transfer method, where it is available
    #[arg(long)]
    pub way: Option<Way>,
    /// Stop the clock only after each rank has read its result
    #[arg(long)]
    pub through_read: bool,
    /// Print only lines of "op bytes ns handoff_before handoff_after"
    #[arg(long)]
    pub raw: bool,
}

/// How a call is made.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum CallMode {
    Blocking,
    #[value(alias = "non-blocking")]
    Nonblocking,
    Persistent,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Type {
    F32,
    F64,
    F16,
    Bf16,
    I32,
    I64,
    U8,
}

fn list_op_names() -> String {
    Op::value_variants().iter().map(get_value_name).collect::<Vec<_>>().join(", ")
}

fn parse_op(text: &str) -> Result<Op, String> {
    Op::from_str(&text.trim().replace('-', "_"), true)
        .map_err(|_| format!("the operations are {}", list_op_names()))
}

pub fn parse_size(text: &str) -> Result<usize, String> {
    match parse_size::Config::new().with_binary().parse_size(text.trim()) {
        Ok(bytes @ ..=MAX_BYTES) => Ok(bytes as usize),
        Ok(_) => Err("the maximum size is 256 TiB".to_owned()),
        Err(cause) => Err(format!("{cause}; write a size like 4096, 64k or 16 MiB")),
    }
}
