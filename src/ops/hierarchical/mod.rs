//! Algorithms that work within each cache, then between caches, then between NUMA nodes, and back.
//!
//! Each is a few passes over the levels of a hierarchy, with one round per level. The
//! [pattern](crate::topology::Pattern) decides which levels split the data among their ranks.
//!
//! | Collective | Passes |
//! |---|---|
//! | Allreduce, barrier | Reduce up, share down |
//! | Reduce | Reduce up, share down towards the root |
//! | Reduce-scatter | Reduce up, deliver the blocks |
//! | Broadcast | Scatter up from the root, share down |
//! | Allgather | Collect the blocks, share down |
//! | Gather, scatter | Concatenate up; divide down |
//! | Alltoall | Transpose up |

mod blocks;
mod cost;
mod envelopes;
mod reduction;
mod rounds;
mod sharing;
mod slicing;

pub use blocks::{build_alltoall, build_gather, build_scatter};
pub use cost::PatternCosts;
pub use envelopes::build_with_any_counts;
pub use reduction::{build_reduce_scatter, build_reduction};
pub use sharing::{build_allgather, build_broadcast};
