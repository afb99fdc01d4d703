//! The interface to every measure that adapts to the processor. None of them affects a result.

use super::layout::for_each_cache_line;
use crate::buffer::{CopyOp, LocalCopy, Span};

/// Where a payload's reader runs, which determines the store instructions to use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReaderLocality {
    /// Not known to be on the writer's CPU.
    Anywhere,
    /// On the writer's CPU, so the bytes should stay in its cache.
    SameCpu,
    /// On any CPU, and the writer has the destination in its cache.
    WriterCached,
}

/// Work that touches no shared memory.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "internals"), expect(dead_code, reason = "only the simulator reads the amounts"))]
pub enum PrivateWork {
    /// Copying this many bytes.
    Copy(usize),
    /// Reducing this many bytes of operands.
    Reduce(usize),
    /// Using this many bytes of scratch memory.
    Scratch(usize),
    /// Building and running this many steps of a schedule.
    Steps(usize),
}

/// Prefetching, pacing and the choice of store instructions. The defaults do nothing special.
pub trait Hints {
    /// Prefetches the cache line at `offset` for reading.
    fn prefetch_read(&self, _offset: usize) {}
    /// Prefetches the cache line at `offset` for writing.
    fn prefetch_write(&self, _offset: usize) {}
    /// Prefetches the `len` bytes at `offset`, or at least one cache line, for reading.
    #[inline(always)]
    fn prefetch_range(&self, offset: usize, len: usize) {
        for_each_cache_line(offset..offset + len, |line| self.prefetch_read(line));
    }
    /// Peers wait for the preceding stores, so later loads and prefetches should not delay them.
    fn prioritize_stores(&self) {}
    /// May pause briefly before the first poll of a cache line that a peer is about to write. `number`
    /// identifies the call or message, and `is_eager` says whether it has an eager payload.
    fn delay_first_poll(&self, _number: u64, _is_eager: bool) {}
    /// Whether to prefetch `len` of `written` inline bytes with their flag. That saves a second cache-line
    /// transfer, but a late writer must fetch the lines back, unless it overwrites them whole.
    fn should_prefetch_with_flag(&self, _len: usize, _written: usize) -> bool {
        false
    }
    /// The time since any fixed moment, for timing algorithms.
    fn read_clock_ns(&self) -> u64 {
        0
    }
    /// Lets the simulator charge for `work`.
    fn record_work(&self, _work: PrivateWork) {}
    /// An oversubscribed rank begins to wait, and may move to a less loaded CPU.
    fn balance_cpus(&self) {}
    /// Copies `from` to shared memory for `reader`, and as many bytes of `local` in the same pass.
    fn copy_for_reader(
        &self,
        _reader: ReaderLocality,
        into: Span,
        from: Span,
        local: Option<&mut LocalCopy>,
    ) {
        LocalCopy::run_with_optional(local, CopyOp::new(into, from, false));
    }
    /// Copies `from` to shared memory that any rank will read.
    #[inline(always)]
    fn copy_to_shared(&self, into: Span, from: Span) {
        self.copy_for_reader(ReaderLocality::Anywhere, into, from, None);
    }
}
