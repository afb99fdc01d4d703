//! Calls on `u64` that several groups of tests make.

use loom_tests::{BufferKind, Rank, TestBuffer, generate_pattern};
use shmcoll::raw::{Call, Reducer};
use shmcoll::{Collective, DataType, ReduceOp};

pub fn call(collective: Collective) -> Call {
    Call::new(collective, DataType::of::<u64>())
}

pub fn build_broadcast(data: TestBuffer, root: usize) -> Call {
    Call { receive: data.whole(), root, ..call(Collective::Broadcast) }
}

pub fn build_sum(collective: Collective, input: TestBuffer, result: TestBuffer, root: usize) -> Call {
    let reducer = Reducer::builtin(DataType::of::<u64>(), ReduceOp::Sum).ok();
    Call { send: input.whole(), receive: result.whole(), root, reducer, ..call(collective) }
}

/// A buffer that holds `values` on `root`, and zeros elsewhere.
pub fn create_root_buffer(rank: &Rank, kind: BufferKind, root: usize, values: &[u64]) -> TestBuffer {
    if rank.id == root { rank.data(kind, values) } else { rank.alloc_zeroed(kind, values.len()) }
}

/// Broadcasts the pattern of `seed`, and checks it.
pub fn broadcast(rank: &mut Rank, kind: BufferKind, root: usize, seed: usize, words: usize) {
    let values = generate_pattern(seed, words);
    let data = create_root_buffer(rank, kind, root, &values);
    rank.run(&build_broadcast(data, root));
    rank.expect(data, &values);
}
