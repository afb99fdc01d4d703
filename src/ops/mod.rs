//! The collectives, and send and receive. Each collective's module holds its [`Definition`].
//!
//! Every operation is a state machine whose `poll` makes all the progress that is possible now. It never blocks
//! or reads a clock, so production, loom and the simulator drive the same code.

mod allgather;
mod allreduce;
mod alltoall;
mod barrier;
mod broadcast;
mod builder;
mod call;
mod candidates;
mod check;
mod cost;
mod definition;
mod gather;
mod hierarchical;
mod inline;
mod machine;
pub mod message;
mod neighbour;
mod pair;
mod policy;
mod reduce;
mod reduce_scatter;
mod scan;
mod scatter;
mod scatter_allgather;

pub use call::{Call, Plan};
pub use candidates::Choice;
pub use definition::Definition;
pub use inline::Inline;
pub use machine::{CollectiveCall, Machine};
pub use policy::{Flow, MachineFigures, RING_BYTES, Tuning};
pub use scatter_allgather::Claim;

use self::builder::{Builder, Prologue};
use self::call::{Partition, Role, Shape};
use self::candidates::{Candidates, Patterns};
use self::check::{BufferCheck, RECEIVE, SEND, check_no_overlap, check_reduction_buffers};
use self::cost::{Path, Round};
use self::definition::AlgorithmSet;
use crate::transport::{Algorithm, Collective};

impl Collective {
    /// The only match on a collective.
    #[inline(always)]
    pub(crate) const fn get_definition(self) -> &'static Definition {
        match self {
            Self::Barrier => &barrier::BARRIER,
            Self::Broadcast => &broadcast::BROADCAST,
            Self::Preamble => &broadcast::PREAMBLE,
            Self::AnyRootBroadcast => &broadcast::ANY_ROOT_BROADCAST,
            Self::Gather => &gather::GATHER,
            Self::Gatherv => &gather::GATHERV,
            Self::Scatter => &scatter::SCATTER,
            Self::Scatterv => &scatter::SCATTERV,
            Self::Allgather | Self::MemberExchange => &allgather::ALLGATHER,
            Self::Allgatherv => &allgather::ALLGATHERV,
            Self::Alltoall | Self::EdgeExchange => &alltoall::ALLTOALL,
            Self::Alltoallv => &alltoall::ALLTOALLV,
            Self::Alltoallw => &alltoall::ALLTOALLW,
            Self::Reduce => &reduce::REDUCE,
            Self::Allreduce => &allreduce::ALLREDUCE,
            Self::ReduceScatter => &reduce_scatter::REDUCE_SCATTER,
            Self::ReduceScatterv => &reduce_scatter::REDUCE_SCATTERV,
            Self::Scan => &scan::SCAN,
            Self::Exscan => &scan::EXSCAN,
            Self::NeighbourAllgather => &neighbour::NEIGHBOUR_ALLGATHER,
            Self::NeighbourAllgatherv => &neighbour::NEIGHBOUR_ALLGATHERV,
            Self::NeighbourAlltoall => &neighbour::NEIGHBOUR_ALLTOALL,
            Self::NeighbourAlltoallv => &neighbour::NEIGHBOUR_ALLTOALLV,
            Self::NeighbourAlltoallw => &neighbour::NEIGHBOUR_ALLTOALLW,
        }
    }

    /// Whether it combines elements.
    #[inline(always)]
    pub fn reduces(self) -> bool {
        self.get_definition().shape.reduces
    }

    /// Whether it takes a root argument.
    #[inline(always)]
    pub fn has_root(self) -> bool {
        self.get_definition().shape.has_root
    }

    /// Whether its blocks have counts or layouts, so that ranks share no length.
    #[inline(always)]
    pub fn has_counts(self) -> bool {
        self.get_definition().shape.has_counts()
    }
}

impl Algorithm {
    /// Whether this algorithm can run `collective`. Forcing it does not affect the other collectives.
    pub fn serves(self, collective: Collective) -> bool {
        collective.get_definition().supports(self)
    }
}
