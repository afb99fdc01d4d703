//! Input values, and the rules of `docs/reductions.md` applied to them one element at a time.

use fastrand::Rng;
use shmcoll::bytemuck::{Pod, bytes_of, pod_read_unaligned};
use shmcoll::half::{bf16, f16};
use shmcoll::raw::Reducer;
use shmcoll::{DataType, Loc, LocValue, ReduceOp};

use super::pick;
use DataType::*;
use ReduceOp::*;

/// Every built-in type, and records whose sizes are not powers of two.
#[rustfmt::skip]
pub const TYPES: [DataType; 24] = [
    U8, I8, U16, I16, U32, I32, U64, I64, U128, I128, F16, BF16, F32, F64, ComplexF32, ComplexF64,
    F32Loc, F64Loc, I64Loc, I32Loc, I16Loc, Opaque(3), Opaque(20), Opaque(67),
];

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Builtin(ReduceOp),
    /// Neither commutative nor associative, so any other order or grouping changes the result.
    Custom,
}

impl Operation {
    /// The operations on `element`.
    pub fn defined_for(element: DataType) -> Vec<Self> {
        let builtin: &[ReduceOp] = match element {
            Opaque(_) | Named { .. } => &[],
            F16 | BF16 | F32 | F64 => &[Sum, Product, Min, Max, Average],
            ComplexF32 | ComplexF64 => &[Sum, Product, Average],
            F32Loc | F64Loc | I64Loc | I32Loc | I16Loc => &[MinLoc, MaxLoc],
            _ => &[Sum, Product, Min, Max, Average, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor],
        };
        builtin.iter().copied().map(Self::Builtin).chain([Self::Custom]).collect()
    }

    pub(super) fn reducer(self, element: DataType) -> Reducer {
        match self {
            Self::Builtin(op) => Reducer::builtin(element, op).expect("the case's operation fits its type"),
            // SAFETY: the context is an integer that is never dereferenced, and the loop reads before it writes.
            Self::Custom => unsafe {
                Reducer::custom(element, std::ptr::without_provenance(element.size()), custom_loop)
            },
        }
    }
}

/// The custom operation on byte `position` of two elements.
fn combine_bytes(position: usize, left: u8, right: u8) -> u8 {
    left.wrapping_mul(5).wrapping_add(position as u8) ^ right.rotate_left(1)
}

unsafe fn custom_loop(size: *const (), left: *const u8, right: *const u8, out: *mut u8, count: usize) {
    for element in 0..count {
        for position in 0..size.addr() {
            let at = element * size.addr() + position;
            // SAFETY: all three point to `count` elements of this size.
            unsafe { *out.add(at) = combine_bytes(position, *left.add(at), *right.add(at)) };
        }
    }
}

/// `len` elements whose result depends on the order of `operation`, and is never a NaN.
pub(super) fn generate(
    random: &mut Rng,
    element: DataType,
    operation: Option<ReduceOp>,
    len: usize,
) -> Vec<u8> {
    let mut bytes = vec![0; len * element.size()];
    random.fill(&mut bytes);
    let Some(op) = operation else { return bytes };
    let big = if element == F16 { 3e4 } else { 1e16 };
    let float = |random: &mut Rng| match op {
        Product => (0.6 + random.f64() * 0.7) * pick(random, &[1.0, -1.0]),
        _ if random.bool() => pick(random, &[big, -big, 1.0, 0.0, -0.0]),
        _ => random.f64() * pick(random, &[1e-3, -3.0, 700.0]),
    };
    let size = if matches!(element, ComplexF32 | ComplexF64) { element.size() / 2 } else { element.size() };
    for slot in bytes.chunks_exact_mut(size) {
        // Few distinct values, so that the index often decides.
        let (value, index) = (random.i16(-2..3), random.i32(-50..50));
        match element {
            F16 => slot.copy_from_slice(bytes_of(&f16::from_f64(float(random)))),
            BF16 => slot.copy_from_slice(bytes_of(&bf16::from_f64(float(random)))),
            F32 | ComplexF32 => slot.copy_from_slice(bytes_of(&(float(random) as f32))),
            F64 | ComplexF64 => slot.copy_from_slice(bytes_of(&float(random))),
            F32Loc => slot.copy_from_slice(bytes_of(&Loc::<f32>::new(value.into(), index))),
            F64Loc => slot.copy_from_slice(bytes_of(&Loc::<f64>::new(value.into(), index))),
            I64Loc => slot.copy_from_slice(bytes_of(&Loc::<i64>::new(value.into(), index))),
            I32Loc => slot.copy_from_slice(bytes_of(&Loc::<i32>::new(value.into(), index))),
            I16Loc => slot.copy_from_slice(bytes_of(&Loc::<i16>::new(value, index))),
            // Even factors would soon make every product 0.
            _ if op == Product => slot[0] |= 1,
            _ if op == LogicalAnd && random.u8(..8) == 0 => slot.fill(0),
            _ if matches!(op, LogicalOr | LogicalXor) && random.u8(..8) != 0 => slot.fill(0),
            _ => {}
        }
    }
    bytes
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
        reduce_elementwise($inputs, &split, &add, &finish)
    }};
}

/// Combines `inputs`, which are in rank order and equally long.
pub(super) fn reduce(element: DataType, operation: Operation, inputs: &[Vec<u8>]) -> Vec<u8> {
    let Operation::Builtin(op) = operation else {
        let byte = |at: usize| {
            reduce_tree(inputs, &|input| input[at], &|left, right| {
                combine_bytes(at % element.size(), left, right)
            })
        };
        return (0..inputs[0].len()).map(byte).collect();
    };
    let divisor = if op == Average { inputs.len() } else { 1 };
    let logical = matches!(op, LogicalAnd | LogicalOr | LogicalXor);
    macro_rules! integers {
        ($type:ty) => {{
            if op == Average {
                return integer_average!($type, inputs);
            }
            let combine = |a: $type, b: $type| match op {
                Sum => a.wrapping_add(b),
                Product => a.wrapping_mul(b),
                Min => a.min(b),
                Max => a.max(b),
                LogicalAnd | BitAnd => a & b,
                LogicalOr | BitOr => a | b,
                _ => a ^ b,
            };
            reduce_elementwise(
                inputs,
                &|x: $type| if logical { (x != 0).into() } else { x },
                &combine,
                &|x| x,
            )
        }};
    }
    macro_rules! floats {
        ($type:ty, $wide:ty, $narrow:expr) => {{
            let combine = |a: $wide, b: $wide| match op {
                Product => a * b,
                Min => std::cmp::min_by(a, b, <$wide>::total_cmp),
                Max => std::cmp::max_by(a, b, <$wide>::total_cmp),
                _ => a + b,
            };
            reduce_elementwise(inputs, &|x: $type| <$wide>::from(x), &combine, &|x| {
                $narrow(x / divisor as $wide)
            })
        }};
    }
    macro_rules! complex {
        ($type:ty) => {{
            let combine = |[a, b]: [$type; 2], [c, d]: [$type; 2]| match op {
                Product => [a * c - b * d, a * d + b * c],
                _ => [a + c, b + d],
            };
            reduce_elementwise(inputs, &|x| x, &combine, &|x| x.map(|part| part / divisor as $type))
        }};
    }
    match element {
        U8 => integers!(u8),
        I8 => integers!(i8),
        U16 => integers!(u16),
        I16 => integers!(i16),
        U32 => integers!(u32),
        I32 => integers!(i32),
        U64 => integers!(u64),
        I64 => integers!(i64),
        U128 => integers!(u128),
        I128 => integers!(i128),
        F16 => floats!(f16, f32, f16::from_f32),
        BF16 => floats!(bf16, f32, bf16::from_f32),
        F32 => floats!(f32, f32, f32::from),
        F64 => floats!(f64, f64, f64::from),
        ComplexF32 => complex!(f32),
        ComplexF64 => complex!(f64),
        F32Loc => reduce_loc::<f32>(inputs, op),
        F64Loc => reduce_loc::<f64>(inputs, op),
        I64Loc => reduce_loc::<i64>(inputs, op),
        I32Loc => reduce_loc::<i32>(inputs, op),
        I16Loc => reduce_loc::<i16>(inputs, op),
        Opaque(_) | Named { .. } => panic!("{op} is not defined for {element}"),
    }
}

fn reduce_loc<T: LocValue>(inputs: &[Vec<u8>], op: ReduceOp) -> Vec<u8> {
    let combine = |a: Loc<T>, b: Loc<T>| {
        let first_wins =
            if a.value == b.value { a.index <= b.index } else { (a.value < b.value) == (op == MinLoc) };
        if first_wins { a } else { b }
    };
    reduce_elementwise(inputs, &|x| x, &combine, &|x| x)
}

fn reduce_elementwise<T: Pod, W>(
    inputs: &[Vec<u8>],
    widen: &dyn Fn(T) -> W,
    combine: &dyn Fn(W, W) -> W,
    finish: &dyn Fn(W) -> T,
) -> Vec<u8> {
    let mut result = Vec::new();
    for at in (0..inputs[0].len()).step_by(size_of::<T>()) {
        let read = |input: &[u8]| widen(pod_read_unaligned(&input[at..at + size_of::<T>()]));
        result.extend_from_slice(bytes_of(&finish(reduce_tree(inputs, &read, combine))));
    }
    result
}

/// The documented order: the left subtree has the largest power of two below the number of inputs.
fn reduce_tree<W>(inputs: &[Vec<u8>], read: &dyn Fn(&[u8]) -> W, combine: &dyn Fn(W, W) -> W) -> W {
    if let [only] = inputs {
        return read(only);
    }
    let (left, right) = inputs.split_at(1 << (inputs.len() - 1).ilog2());
    combine(reduce_tree(left, read, combine), reduce_tree(right, read, combine))
}
