//! The scalar definitions of the built-in reduction operations.

use num_complex::Complex;

use super::{Loc, LocValue};

/// A binary reduction operation.
pub trait Combine<V> {
    /// No vector unit has 128-bit lanes.
    const USES_SIMD: bool = align_of::<V>() < 16;

    fn combine(left: V, right: V) -> V;
}

/// A unary operation that is applied to the reduced value.
pub trait Finish<V> {
    fn finish(value: V, rank_count: usize) -> V;
}

pub struct Sum;
pub struct Product;
pub struct Min;
pub struct Max;
pub struct LogicalAnd;
pub struct LogicalOr;
pub struct LogicalXor;
pub struct BitAnd;
pub struct BitOr;
pub struct BitXor;

/// The identity, for loops that only convert the format.
pub struct Identity;
/// Turns a sum into an average.
pub struct Divide;
/// Maps every nonzero value to 1.
pub struct ToBoolean;

macro_rules! combine {
    ($operation:ty, $type:ty, |$left:ident, $right:ident| $result:expr) => {
        impl Combine<$type> for $operation {
            #[inline(always)]
            fn combine($left: $type, $right: $type) -> $type {
                $result
            }
        }
    };
}

macro_rules! finish {
    ($step:ty, $type:ty, |$value:ident, $rank_count:ident| $result:expr) => {
        impl Finish<$type> for $step {
            #[inline(always)]
            fn finish($value: $type, $rank_count: usize) -> $type {
                $result
            }
        }
    };
}

finish!(Identity, f32, |value, _rank_count| value);
combine!(BitAnd, u8, |left, right| left & right);
combine!(BitOr, u8, |left, right| left | right);
combine!(BitXor, u8, |left, right| left ^ right);

/// Operations whose result bits do not depend on signedness, so that signed types share the loops.
macro_rules! sign_agnostic {
    ($($type:ty),*) => {$(
        combine!(Sum, $type, |left, right| left.wrapping_add(right));
        combine!(Product, $type, |left, right| left.wrapping_mul(right));
        combine!(LogicalAnd, $type, |left, right| ((left != 0) & (right != 0)).into());
        combine!(LogicalOr, $type, |left, right| (left | right != 0).into());
        combine!(LogicalXor, $type, |left, right| ((left != 0) ^ (right != 0)).into());
        finish!(ToBoolean, $type, |value, _rank_count| (value != 0).into());
    )*};
}
sign_agnostic!(u8, u16, u32, u64, u128);

macro_rules! integers {
    ($($type:ty),*) => {$(
        combine!(Min, $type, |left, right| left.min(right));
        combine!(Max, $type, |left, right| left.max(right));
    )*};
}
integers!(u8, u16, u32, u64, u128, i8, i16, i32, i64, i128);

/// A sum of 128-bit integers, as `[high, low]` with the value `high * 2^64 + low`.
pub type SplitSum = [i128; 2];

// The partial sums of integer averages, which are too wide to overflow.
const _: () = assert!(crate::MAX_RANKS * u16::MAX as usize <= i32::MAX as usize);
combine!(Sum, i32, |left, right| left.wrapping_add(right));
combine!(Sum, i64, |left, right| left.wrapping_add(right));
combine!(Sum, i128, |left, right| left.wrapping_add(right));
combine!(Sum, SplitSum, |left, right| [left[0].wrapping_add(right[0]), left[1].wrapping_add(right[1])]);
finish!(Divide, i32, |sum, rank_count| sum / rank_count as i32);
finish!(Divide, i64, |sum, rank_count| sum / rank_count as i64);
// A 128-bit division is a library call, which most sums do not need.
finish!(Divide, i128, |sum, rank_count| match i64::try_from(sum) {
    Ok(sum) => (sum / rank_count as i64).into(),
    Err(_) => sum / rank_count as i128,
});
finish!(Divide, SplitSum, |sum, rank_count| {
    let (high, divisor) = (sum[0].wrapping_add(sum[1] >> 64), rank_count as i128);
    let low = high.rem_euclid(divisor) << 64 | i128::from(sum[1] as u64);
    // Long division rounds down, so an inexact negative quotient is 1 too low.
    [high.div_euclid(divisor), low / divisor + i128::from(high < 0 && low % divisor != 0)]
});

macro_rules! floats {
    ($($type:ty),*) => {$(
        combine!(Sum, $type, |left, right| left + right);
        combine!(Product, $type, |left, right| left * right);
        combine!(Product, Complex<$type>, |left, right| left * right);
        // The two selections differ only for a NaN and for zeros of opposite signs. Their bitwise OR is then
        // a NaN, or -0. This is three vector instructions and no branch.
        combine!(Min, $type, |left, right| {
            let first = if left < right { left } else { right };
            let second = if right < left { right } else { left };
            <$type>::from_bits(first.to_bits() | second.to_bits())
        });
        // Likewise, except that the sign bit is set only if both selections have it.
        combine!(Max, $type, |left, right| {
            let first = if left > right { left } else { right }.to_bits();
            let second = if right > left { right } else { left }.to_bits();
            <$type>::from_bits((first | second) ^ ((first ^ second) & <$type>::to_bits(-0.0)))
        });
        finish!(Divide, $type, |sum, rank_count| sum / rank_count as $type);
    )*};
}
floats!(f32, f64);

/// Minloc, or maxloc if `IS_MAX` is set.
pub struct SelectLoc<const IS_MAX: bool>;

impl<T: LocValue, const IS_MAX: bool> Combine<Loc<T>> for SelectLoc<IS_MAX> {
    const USES_SIMD: bool = false;

    #[inline(always)]
    fn combine(left: Loc<T>, right: Loc<T>) -> Loc<T> {
        let is_nan = |value: T| value.partial_cmp(&value).is_none();
        let precedes = |first: T, second: T| if IS_MAX { first > second } else { first < second };
        let is_preferred = |first: T, second: T| precedes(first, second) | (is_nan(first) & !is_nan(second));
        let selects_right = is_preferred(right.value, left.value)
            | (!is_preferred(left.value, right.value) & (right.index < left.index));
        if selects_right { right } else { left }
    }
}
