//! The benchmarked operations: each rank's input and output lengths, and its expected output.

use clap::ValueEnum;

use crate::Collective;
use Op::*;

/// The v and w variants use equal blocks, so that their times are comparable with the regular variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Op {
    Barrier,
    #[value(alias = "broadcast")]
    Bcast,
    Reduce,
    Allreduce,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    ReduceScatter,
    Gatherv,
    Scatterv,
    Allgatherv,
    Alltoallv,
    Alltoallw,
    #[value(alias = "reduce_scatterv")]
    ReduceScatterV,
    Scan,
    Exscan,
    /// Half a round trip between ranks 0 and 1
    #[value(alias = "ping_pong")]
    Pingpong,
}

impl Op {
    pub fn is_in_mpi_baseline(self) -> bool {
        self as u8 <= Self::ReduceScatter as u8
    }

    pub fn has_root(self) -> bool {
        matches!(self, Bcast | Reduce | Gather | Gatherv | Scatter | Scatterv)
    }

    pub fn is_reduction(self) -> bool {
        matches!(self, Reduce | Allreduce | ReduceScatter | ReduceScatterV | Scan | Exscan)
    }

    pub fn collective(self) -> Option<Collective> {
        match self {
            Self::Pingpong => None,
            Self::Bcast => Some(Collective::Broadcast),
            _ => Some(self.to_string().parse().expect("the others are named after their collectives")),
        }
    }
}

impl std::fmt::Display for Op {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&get_value_name(self))
    }
}

/// The name of `value` on the command line.
pub fn get_value_name(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}

/// A benchmark case: one operation at one size, as seen by one rank.
#[derive(Clone, Copy)]
pub struct Case {
    pub op: Op,
    /// The element count: of the whole vector of a broadcast, reduction or scan, and otherwise of one block.
    pub count: usize,
    pub rank: usize,
    pub size: usize,
}

impl Case {
    pub fn input_len(self, root: usize) -> usize {
        match self.op {
            Barrier => 0,
            Bcast | Scatter | Scatterv if self.rank != root => 0,
            Pingpong if self.rank > 1 => 0,
            Scatter | Scatterv | Alltoall | Alltoallv | Alltoallw | ReduceScatter | ReduceScatterV => {
                self.count * self.size
            }
            _ => self.count,
        }
    }

    pub fn output_len(self, root: usize) -> usize {
        match self.op {
            Barrier => 0,
            Bcast if self.rank == root => 0,
            Reduce | Gather | Gatherv if self.rank != root => 0,
            Exscan if self.rank == 0 => 0,
            Pingpong if self.rank > 1 => 0,
            Gather | Gatherv | Allgather | Allgatherv | Alltoall | Alltoallv | Alltoallw => {
                self.count * self.size
            }
            _ => self.count,
        }
    }

    /// Element `i` of the output, where `value(from, i)` is element `i` of the input of rank `from`.
    #[inline]
    pub fn compute_expected(self, i: usize, root: usize, value: impl Fn(usize, usize) -> u32) -> u32 {
        let Self { op, count, rank, size } = self;
        let total = |ranks, i| (0..ranks).map(|from| value(from, i)).sum();
        match op {
            Barrier | Bcast => value(root, i),
            Reduce | Allreduce => total(size, i),
            Gather | Gatherv | Allgather | Allgatherv => value(i / count, i % count),
            Scatter | Scatterv => value(root, rank * count + i),
            Alltoall | Alltoallv | Alltoallw => value(i / count, rank * count + i % count),
            ReduceScatter | ReduceScatterV => total(size, rank * count + i),
            Scan => total(rank + 1, i),
            Exscan => total(rank, i),
            Pingpong => value(1 - rank, i),
        }
    }
}
