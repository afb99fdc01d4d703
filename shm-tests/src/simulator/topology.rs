//! Synthetic machine topologies.

use shmcoll::Place;

/// Where the ranks run.
#[derive(Clone, Copy, Debug)]
pub enum Topology {
    /// Consecutive ranks fill one cache after another.
    Blocks { per_cache: usize, caches_per_node: usize },
    /// Consecutive ranks go to different caches.
    RoundRobin { caches: usize, caches_per_node: usize },
    /// Caches of 1, 2, 3 and more ranks, three to a node.
    Uneven,
    /// The system reports no topology.
    Unknown,
}

impl Topology {
    /// Like a large AMD EPYC: 8 cores to a cache and 64 to a node.
    pub const CHIPLETS: Self = Self::Blocks { per_cache: 8, caches_per_node: 8 };

    /// The cache and node of each of `size` ranks.
    pub fn places(self, size: usize) -> Vec<Place> {
        let place =
            |cache: usize, per_node: usize| Place { cache: cache as u32, node: (cache / per_node) as u32 };
        let of_rank = |rank: usize| match self {
            Self::Blocks { per_cache, caches_per_node } => place(rank / per_cache, caches_per_node),
            Self::RoundRobin { caches, caches_per_node } => place(rank % caches, caches_per_node),
            Self::Uneven => place(((8 * rank + 1).isqrt() - 1) / 2, 3),
            Self::Unknown => Place { cache: Place::UNKNOWN, node: Place::UNKNOWN },
        };
        (0..size).map(of_rank).collect()
    }
}
