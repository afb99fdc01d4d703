//! Running a test for many seeds, and drawing a job from one.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use shm_tests::case::{generator, pick};
use shm_tests::simulator::{Setup, Topology};
use shmcoll::internals::{Geometry, Tuning};
use shmcoll::{Algorithm, Way};

fn read_env_number(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.trim().parse().unwrap_or_else(|_| panic!("{variable} must be a whole number, not {text:?}")))
}

/// Runs `test` with `count` seeds, and names the first that fails.
pub fn for_seeds(count: u64, mut test: impl FnMut(&mut Rng)) {
    let all = 0..count * read_env_number("SIMULATOR_SCALE").unwrap_or(1);
    for seed in read_env_number("SIMULATOR_SEED").map_or(all, |seed| seed..seed + 1) {
        let outcome = catch_unwind(AssertUnwindSafe(|| test(&mut generator(seed, []))));
        assert!(outcome.is_ok(), "failed with SIMULATOR_SEED={seed}");
    }
}

/// Up to `maximum`, with small values as likely as large ones.
pub fn generate_up_to(rng: &mut Rng, maximum: usize) -> usize {
    let limit = maximum >> rng.u32(0..=maximum.max(1).ilog2());
    rng.usize(0..=limit)
}

/// Any machine and any settings, most of them far tighter than a real job's.
pub fn generate_setup(rng: &mut Rng, size: usize) -> Setup {
    let (width, caches_per_node) = (pick(rng, &[1, 2, 3, 4, 6, 8, 32]), rng.usize(1..=8));
    let topologies = [
        Topology::Blocks { per_cache: width, caches_per_node },
        Topology::RoundRobin { caches: width, caches_per_node },
        Topology::Uneven,
        Topology::Unknown,
    ];
    let real = Setup::new(size);
    let tuning = Tuning {
        algorithm: rng.bool().then(|| pick(rng, Algorithm::ALL)),
        way: generate_way(rng),
        window: pick(rng, &[1, 2, 4, 7]),
        ring_bytes: pick(rng, &[256, 4 << 10, 100_000, real.tuning.ring_bytes]),
        recycled_threshold: pick(rng, &[0, 100, real.tuning.recycled_threshold, usize::MAX]),
        fast_rep_movsb: rng.bool(),
        candidate_index: if rng.u8(..4) == 0 { 0 } else { rng.usize(..) },
        pair_inline_bytes: pick(rng, &[0, 1000, real.tuning.pair_inline_bytes]),
        ..Tuning::new(size, rng.u8(..4) == 0, rng.u8(..4) != 0)
    };
    let just_before_a_wrap = pick(rng, &[1 << 20, 1 << 32, 1 << 63, 0u64]).wrapping_sub(rng.u64(..8));
    // The range of recycled buffer IDs must extend past the areas of all ranks.
    let recycled_buffer_lengths = [if size <= 20 { 64 } else { 1 << 10 }, 4 << 10, real.recycled_buffers.1];
    Setup {
        seed: rng.u64(..),
        topology: pick(rng, &topologies),
        tuning,
        geometry: Geometry {
            depth: pick(rng, &[1, 2, 4, 16, real.geometry.depth]),
            overflow_bytes: pick(
                rng,
                &[0, Geometry::COMPACT.overflow_bytes, 4 << 10, real.geometry.overflow_bytes],
            ),
        },
        first_call: pick(rng, &[1, just_before_a_wrap]),
        pool_bytes: pick(rng, &[512, 8 << 10, 256 << 10, real.pool_bytes]),
        recycled_buffers: (
            pick(rng, &[0, 1, real.recycled_buffers.0, 30]),
            pick(rng, &recycled_buffer_lengths),
        ),
        inbox_depth: pick(rng, &[1, 2, 8, real.inbox_depth]),
        unmatched_bytes: pick(rng, &[1, 4 << 10, real.unmatched_bytes]),
        denial_probability: pick(rng, &[0.0, 0.05, 0.5]),
        sleep_probability: pick(rng, &[0.0, 0.3, 1.0, 1.0]),
        ..real
    }
}

pub fn generate_way(rng: &mut Rng) -> Option<Way> {
    (rng.u8(..3) != 0).then(|| pick(rng, Way::ALL))
}
