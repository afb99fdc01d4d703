//! Examples of the semantics in `docs/reductions.md`, and invalid arguments.

use std::collections::HashSet;
use std::mem::offset_of;

use half::{bf16, f16};

use super::{OPS, Placement, builtin_types, reduce_bytes, reduce_values};
use crate::ErrorKind;
use crate::reduce::ReduceOp::*;
use crate::reduce::{DataType, Loc, Reducer, Representation};

#[test]
fn sums_follow_the_tree_and_not_the_rank_order() {
    assert_eq!(reduce_values(Sum, &[1e8_f32, 1.0, -1e8, 1.0]), 0.0);
    assert_eq!(reduce_values(Sum, &[1e8_f32, 1.0, -1e8, 1.0, 1.0]), 1.0);
}

#[test]
fn narrow_floats_are_rounded_once() {
    assert_eq!(reduce_values(Sum, &[256.0, 1.0, 1.0].map(bf16::from_f32)).to_f32(), 258.0);
    assert_eq!(reduce_values(Sum, &[2048.0, 1.0, 1.0].map(f16::from_f32)).to_f32(), 2050.0);
    assert_eq!(reduce_values(Average, &[f16::MAX; 2]), f16::MAX);
}

#[test]
fn integer_sums_wrap_and_averages_are_truncated() {
    assert_eq!(reduce_values(Sum, &[i32::MAX, 1]), i32::MIN);
    assert_eq!(reduce_values(Average, &[200_u8, 100]), 150);
    assert_eq!(reduce_values(Average, &[u16::MAX; 1024]), u16::MAX);
    assert_eq!(reduce_values(Average, &[i64::MIN; 1024]), i64::MIN);
    assert_eq!(reduce_values(Average, &[u128::MAX; 1024]), u128::MAX);
    assert_eq!(reduce_values(Average, &[i128::MIN; 1024]), i128::MIN);
    assert_eq!(reduce_values(Average, &[i128::MIN, i128::MAX]), 0);
    assert_eq!(reduce_values(Average, &[-3_i64, -4]), -3);
    assert_eq!(reduce_values(Average, &[-1_i8; 128]), -1);
}

#[test]
fn min_and_max_keep_nan_and_order_the_zeros() {
    for (first, second) in [(0, 1), (1, 0)] {
        let pair = |values: [f64; 2]| [values[first], values[second]];
        assert!(reduce_values(Min, &pair([f64::NAN, f64::NEG_INFINITY])).is_nan());
        assert!(reduce_values(Max, &pair([f64::NAN, f64::INFINITY])).is_nan());
        assert!(reduce_values(Min, &pair([0.0, -0.0])).is_sign_negative());
        assert!(reduce_values(Max, &pair([0.0, -0.0])).is_sign_positive());
    }
}

#[test]
fn logical_operations_give_0_or_1_even_for_one_rank() {
    for op in [LogicalAnd, LogicalOr, LogicalXor] {
        assert_eq!(reduce_values(op, &[-7_i16]), 1);
    }
    assert_eq!(reduce_values(LogicalAnd, &[2_u8, 4]), 1);
    assert_eq!(reduce_values(LogicalXor, &[2_u8, 4]), 0);
}

#[test]
fn minloc_and_maxloc_prefer_nan_and_then_the_lower_index() {
    for op in [MinLoc, MaxLoc] {
        assert_eq!(reduce_values(op, &[Loc::new(5_i16, 9), Loc::new(5, 2), Loc::new(5, 4)]), Loc::new(5, 2));
        assert_eq!(reduce_values(op, &[Loc::new(1.0, 0), Loc::new(f64::NAN, 7), Loc::new(2.0, 1)]).index, 7);
    }
}

#[test]
fn pairs_are_laid_out_as_in_c() {
    assert_eq!((size_of::<Loc<i16>>(), offset_of!(Loc<i16>, index)), (8, 4));
    assert_eq!((size_of::<Loc<f32>>(), offset_of!(Loc<f32>, index)), (8, 4));
    assert_eq!((size_of::<Loc<f64>>(), offset_of!(Loc<f64>, index)), (16, 8));
}

#[test]
fn types_are_recognised_and_decoded_from_their_codes() {
    assert_eq!(DataType::of::<usize>(), DataType::U64);
    assert_eq!(DataType::of::<isize>(), DataType::I64);
    assert_eq!(DataType::of::<[f32; 3]>().to_string(), "12-byte records");
    for element in
        builtin_types().chain([0, 1, 4, u32::MAX].map(DataType::Opaque)).chain([DataType::named(8, "date")])
    {
        assert!(element.code() < 1 << 56);
        assert_eq!(DataType::from_code(element.code()), Some(element));
    }
    for code in [255, 1 << 8, 1 << 56 | DataType::Opaque(1).code()] {
        assert_eq!(DataType::from_code(code), None);
    }
}

#[test]
fn operations_have_distinct_names() {
    let names: HashSet<_> = OPS.iter().map(ToString::to_string).collect();
    assert_eq!(names.len(), OPS.len());
    assert_eq!(Reducer::name_of(Reducer::builtin(DataType::I32Loc, MaxLoc).unwrap().code()), "maxloc");
    assert_eq!(Reducer::name_of(0), "an unknown operation");
}

#[test]
fn undefined_combinations_of_type_and_op_are_rejected() {
    let count_defined_ops = |element| OPS.iter().filter(|&&op| Reducer::builtin(element, op).is_ok()).count();
    let counts: Vec<_> = builtin_types().map(count_defined_ops).collect();
    assert_eq!(counts, [&[11; 10][..], &[5; 4], &[3; 2], &[2; 5]].concat());
    assert_eq!(count_defined_ops(DataType::Opaque(4)), 0);

    let error = Reducer::builtin(DataType::F32, BitAnd).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert_eq!(error.to_string(), "bitwise and is not defined for f32");
}

#[test]
fn zero_sized_elements_reduce_to_an_empty_result() {
    let panicking_op = |_: [u8; 0], _: [u8; 0]| -> [u8; 0] { panic!("there is nothing to combine") };
    // SAFETY: `panicking_op` outlives the reducer.
    let reducer = unsafe { Reducer::closure(&raw const panicking_op) };
    for ranks in 1..=3 {
        let out = reduce_bytes(
            reducer,
            &vec![vec![]; ranks],
            [Representation::Element; 2],
            ranks,
            Placement::default(),
        );
        assert!(out.is_empty());
    }
}

fn sum_f32_of_lengths(lengths: &[usize]) {
    let inputs: Vec<_> = lengths.iter().map(|&len| vec![0; len]).collect();
    let placement = Placement { offset: 0, in_place: Some(0) };
    reduce_bytes(
        Reducer::builtin(DataType::F32, Sum).unwrap(),
        &inputs,
        [Representation::Element; 2],
        2,
        placement,
    );
}

#[test]
#[should_panic(expected = "differ in length")]
fn length_mismatch_panics_with_two_inputs() {
    sum_f32_of_lengths(&[8, 4]);
}

#[test]
#[should_panic(expected = "differ in length")]
fn length_mismatch_panics_with_three_inputs() {
    sum_f32_of_lengths(&[8, 8, 4]);
}

#[test]
#[should_panic(expected = "not a multiple of the element size")]
fn partial_element_panics() {
    sum_f32_of_lengths(&[6, 6]);
}
