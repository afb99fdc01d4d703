//! The table of loops for each built-in combination of element type and operation.
//!
//! Every loop named here is compiled once for each SIMD level, so types share loops where the bits
//! agree, and only the common operations have a four-input loop.

use bytemuck::Pod;
use half::{bf16, f16};
use num_complex::Complex;

use super::arithmetic::{
    BitAnd, BitOr, BitXor, Combine, Divide, Finish, Identity, LogicalAnd, LogicalOr, LogicalXor, Max, Min,
    Product, SelectLoc, SplitSum, Sum, ToBoolean,
};
use super::format::{Format, PairedBf16, Plain, Widened};
use super::{DataType, Loc, ReduceOp, elementwise};

/// Combines `K` inputs into `bytes` bytes at `out`, under the contract of [`elementwise`].
pub type Loop<const K: usize> = unsafe fn(inputs: [*const u8; K], out: *mut u8, bytes: usize);
/// Like [`Loop`], for the last step of a reduction over `rank_count` ranks.
pub type FinishLoop = unsafe fn(input: *const u8, out: *mut u8, bytes: usize, rank_count: usize);
/// Indexed by the `Representation` of the inputs, then by that of the output.
pub type LoopTable<const K: usize> = [[Loop<K>; 2]; 2];

/// All the loops of one operation on one type.
pub struct Loops {
    pub two_inputs: LoopTable<2>,
    pub four_inputs: Option<LoopTable<4>>,
    /// From elements to partial results, where they differ.
    pub widen: Option<Loop<1>>,
    /// The bytes in a partial result, where it differs from an element.
    pub partial_size: Option<u32>,
    /// Converts partial results to final ones, where a copy is not enough. Unless the operation is an
    /// average, `two_inputs` and `four_inputs` include this step.
    pub finish: Option<FinishLoop>,
}

/// Combines one, two or four inputs along the balanced tree. With one, it only converts the format.
unsafe fn combine<V: Pod, Op: Combine<V>, In: Format<V>, Out: Format<V>, const K: usize>(
    inputs: [*const u8; K],
    out: *mut u8,
    bytes: usize,
) {
    // SAFETY: guaranteed by the caller.
    unsafe {
        if const { Op::USES_SIMD } {
            elementwise::map_simd::<V, In, Out, _, K>(inputs, out, bytes, reduce_tree::<V, Op, K>)
        } else {
            elementwise::map_scalar::<V, In, Out, K>(inputs, out, bytes, reduce_tree::<V, Op, K>)
        }
    }
}

#[inline(always)]
fn reduce_tree<V: Pod, Op: Combine<V>, const K: usize>(values: [V; K]) -> V {
    let left = if K == 1 { values[0] } else { Op::combine(values[0], values[1]) };
    if K <= 2 { left } else { Op::combine(left, Op::combine(values[K - 2], values[K - 1])) }
}

const fn finish_simd<V: Pod, Step: Finish<V>, Out: Format<V>>() -> FinishLoop {
    |input, out, bytes, rank_count| {
        let operation = move |[value]: [V; 1]| Step::finish(value, rank_count);
        // SAFETY: guaranteed by the caller of the `FinishLoop`.
        unsafe { elementwise::map_simd::<V, Plain, Out, _, 1>([input], out, bytes, operation) }
    }
}

const fn finish_scalar<V: Pod, Step: Finish<V>, Out: Format<V>>() -> FinishLoop {
    |input, out, bytes, rank_count| {
        let operation = move |[value]: [V; 1]| Step::finish(value, rank_count);
        // SAFETY: guaranteed by the caller of the `FinishLoop`.
        unsafe { elementwise::map_scalar::<V, Plain, Out, 1>([input], out, bytes, operation) }
    }
}

/// The loops for integers in the format `In` whose partial results are the wider `V`.
const fn make_wide_table<V: Pod, Op: Combine<V>, In: Format<V>, const K: usize>() -> LoopTable<K> {
    let unused: Loop<K> = |_, _, _| unreachable!("an average becomes an element only through `finish`");
    [[unused, combine::<V, Op, In, Plain, K>], [unused, combine::<V, Op, Plain, Plain, K>]]
}

/// The loops for the 16-bit float `H`. `InOut` is its format in those that both read and write it.
const fn make_half_table<H: Format<f32>, InOut: Format<f32>, Op: Combine<f32>, const K: usize>()
-> LoopTable<K> {
    [
        [combine::<f32, Op, InOut, InOut, K>, combine::<f32, Op, H, Plain, K>],
        [combine::<f32, Op, Plain, H, K>, combine::<f32, Op, Plain, Plain, K>],
    ]
}

impl Loops {
    const fn binary<V: Pod, Op: Combine<V>>() -> Self {
        let two_inputs: LoopTable<2> = [[combine::<V, Op, Plain, Plain, 2>; 2]; 2];
        Self { two_inputs, four_inputs: None, widen: None, partial_size: None, finish: None }
    }

    const fn quaternary<V: Pod, Op: Combine<V>>() -> Self {
        Self { four_inputs: Some([[combine::<V, Op, Plain, Plain, 4>; 2]; 2]), ..Self::binary::<V, Op>() }
    }

    const fn half_binary<H: Format<f32>, InOut: Format<f32>, Op: Combine<f32>>() -> Self {
        Self {
            two_inputs: make_half_table::<H, InOut, Op, 2>(),
            four_inputs: None,
            widen: Some(combine::<f32, Sum, H, Plain, 1>),
            partial_size: Some(size_of::<f32>() as u32),
            finish: Some(finish_simd::<f32, Identity, H>()),
        }
    }

    const fn half_sum<H: Format<f32>, InOut: Format<f32>>() -> Self {
        Self {
            four_inputs: Some(make_half_table::<H, InOut, Sum, 4>()),
            ..Self::half_binary::<H, InOut, Sum>()
        }
    }

    /// Sums integers in the format `In` as the wider `V`, so that they cannot wrap.
    const fn integer_average<V: Pod, In: Format<V>>() -> Self
    where
        Sum: Combine<V>,
        Divide: Finish<V>,
    {
        Self {
            two_inputs: make_wide_table::<V, Sum, In, 2>(),
            four_inputs: Some(make_wide_table::<V, Sum, In, 4>()),
            widen: Some(combine::<V, Sum, In, Plain, 1>),
            partial_size: Some(size_of::<V>() as u32),
            finish: Some(finish_scalar::<V, Divide, In>()),
        }
    }

    const fn with_finish(self, finish: FinishLoop) -> Self {
        Self { finish: Some(finish), ..self }
    }
}

/// A `match` on the operation that returns static loops, or `None` for operations that are not listed.
macro_rules! table {
    ($op:ident: $($name:ident => $loops:expr,)*) => {
        match $op {
            $(ReduceOp::$name => Some(&const { $loops }),)*
            _ => None,
        }
    };
}

macro_rules! integer {
    ($op:ident, $type:ty, $unsigned:ty, $wide:ty) => {
        table! { $op:
            Sum => Loops::quaternary::<$unsigned, Sum>(),
            Average => Loops::integer_average::<$wide, Widened<$type>>(),
            Product => Loops::binary::<$unsigned, Product>(),
            Min => Loops::binary::<$type, Min>(),
            Max => Loops::binary::<$type, Max>(),
            LogicalAnd => Loops::binary::<$unsigned, LogicalAnd>().with_finish(finish_scalar::<$unsigned, ToBoolean, Plain>()),
            LogicalOr => Loops::binary::<$unsigned, LogicalOr>().with_finish(finish_scalar::<$unsigned, ToBoolean, Plain>()),
            LogicalXor => Loops::binary::<$unsigned, LogicalXor>().with_finish(finish_scalar::<$unsigned, ToBoolean, Plain>()),
            BitAnd => Loops::quaternary::<u8, BitAnd>(),
            BitOr => Loops::quaternary::<u8, BitOr>(),
            BitXor => Loops::quaternary::<u8, BitXor>(),
        }
    };
}

macro_rules! half {
    ($op:ident, $type:ty, $in_out:ty) => {
        table! { $op:
            Sum => Loops::half_sum::<$type, $in_out>(),
            Average => Loops::half_sum::<$type, $in_out>().with_finish(finish_simd::<f32, Divide, $type>()),
            Product => Loops::half_binary::<$type, $in_out, Product>(),
            Min => Loops::half_binary::<$type, $in_out, Min>(),
            Max => Loops::half_binary::<$type, $in_out, Max>(),
        }
    };
}

/// `$type` is `$real` or its complex number, whose parts are summed and averaged one by one.
macro_rules! float {
    ($op:ident, $type:ty, $real:ty $(, $ordered:ident)*) => {
        table! { $op:
            Sum => Loops::quaternary::<$real, Sum>(),
            Average => Loops::quaternary::<$real, Sum>().with_finish(finish_simd::<$real, Divide, Plain>()),
            Product => Loops::binary::<$type, Product>(),
            $($ordered => Loops::quaternary::<$real, $ordered>(),)*
        }
    };
}

macro_rules! minloc_maxloc {
    ($op:ident, $type:ty) => {
        table! { $op:
            MinLoc => Loops::binary::<Loc<$type>, SelectLoc<false>>(),
            MaxLoc => Loops::binary::<Loc<$type>, SelectLoc<true>>(),
        }
    };
}

/// The loops for `op` on `element`, or `None` if the combination is undefined.
#[inline]
pub fn find_loops(element: DataType, op: ReduceOp) -> Option<&'static Loops> {
    match element {
        DataType::U8 => integer!(op, u8, u8, i32),
        DataType::I8 => integer!(op, i8, u8, i32),
        DataType::U16 => integer!(op, u16, u16, i32),
        DataType::I16 => integer!(op, i16, u16, i32),
        DataType::U32 => integer!(op, u32, u32, i64),
        DataType::I32 => integer!(op, i32, u32, i64),
        DataType::U64 => integer!(op, u64, u64, i128),
        DataType::I64 => integer!(op, i64, u64, i128),
        DataType::U128 => integer!(op, u128, u128, SplitSum),
        DataType::I128 => integer!(op, i128, u128, SplitSum),
        DataType::F16 => half!(op, f16, f16),
        DataType::BF16 => half!(op, bf16, PairedBf16),
        DataType::F32 => float!(op, f32, f32, Min, Max),
        DataType::F64 => float!(op, f64, f64, Min, Max),
        DataType::ComplexF32 => float!(op, Complex<f32>, f32),
        DataType::ComplexF64 => float!(op, Complex<f64>, f64),
        DataType::F32Loc => minloc_maxloc!(op, f32),
        DataType::F64Loc => minloc_maxloc!(op, f64),
        DataType::I64Loc => minloc_maxloc!(op, i64),
        DataType::I32Loc => minloc_maxloc!(op, i32),
        DataType::I16Loc => minloc_maxloc!(op, i16),
        DataType::Opaque(_) | DataType::Named { .. } => None,
    }
}
