//! Tests of reductions against a scalar reference implementation.

mod properties;
mod reference;
mod semantics;

use bytemuck::Pod;

use super::{DataType, ReduceOp, ReduceScratch, Reducer, Representation};
use crate::buffer::Span;

const OPS: [ReduceOp; 13] = {
    use ReduceOp::*;
    [
        Sum, Product, Min, Max, Average, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor, MinLoc,
        MaxLoc,
    ]
};

fn builtin_types() -> impl Iterator<Item = DataType> {
    (0..=255).filter_map(DataType::from_code).filter(|element| !matches!(element, DataType::Opaque(_)))
}

/// Test data at a chosen offset in an allocation, between guard bytes that must not change.
struct GuardedBuffer {
    storage: Vec<u8>,
    offset: usize,
}

const GUARD: u8 = 0xa5;
const GUARD_BYTES: usize = 128;

impl GuardedBuffer {
    fn new(bytes: &[u8], offset: usize) -> Self {
        Self { storage: [&vec![GUARD; offset], bytes, &[GUARD; GUARD_BYTES]].concat(), offset }
    }

    fn len(&self) -> usize {
        self.storage.len() - self.offset - GUARD_BYTES
    }

    fn span(&mut self) -> Span {
        // SAFETY: `reduce_bytes` keeps the buffer alive and unborrowed while it uses the span.
        unsafe { Span::new(self.storage.as_mut_ptr().add(self.offset), self.len()) }
    }

    fn bytes(&self) -> &[u8] {
        let (before, rest) = self.storage.split_at(self.offset);
        let (bytes, after) = rest.split_at(self.len());
        assert!(before.iter().chain(after).all(|&byte| byte == GUARD), "write outside the span");
        bytes
    }
}

/// The alignment and aliasing of a reduction's buffers.
#[derive(Clone, Copy, Debug, Default)]
struct Placement {
    offset: usize,
    /// Selects the input that is also the output, if both representations have the same size.
    in_place: Option<usize>,
}

fn reduce_bytes(
    reducer: Reducer,
    inputs: &[Vec<u8>],
    [from, to]: [Representation; 2],
    rank_count: usize,
    placement: Placement,
) -> Vec<u8> {
    let mut buffers: Vec<_> = inputs
        .iter()
        .zip(1..)
        .map(|(input, multiplier)| GuardedBuffer::new(input, placement.offset * multiplier % 64))
        .collect();
    let out_len = inputs[0].len() / reducer.size(from).max(1) * reducer.size(to);
    buffers.push(GuardedBuffer::new(&vec![0x77; out_len], placement.offset));
    let in_place = placement.in_place.filter(|_| reducer.size(from) == reducer.size(to));
    let out = in_place.map_or(inputs.len(), |index| index % inputs.len());

    let spans: Vec<_> = buffers.iter_mut().map(GuardedBuffer::span).collect();
    reducer.reduce_inputs(
        spans[out],
        &spans[..inputs.len()],
        from,
        to,
        rank_count,
        &mut ReduceScratch::default(),
    );

    for (index, input) in inputs.iter().enumerate() {
        assert!(index == out || buffers[index].bytes() == input, "input {index} changed");
    }
    buffers[out].bytes().to_vec()
}

/// Reduces one value per rank with `op`, and checks that the vector loop and the remainder loop agree.
fn reduce_values<T: Pod>(op: ReduceOp, values: &[T]) -> T {
    let reducer = Reducer::builtin(DataType::of::<T>(), op).unwrap();
    let inputs: Vec<_> = values.iter().map(|value| bytemuck::bytes_of(value).repeat(65)).collect();
    let out =
        reduce_bytes(reducer, &inputs, [Representation::Element; 2], values.len(), Placement::default());
    let first = &out[..size_of::<T>()];
    reference::assert_bits_equal(DataType::of::<T>(), &out, &first.repeat(65), "lanes");
    bytemuck::pod_read_unaligned(first)
}
