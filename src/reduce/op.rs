//! The built-in reduction operations.

use std::fmt;

/// A built-in reduction operation. `docs/reductions.md` gives the exact semantics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least value, or NaN if there is one.
    Min,
    /// The greatest value, or NaN if there is one.
    Max,
    /// The sum divided by the number of ranks. Integers never wrap, and round towards zero.
    Average,
    /// 1 if no value is 0, else 0.
    LogicalAnd,
    /// 1 if any value is not 0, else 0.
    LogicalOr,
    /// 1 if an odd number of values are not 0, else 0.
    LogicalXor,
    /// The bits that are set in all values.
    BitAnd,
    /// The bits that are set in any value.
    BitOr,
    /// The bits that are set in an odd number of values.
    BitXor,
    /// The [`Loc`](super::Loc) with the least value.
    MinLoc,
    /// The [`Loc`](super::Loc) with the greatest value.
    MaxLoc,
}

/// Indexed by `code - 1`: the built-in operations in declaration order, then one entry for all custom ones.
pub const NAMES: [&str; 14] = [
    "sum",
    "product",
    "min",
    "max",
    "average",
    "logical and",
    "logical or",
    "logical xor",
    "bitwise and",
    "bitwise or",
    "bitwise xor",
    "minloc",
    "maxloc",
    "a custom operation",
];
pub const CUSTOM_CODE: u8 = NAMES.len() as u8;

impl ReduceOp {
    pub(super) const fn code(self) -> u8 {
        self as u8 + 1
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(NAMES[*self as usize])
    }
}
