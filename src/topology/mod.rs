//! Communication topologies and data partitions. Arithmetic only.

mod arithmetic;
pub mod fenwick;
mod hierarchy;
mod hypercube;
mod neighbours;
mod owners;
mod teams;
mod tree;

pub use arithmetic::{add_modulo, compute_slice_len, subtract_modulo, truncate_to_elements};
pub use hierarchy::{Distance, Hierarchies, Hierarchy, Level, RankOrder, list_aligned_blocks};
pub use hypercube::Hypercube;
pub use neighbours::{Dimension, Edge, Neighbours, compute_coordinates};
pub use owners::{BlockCyclic, Distribution, TileRange, collect_owners, find_owner};
pub use teams::{Ownership, Pattern, Team};
pub use tree::Tree;
