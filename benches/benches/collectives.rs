//! The collectives, back to back on private buffers. `shmcoll bench` has the method that compares with MPI.

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use shmcoll::{Communicator, ReduceOp::Sum, Result};
use shmcoll_benches::time_on_ranks;

const RANKS: usize = 2;

/// A call, given a buffer of one block, a buffer of one block for each rank, and the root.
type Call = fn(&mut Communicator, &mut [f32], &mut [f32], usize) -> Result<()>;

const CALLS: [(&str, Call); 8] = [
    ("broadcast", |comm, block, _, root| comm.broadcast(block, root)),
    ("gather", |comm, block, all, root| comm.gather(block, all, root)),
    ("scatter", |comm, block, all, root| comm.scatter(all, block, root)),
    ("allgather", |comm, block, all, _| comm.allgather(block, all)),
    ("alltoall", |comm, block, all, _| comm.alltoall(&all[..block.len()], block)),
    ("reduce", |comm, block, all, root| comm.reduce(&all[..block.len()], block, Sum, root)),
    ("allreduce", |comm, block, all, _| comm.allreduce(&all[..block.len()], block, Sum)),
    ("reduce_scatter", |comm, block, all, _| comm.reduce_scatter(all, block, Sum)),
];

fn collectives(criterion: &mut Criterion) {
    criterion.bench_function("barrier", |bencher| {
        time_on_ranks(bencher, RANKS, |_| (), |comm, (), _| comm.barrier())
    });
    for (name, call) in CALLS {
        let mut group = criterion.benchmark_group(name);
        for bytes in [8, 4 << 10, 1 << 20] {
            let len = bytes / size_of::<f32>();
            let buffers = |_: &_| (vec![1.0; len], vec![1.0; len * RANKS]);
            group.throughput(Throughput::Bytes(bytes as u64));
            group.bench_function(BenchmarkId::from_parameter(bytes), |bencher| {
                time_on_ranks(bencher, RANKS, buffers, |comm, (block, all), root| {
                    // Constant data would stay in its readers' caches.
                    block.iter_mut().step_by(16).for_each(|element| *element = root as f32);
                    all.iter_mut().step_by(16).for_each(|element| *element = root as f32);
                    call(comm, block, all, root)
                });
            });
        }
    }
}

criterion_group!(benches, collectives);
criterion_main!(benches);
