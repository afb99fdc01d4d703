//! The selection of algorithms, and the default values of [`Tuning`], which the collectives receive as data.

mod selector;
mod trial;

pub use selector::Selector;

pub mod figures;

use crate::buffer::{CACHE_BYTES, MAX_PREFETCH_BYTES, UNCACHED_BYTES, has_fast_rep_movsb};
use crate::ops::{MachineFigures, RING_BYTES, Tuning};
use crate::transport::ONE_CHUNK_BYTES;

/// The length of a staged chunk that no reader waits for.
const LONG_CHUNK_BYTES: usize = 64 << 10;
/// A recycled buffer holds one long chunk.
pub const RECYCLED_BUFFER_BYTES: usize = LONG_CHUNK_BYTES;
/// The inline limit between two ranks, which fill a recycled buffer faster than they set up and ack a transfer.
const PAIR_INLINE_BYTES: usize = RECYCLED_BUFFER_BYTES;

/// Those of a Zen 3 server. Only their ratios affect the selection.
const FIGURES: MachineFigures = MachineFigures {
    latency_ns: [35.0, 230.0, 300.0],
    read_gbs: [19.0, 15.0, 12.0],
    local_gbs: 50.0,
    link_gbs: [26.0, 60.0],
    overlap: 4.0,
    step_ns: 50.0,
    schedule_ns: 200.0,
    level_ns: 300.0,
};

impl Tuning {
    /// The defaults for `size` ranks, with no algorithm or transfer method forced.
    pub fn new(size: usize, oversubscribed: bool, kernel_copy: bool) -> Self {
        Self {
            size,
            oversubscribed,
            interleaved: false,
            kernel_copy,
            fast_rep_movsb: has_fast_rep_movsb(),
            algorithm: None,
            way: None,
            window: 4,
            ring_bytes: RING_BYTES,
            recycled_threshold: MAX_PREFETCH_BYTES,
            pair_inline_bytes: PAIR_INLINE_BYTES,
            one_chunk_bytes: ONE_CHUNK_BYTES,
            long_chunk_bytes: LONG_CHUNK_BYTES,
            uncached_bytes: UNCACHED_BYTES,
            cache_bytes: CACHE_BYTES,
            ranks_per_cache: 8,
            figures: FIGURES,
            candidate_index: 0,
            runs_trials: true,
        }
    }
}
