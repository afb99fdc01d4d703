//! A barrier orders every rank's earlier accesses before every rank's later ones.

use loom_tests::{BufferKind, Model, THREE_RANKS, TWO_RANKS};
use shmcoll::{Algorithm, Collective};

use crate::calls::call;

/// Between two barriers each buffer belongs to one rank, and then it passes to the next.
fn rotate_buffers(model: Model, iterations: usize) {
    model.check_after(
        |ranks| [0; 3].map(|_| ranks[0].alloc_zeroed(BufferKind::Shared, 1)),
        move |rank, buffers| {
            for iteration in 0..=iterations {
                let data = buffers[(rank.id + iteration) % rank.size()];
                rank.expect(data, &[iteration as u64]);
                rank.fill(data, &[iteration as u64 + 1]);
                if iteration < iterations {
                    rank.run(&call(Collective::Barrier));
                }
            }
        },
    );
}

#[test]
fn flat_frees_its_slots_by_the_headers() {
    rotate_buffers(TWO_RANKS, 3);
}

#[test]
fn flat_among_three() {
    rotate_buffers(THREE_RANKS, 1);
}

#[test]
fn tree_reuses_its_descriptor_cells() {
    rotate_buffers(TWO_RANKS.with_algorithm(Algorithm::Tree), 3);
}

#[test]
fn tree_of_two_levels() {
    rotate_buffers(Model { caches: [0, 1, 1, 1], ..THREE_RANKS }.with_algorithm(Algorithm::Tree), 1);
}

#[test]
fn inline_frees_its_slots_by_the_headers() {
    rotate_buffers(TWO_RANKS.with_algorithm(Algorithm::Inline).with_bounds(1, 1), 3);
}
