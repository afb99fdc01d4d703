//! Selects the store instructions for data that another core will read.
//!
//! An ordinary store must first acquire its cache line from the reader's cache. That is fast between cores
//! that share a cache, and three times slower than a non-temporal store between some that do not. The
//! reported topology does not predict which (virtual CPUs migrate), so the sender periodically times both.
//! Fast `rep movsb` overwrites cache lines without reading them and beats both, so nothing is timed.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::Instant;

use super::copy::{CACHE_LINE_BYTES, has_fast_rep_movsb};
use super::{CopyOp, LocalCopy, Span, prefetch};

/// A writer prefetches the cache lines of an inline payload up to this size, so it never uses non-temporal
/// stores for one.
pub const MAX_PREFETCH_BYTES: usize = 2 << 10;
/// With fast `rep movsb`, this much of a local copy is deferred until after the sends: the size of the
/// largest staged chunk.
const DEFERRED_LOCAL_COPY_BYTES: usize = 64 << 10;
/// From this trial size on, the fence is a small part of the time of a non-temporal copy.
const LONG_TRIAL_BYTES: usize = 32 << 10;
/// A speedup between this fraction of the margin and the margin is inconclusive. Cache lines that have been
/// evicted everywhere give such results, which say nothing about the distance to the reader.
const INCONCLUSIVE_RATIO: f32 = 0.6;
/// Copies per trial. A prime, so that trials sample all chunks of a repeated call.
const TRIAL_INTERVAL: u32 = 61;
/// Copies until the next trial after one that contradicted the current choice.
const RETRIAL_INTERVAL: u32 = 5;
/// States of the saturating counter, whose hysteresis keeps one noisy trial from changing the choice.
const COUNTER_STATES: u32 = 4;

/// Chooses between ordinary and non-temporal stores. A race between threads loses at most a counter update.
pub struct StorePolicy {
    copies_until_trial: AtomicU32,
    non_temporal_counter: AtomicU32,
}

impl Default for StorePolicy {
    fn default() -> Self {
        Self { copies_until_trial: (4 * RETRIAL_INTERVAL).into(), non_temporal_counter: 0.into() }
    }
}

impl StorePolicy {
    /// Copies all of `source` to the start of `destination`, which it must not overlap. Interleaves up to as
    /// many bytes of `local`.
    #[inline(always)]
    pub fn copy_for_peer(&self, destination: Span, source: Span, local: Option<&mut LocalCopy>) {
        if source.len() <= MAX_PREFETCH_BYTES {
            destination.copy_from(source)
        } else {
            self.copy_large(destination, source, local)
        }
    }

    /// Whether a copy of `len` bytes overwrites its cache lines without reading them from another cache.
    #[inline(always)]
    pub fn skips_destination_read(&self, len: usize) -> bool {
        len > MAX_PREFETCH_BYTES && (has_fast_rep_movsb() || self.prefers_non_temporal())
    }

    #[inline(always)]
    fn prefers_non_temporal(&self) -> bool {
        self.non_temporal_counter.load(Relaxed) >= COUNTER_STATES / 2
    }

    #[inline(never)]
    fn copy_large(&self, destination: Span, source: Span, local: Option<&mut LocalCopy>) {
        if has_fast_rep_movsb() {
            // Two `rep movsb` copies run serially, so defer the end of `local` until the reader is busy.
            let local = local.filter(|local| local.remaining_bytes() > DEFERRED_LOCAL_COPY_BYTES);
            return LocalCopy::run_with_optional(local, CopyOp::new(destination, source, false));
        }
        let copies_until_trial = self.copies_until_trial.load(Relaxed).saturating_sub(1);
        self.copies_until_trial.store(copies_until_trial, Relaxed);
        if copies_until_trial == 0 {
            self.run_trial(destination, source);
        } else {
            let copy = CopyOp::new(destination, source, self.prefers_non_temporal());
            LocalCopy::run_with_optional(local, copy);
        }
    }

    #[cold]
    fn run_trial(&self, destination: Span, source: Span) {
        // Prefetch the source, so that only the stores are timed.
        (0..source.len())
            .step_by(CACHE_LINE_BYTES)
            .for_each(|offset| prefetch::for_reading(source.as_ptr().wrapping_add(offset)));
        let half = source.len() / 2;
        let time_copy = |copy: fn(Span, Span), offset: usize, len: usize| {
            fence(SeqCst);
            let start = Instant::now();
            copy(destination.part(offset, len), source.part(offset, len));
            fence(SeqCst);
            start.elapsed()
        };
        let (ordinary, non_temporal) =
            (time_copy(Span::copy_from, 0, half), time_copy(Span::stream_from, half, source.len() - half));
        let previous = self.non_temporal_counter.load(Relaxed);
        let counter = update_counter(previous, ordinary.div_duration_f32(non_temporal), source.len());
        self.non_temporal_counter.store(counter, Relaxed);
        let is_stable = counter == previous || counter == 0 || counter == COUNTER_STATES - 1;
        self.copies_until_trial.store(if is_stable { TRIAL_INTERVAL } else { RETRIAL_INTERVAL }, Relaxed);
    }
}

/// The counter after a trial of `len` bytes in which non-temporal stores were `speedup` times as fast.
fn update_counter(previous: u32, speedup: f32, len: usize) -> u32 {
    // The reader must load non-temporal data from DRAM, so the speedup must exceed a margin. A short trial is
    // dominated by the fence, so its margin is smaller.
    let margin = 1.0 + 0.75 * len.min(LONG_TRIAL_BYTES) as f32 / LONG_TRIAL_BYTES as f32;
    match speedup / margin {
        1.0.. => (previous + 1).min(COUNTER_STATES - 1),
        ..INCONCLUSIVE_RATIO => previous.saturating_sub(1),
        _ => previous,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_conclusive_trials_update_the_counter() {
        let long = [0.7, 1.3, 3.0, f32::NAN].map(|speedup| update_counter(1, speedup, 64 << 10));
        assert_eq!(long, [0, 1, 2, 1]);
        assert_eq!([0.4, 1.0, 1.3].map(|speedup| update_counter(1, speedup, 4 << 10)), [0, 1, 2]);
        assert_eq!(
            [update_counter(0, 0.1, 4 << 10), update_counter(COUNTER_STATES - 1, 9.0, 4 << 10)],
            [0, COUNTER_STATES - 1]
        );
    }
}
