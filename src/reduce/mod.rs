//! Element types, reduction operations and their SIMD loops.

mod arithmetic;
mod element;
mod elementwise;
mod format;
mod loc;
mod loops;
mod op;
mod reducer;
mod reentry;
#[cfg(test)]
mod tests;
mod tree;

pub use element::{DataType, FINGERPRINT_SHIFT};
pub use loc::{Loc, LocValue};
pub use op::ReduceOp;
pub use reducer::{Reducer, Representation};
pub use reentry::check_not_in_reduction;
pub use tree::ReduceScratch;
