//! The primitives that the collectives are built from.

use std::hint::black_box;

use bytemuck::Pod;
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use shmcoll::internals::{ReduceScratch, Representation};
use shmcoll::raw::{Reducer, Span};
use shmcoll::{DataType, ReduceOp};
use shmcoll_benches::time_on_ranks;

fn heap(criterion: &mut Criterion) {
    for bytes in [64, 64 << 10, 16 << 20] {
        criterion.bench_function(&format!("allocate and free/{bytes}"), |bencher| {
            time_on_ranks(
                bencher,
                1,
                |_| (),
                |comm, (), _| comm.alloc::<u8>(bytes).map(|block| drop(black_box(block))),
            );
        });
    }
}

/// The root alternates, so each one-byte broadcast waits for the one before it.
fn measure_core_latency(criterion: &mut Criterion) {
    criterion.bench_function("handoff", |bencher| {
        time_on_ranks(bencher, 2, |_| [0u8], |comm, byte, root| comm.broadcast(byte, root));
    });
}

fn groups(criterion: &mut Criterion) {
    criterion
        .bench_function("fork and join 8 ranks", |bencher| bencher.iter(|| shmcoll::spawn(8, drop).unwrap()));
    criterion.bench_function("duplicate and free a group", |bencher| {
        time_on_ranks(bencher, 2, |_| (), |comm, (), _| comm.duplicate().map(drop));
    });
}

fn sum<T: Pod>(criterion: &mut Criterion) {
    const BYTES: usize = 16 << 10;
    let reducer = Reducer::builtin(DataType::of::<T>(), ReduceOp::Sum).unwrap();
    let mut group = criterion.benchmark_group(format!("sum of {}", DataType::of::<T>()));
    for inputs in [2, 8] {
        let mut buffers = vec![vec![0x3c_u8; BYTES]; inputs + 1];
        // SAFETY: the buffers outlive the spans, and nothing else touches them.
        let span = |buffer: &mut Vec<u8>| unsafe { Span::new(buffer.as_mut_ptr(), BYTES) };
        let spans: Vec<_> = buffers.iter_mut().map(span).collect();
        let mut scratch = ReduceScratch::default();
        group.throughput(Throughput::Bytes((inputs * BYTES) as u64));
        group.bench_function(BenchmarkId::new("inputs", inputs), |bencher| {
            bencher.iter(|| {
                reducer.reduce_inputs(
                    spans[0],
                    &spans[1..],
                    Representation::Element,
                    Representation::Element,
                    inputs,
                    &mut scratch,
                )
            });
        });
    }
}

criterion_group!(
    benches,
    heap,
    measure_core_latency,
    groups,
    sum<f32>,
    sum<f64>,
    sum<half::f16>,
    sum<half::bf16>,
    sum<i32>
);
criterion_main!(benches);
