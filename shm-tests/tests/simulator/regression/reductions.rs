//! Checksums of the results of floating-point reductions.
//!
//! Inputs are built from integer bits by a local generator, so that they depend neither on the
//! processor's conversions nor on the version of a library. No result is a NaN, whose bits would.

use shm_tests::simulator::{Action, Job, Setup, Work, bytes_of};
use shmcoll::Collective::{self, Allreduce, Reduce, ReduceScatter, Scan};
use shmcoll::raw::{Buffer, Call, Reducer};
use shmcoll::{DataType, ReduceOp};

use super::check_recorded_rows;

/// Each type with the width of its exponent in bits.
const FORMATS: [(DataType, usize); 4] =
    [(DataType::F32, 8), (DataType::F64, 11), (DataType::F16, 5), (DataType::BF16, 8)];

/// Rank counts, each with its element counts. A reduce-scatter rounds those up to a multiple of the ranks.
const SHAPES: [(usize, &[usize]); 5] = [
    (2, &[1, 67, 150_001]),
    (3, &[1, 67, 40_009]),
    (8, &[1, 67, 10_007]),
    (21, &[1, 67, 5_003]),
    (70, &[1, 67]),
];

/// One step of SplitMix64.
fn generate_bits(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (*state ^ (*state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Extends a 64-bit FNV-1a hash.
fn hash_bytes(hash: u64, bytes: Vec<u8>) -> u64 {
    bytes.into_iter().fold(hash, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// `count` finite values of either sign. Factors have magnitudes from 0.5 to 2. Half of all summands are
/// ±4096, whose cancellation exposes the rounding of partial sums even in a 16-bit result.
fn generate_input(format: (DataType, usize), operation: ReduceOp, mut seed: u64, count: usize) -> Vec<u8> {
    let (element_bytes, exponent_bits) = (format.0.size(), format.1);
    let mantissa_bits = 8 * element_bytes - 1 - exponent_bits;
    let bias = (1 << (exponent_bits - 1)) - 1;
    let mut bytes = Vec::with_capacity(count * element_bytes);
    for _ in 0..count {
        let bits = generate_bits(&mut seed);
        let (sign, selector, mantissa) = (bits & 1, (bits >> 1) & 0xff, bits >> (64 - mantissa_bits));
        let (exponent, mantissa) = match operation {
            ReduceOp::Product => (bias - selector % 2, mantissa),
            _ if selector < 128 => (bias + 12, 0),
            _ => (bias - selector % 15, mantissa),
        };
        let value = (((sign << exponent_bits) | exponent) << mantissa_bits) | mantissa;
        bytes.extend_from_slice(&value.to_le_bytes()[..element_bytes]);
    }
    bytes
}

/// Runs `call` on the first `count` elements of each rank's input, and hashes all results in rank order.
fn hash_results(call: Call, inputs: &[Vec<u8>], count: usize) -> u64 {
    let mut job = Job::new(Setup::new(inputs.len()));
    let (send_count, receive_count) = match call.collective {
        ReduceScatter => (count.next_multiple_of(inputs.len()), count.div_ceil(inputs.len())),
        _ => (count, count),
    };
    let mut results = Vec::new();
    for (rank, input) in inputs.iter().enumerate() {
        let send = job.buffer(&input[..send_count * call.element.size()], false);
        let receive = job.buffer(&vec![0; receive_count * call.element.size()], false);
        let call = Call { send: Buffer::whole(send), receive: Buffer::whole(receive), ..call };
        let (work, check) = (Work::Collective(call), Box::new(|_: &_, _| ()));
        job.push(rank, Action::Start { id: 0, group: 0, work, check });
        if call.collective != Reduce || rank == call.root {
            results.push(receive);
        }
    }
    job.run();
    results.into_iter().map(bytes_of).fold(0xcbf2_9ce4_8422_2325, hash_bytes)
}

fn format_row(format: (DataType, usize), operation: ReduceOp, size: usize, count: usize) -> String {
    let element = format.0;
    let inputs: Vec<_> = (0..size)
        .map(|rank| generate_input(format, operation, (count * 256 + rank) as u64, count + size))
        .collect();
    let reducer = Some(Reducer::builtin(element, operation).unwrap());
    let checksums = [Reduce, Allreduce, ReduceScatter, Scan].map(|collective: Collective| {
        let root = if collective == Reduce { size / 2 } else { 0 };
        let hash = hash_results(Call { root, reducer, ..Call::new(collective, element) }, &inputs, count);
        format!("{:08x}", (hash ^ (hash >> 32)) as u32)
    });
    format!("{element} {operation} {size} {count} {}", checksums.join(" "))
}

#[test]
fn reduction_results_match_the_recorded_checksums() {
    let mut rows = Vec::new();
    for format in FORMATS {
        for operation in [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Average] {
            for (size, counts) in SHAPES {
                rows.extend(counts.iter().map(|&count| format_row(format, operation, size, count)));
            }
        }
    }
    let header = "type operation ranks elements reduce allreduce reduce_scatter scan";
    check_recorded_rows("reductions.txt", header, &rows);
}
