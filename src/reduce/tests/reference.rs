//! A scalar implementation of the documented semantics that shares no code with the production loops.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};
use num_complex::Complex;

use crate::reduce::ReduceOp::{self, *};
use crate::reduce::{DataType, Loc, LocValue};

fn reduce_tree<V: Copy>(values: &[V], combine: &impl Fn(V, V) -> V) -> V {
    if values.len() == 1 {
        return values[0];
    }
    let (left, right) = values.split_at(1 << (values.len() - 1).ilog2());
    combine(reduce_tree(left, combine), reduce_tree(right, combine))
}

/// Widens each input's element, combines them as a tree, and finishes.
pub fn reduce_elementwise<T: Pod, V: Copy>(
    inputs: &[Vec<u8>],
    widen: impl Fn(T) -> V,
    combine: impl Fn(V, V) -> V,
    finish: impl Fn(V) -> T,
) -> Vec<u8> {
    let mut out = Vec::new();
    for index in (0..inputs[0].len()).step_by(size_of::<T>()) {
        let read = |input: &Vec<u8>| widen(pod_read_unaligned(&input[index..index + size_of::<T>()]));
        let values: Vec<V> = inputs.iter().map(read).collect();
        out.extend(bytes_of(&finish(reduce_tree(&values, &combine))));
    }
    out
}

/// Sums the quotients and the remainders of the values separately, which needs no wider type.
macro_rules! integer_average {
    ($type:ty, $inputs:ident) => {{
        let divisor = $inputs.len() as i128;
        let split = |value: $type| match <$type>::try_from(divisor) {
            Ok(divisor) => (value.div_euclid(divisor), value.rem_euclid(divisor) as i128),
            Err(_) => ((value as i128).div_euclid(divisor) as $type, (value as i128).rem_euclid(divisor)),
        };
        let add =
            |left: ($type, i128), right: ($type, i128)| (left.0.wrapping_add(right.0), left.1 + right.1);
        let finish = |(quotient, remainder): ($type, i128)| {
            let floor = quotient.wrapping_add((remainder / divisor) as $type);
            floor + <$type>::from(floor < <$type>::default() && remainder % divisor != 0)
        };
        reduce_elementwise($inputs, split, add, finish)
    }};
}

macro_rules! integer {
    ($type:ty, $op:ident, $inputs:ident) => {{
        if $op == Average {
            return integer_average!($type, $inputs);
        }
        let logical = matches!($op, LogicalAnd | LogicalOr | LogicalXor);
        reduce_elementwise(
            $inputs,
            |value: $type| if logical { (value != 0).into() } else { value },
            |left: $type, right| match $op {
                Sum => left.wrapping_add(right),
                Product => left.wrapping_mul(right),
                Min => left.min(right),
                Max => left.max(right),
                LogicalAnd | BitAnd => left & right,
                LogicalOr | BitOr => left | right,
                _ => left ^ right,
            },
            |value| value,
        )
    }};
}

macro_rules! real {
    ($type:ty, $widen:expr, $narrow:expr, $op:ident, $inputs:ident) => {
        reduce_elementwise(
            $inputs,
            $widen,
            |left: $type, right: $type| match $op {
                Sum | Average => left + right,
                Product => left * right,
                _ if left.is_nan() || right.is_nan() => <$type>::NAN,
                Min => std::cmp::min_by(left, right, <$type>::total_cmp),
                _ => std::cmp::max_by(left, right, <$type>::total_cmp),
            },
            |value| $narrow(if $op == Average { value / $inputs.len() as $type } else { value }),
        )
    };
}

macro_rules! complex {
    ($type:ty, $op:ident, $inputs:ident) => {
        reduce_elementwise(
            $inputs,
            |value: Complex<$type>| value,
            |a, b| match $op {
                Product => Complex::new(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re),
                _ => a + b,
            },
            |value| if $op == Average { value.unscale($inputs.len() as $type) } else { value },
        )
    };
}

fn reduce_loc<T: LocValue>(op: ReduceOp, inputs: &[Vec<u8>]) -> Vec<u8> {
    let is_number = |loc: &Loc<T>| loc.value.partial_cmp(&loc.value).is_some();
    let compare = |left: &Loc<T>, right: &Loc<T>| {
        let by_value = match left.value.partial_cmp(&right.value) {
            Some(order) if op == MinLoc => order,
            Some(order) => order.reverse(),
            None => is_number(left).cmp(&is_number(right)),
        };
        by_value.then(left.index.cmp(&right.index))
    };
    reduce_elementwise(inputs, |loc| loc, |left, right| std::cmp::min_by(left, right, compare), |loc| loc)
}

pub fn reduce(element: DataType, op: ReduceOp, inputs: &[Vec<u8>]) -> Vec<u8> {
    match element {
        DataType::U8 => integer!(u8, op, inputs),
        DataType::I8 => integer!(i8, op, inputs),
        DataType::U16 => integer!(u16, op, inputs),
        DataType::I16 => integer!(i16, op, inputs),
        DataType::U32 => integer!(u32, op, inputs),
        DataType::I32 => integer!(i32, op, inputs),
        DataType::U64 => integer!(u64, op, inputs),
        DataType::I64 => integer!(i64, op, inputs),
        DataType::U128 => integer!(u128, op, inputs),
        DataType::I128 => integer!(i128, op, inputs),
        DataType::F16 => real!(f32, f16::to_f32_const, f16::from_f32_const, op, inputs),
        DataType::BF16 => real!(f32, bf16::to_f32, bf16::from_f32, op, inputs),
        DataType::F32 => real!(f32, f32::from, f32::from, op, inputs),
        DataType::F64 => real!(f64, f64::from, f64::from, op, inputs),
        DataType::ComplexF32 => complex!(f32, op, inputs),
        DataType::ComplexF64 => complex!(f64, op, inputs),
        DataType::F32Loc => reduce_loc::<f32>(op, inputs),
        DataType::F64Loc => reduce_loc::<f64>(op, inputs),
        DataType::I64Loc => reduce_loc::<i64>(op, inputs),
        DataType::I32Loc => reduce_loc::<i32>(op, inputs),
        DataType::I16Loc => reduce_loc::<i16>(op, inputs),
        DataType::Opaque(_) | DataType::Named { .. } => panic!("records have no built-in operation"),
    }
}

/// Compares bits, except that any NaN equals any other.
#[track_caller]
pub fn assert_bits_equal(element: DataType, actual: &[u8], expected: &[u8], case: impl std::fmt::Debug) {
    let (size, is_nan): (usize, fn(&[u8]) -> bool) = match element {
        DataType::F16 => (2, |bytes| pod_read_unaligned::<f16>(bytes).is_nan()),
        DataType::BF16 => (2, |bytes| pod_read_unaligned::<bf16>(bytes).is_nan()),
        DataType::F32 | DataType::ComplexF32 => (4, |bytes| pod_read_unaligned::<f32>(bytes).is_nan()),
        DataType::F64 | DataType::ComplexF64 => (8, |bytes| pod_read_unaligned::<f64>(bytes).is_nan()),
        _ => (element.size(), |_| false),
    };
    assert_eq!(actual.len(), expected.len(), "{element} {case:?}");
    for (index, (actual, expected)) in actual.chunks(size).zip(expected.chunks(size)).enumerate() {
        let same = actual == expected || is_nan(actual) && is_nan(expected);
        assert!(same, "{element} {case:?}: value {index} is {actual:x?}, not {expected:x?}");
    }
}
