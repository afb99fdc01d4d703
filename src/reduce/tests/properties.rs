//! Property tests: results match the reference bitwise for random inputs, shapes and alignments.

use bytemuck::{Pod, bytes_of, cast_slice};
use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, RngSeed, TestRng};

use super::reference::{self, assert_bits_equal};
use super::{OPS, Placement, builtin_types, reduce_bytes};
use crate::reduce::format::{Format, PairedBf16, Plain};
use crate::reduce::{DataType, ReduceOp, Reducer, Representation, elementwise};

const FINAL: [Representation; 2] = [Representation::Element; 2];

#[derive(Clone, Copy, Debug)]
struct Case {
    rank_count: usize,
    count: usize,
    placement: Placement,
    seed: [u8; 32],
}

fn cases() -> impl Strategy<Value = Case> {
    let shapes = prop_oneof![
        6 => (1..=9usize, 0..=140usize),
        2 => (10..=70usize, 0..=70usize),
        // Several chunks.
        1 => (3..=8usize, 1000..=3500usize),
    ];
    (shapes, 0..64usize, any::<Option<usize>>(), any::<[u8; 32]>()).prop_map(
        |((rank_count, count), offset, in_place, seed)| Case {
            rank_count,
            count,
            placement: Placement { offset, in_place },
            seed,
        },
    )
}

/// Appends a value of magnitude near 1, so that rounding depends on the order, or rarely a special value.
fn push_real(element: DataType, rng: &mut TestRng, special_period: u32, out: &mut Vec<u8>) {
    const SPECIAL_VALUES: [f64; 8] =
        [0.0, -0.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e-40, 1e-7, 6e4];
    let value = if rng.next_u32().is_multiple_of(special_period) {
        SPECIAL_VALUES[rng.next_u32() as usize % SPECIAL_VALUES.len()]
    } else {
        f64::from(rng.next_u32() as i32) / 8e8
    };
    match element {
        DataType::F16 => out.extend(bytes_of(&f16::from_f64(value))),
        DataType::BF16 => out.extend(bytes_of(&bf16::from_f64(value))),
        DataType::F32 | DataType::ComplexF32 => out.extend(bytes_of(&(value as f32))),
        _ => out.extend(bytes_of(&value)),
    }
}

fn generate_inputs(element: DataType, case: Case) -> Vec<Vec<u8>> {
    use DataType::*;
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &case.seed);
    let mut input = || {
        let mut bytes = Vec::new();
        while bytes.len() < case.count * element.size() {
            if matches!(element, F16 | BF16 | F32 | F64 | ComplexF32 | ComplexF64) {
                push_real(element, &mut rng, 2 * case.rank_count as u32, &mut bytes);
                continue;
            }
            let start = bytes.len();
            bytes.resize(start + element.size(), 0);
            // Zeros matter to the logical operations, and ties and NaNs to minloc and maxloc.
            match rng.next_u32() % 8 {
                0 => {}
                1 => bytes[start..].fill(0xff),
                2 => rng.fill_bytes(&mut bytes[start + element.size() / 2..]),
                _ => rng.fill_bytes(&mut bytes[start..]),
            }
        }
        bytes
    };
    (0..case.rank_count).map(|_| input()).collect()
}

/// Checks a single reduction of all inputs, and a staged one over partial results of aligned blocks.
fn check_reduction(reducer: Reducer, element: DataType, inputs: &[Vec<u8>], expected: &[u8], case: Case) {
    let reduce_to =
        |inputs: &[Vec<u8>], forms| reduce_bytes(reducer, inputs, forms, case.rank_count, case.placement);
    let name = Reducer::name_of(reducer.code());
    assert_bits_equal(element, &reduce_to(inputs, FINAL), expected, name);

    let block = 1 << (case.seed[0] % 4);
    let reduce_stage = |inputs: &[Vec<u8>], from| -> Vec<_> {
        inputs.chunks(block).map(|inputs| reduce_to(inputs, [from, Representation::Partial])).collect()
    };
    let mut partials = reduce_stage(inputs, Representation::Element);
    for stages in 1..=2 {
        assert_bits_equal(
            element,
            &reduce_to(&partials, [Representation::Partial, Representation::Element]),
            expected,
            (name, block, stages),
        );
        partials = reduce_stage(&partials, Representation::Partial);
    }
}

fn check_builtins(element: DataType, case: Case) {
    let inputs = generate_inputs(element, case);
    for op in OPS {
        if let Ok(reducer) = Reducer::builtin(element, op) {
            check_reduction(reducer, element, &inputs, &reference::reduce(element, op, &inputs), case);
        }
    }
}

/// Checks a closure over `N` bytes that is neither commutative nor associative.
fn check_closure<const N: usize>(case: Case) {
    let mix = |left: [u8; N], right: [u8; N]| -> [u8; N] {
        std::array::from_fn(|index| {
            left[index].wrapping_mul(5).wrapping_add(right[(index + 1) % N].rotate_left(3))
        })
    };
    let element = DataType::of::<[u8; N]>();
    let inputs = generate_inputs(element, case);
    let expected = reference::reduce_elementwise(&inputs, |value| value, mix, |value| value);
    // SAFETY: `mix` outlives the reducer.
    check_reduction(unsafe { Reducer::closure(&raw const mix) }, element, &inputs, &expected, case);
}

/// The sum of two inputs by the loop that a processor without AVX2 and F16C runs.
fn baseline_sum<F: Format<f32>>(inputs: &[Vec<u8>]) -> Vec<u8> {
    let mut out = vec![0; inputs[0].len()];
    let pointers = [inputs[0].as_ptr(), inputs[1].as_ptr()];
    // SAFETY: all three have the same length and format.
    unsafe {
        elementwise::map_cache_lines::<f32, F, F, 2, false>(
            pointers,
            out.as_mut_ptr(),
            out.len(),
            &|[a, b]| a + b,
        )
    };
    out
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 50, ..Config::default() })]

    #[test]
    fn builtins_match_the_reference(case in cases()) {
        builtin_types().for_each(|element| check_builtins(element, case));
    }

    #[test]
    fn closures_are_applied_in_the_documented_order(case in cases()) {
        check_closure::<1>(case);
        check_closure::<3>(case);
        check_closure::<12>(case);
        check_closure::<40>(case);
    }

    #[test]
    fn baseline_loops_match_the_reference(case in cases()) {
        let sums = [baseline_sum::<Plain>, baseline_sum::<f16>, baseline_sum::<PairedBf16>];
        for (element, sum) in [DataType::F32, DataType::F16, DataType::BF16].into_iter().zip(sums) {
            let inputs = generate_inputs(element, Case { rank_count: 2, ..case });
            assert_bits_equal(element, &sum(&inputs), &reference::reduce(element, ReduceOp::Sum, &inputs), "baseline");
        }
    }
}

fn make_in_place_case(rank_count: usize, count: usize) -> Case {
    Case {
        rank_count,
        count,
        placement: Placement { offset: 1, in_place: Some(rank_count / 3) },
        seed: [rank_count as u8; 32],
    }
}

#[test]
fn deep_trees_fit_their_scratch() {
    for rank_count in [255, 256, 257, 769, 1023, 1024] {
        for element in [DataType::BF16, DataType::F64, DataType::I8] {
            check_builtins(element, make_in_place_case(rank_count, 200));
        }
    }
}

#[test]
fn elements_may_be_larger_than_the_stack_scratch() {
    for rank_count in [1, 2, 3, 7, 18] {
        check_closure::<1500>(make_in_place_case(rank_count, 5));
        check_closure::<17_000>(make_in_place_case(rank_count, 3));
    }
}

fn check_every_value<T: Pod>() {
    let element = DataType::of::<T>();
    let inputs = [1, 257, 40_503].map(|stride: u16| {
        cast_slice(&(0..=u16::MAX).map(|bits| bits.wrapping_mul(stride)).collect::<Vec<_>>()).to_vec()
    });
    for op in [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max, ReduceOp::Average] {
        for inputs in [&inputs[..1], &inputs[..2], &inputs[..]] {
            let reducer = Reducer::builtin(element, op).unwrap();
            let actual = reduce_bytes(reducer, inputs, FINAL, inputs.len(), Placement::default());
            assert_bits_equal(element, &actual, &reference::reduce(element, op, inputs), op);
        }
    }
}

#[test]
fn every_16_bit_float_is_converted_correctly() {
    check_every_value::<f16>();
    check_every_value::<bf16>();
}
