//! Spans, layouts and copy loops.

mod arena;
mod call_buffer;
mod copy;
mod layout;
mod local_copy;
mod poll_tuner;
pub mod prefetch;
mod scratch;
mod segment_spans;
mod span;
mod store_policy;
mod view;

pub use arena::Arena;
pub use call_buffer::{BlockOwners, Buffer, BufferScratch, Index, Indices};
pub use copy::{CopyOp, has_fast_rep_movsb};
pub use layout::Layout;
pub use local_copy::LocalCopy;
pub use poll_tuner::PollTuner;
pub use scratch::ScratchBuffer;
pub use span::Span;
pub use store_policy::{MAX_PREFETCH_BYTES, StorePolicy};
pub use view::{BufferView, CACHE_BYTES, UNCACHED_BYTES};

/// Detects and caches the CPU features now. That takes about 10 µs in a virtual machine, which would
/// otherwise delay the first call.
pub fn detect_cpu_features() {
    #[cfg(target_arch = "x86_64")]
    std::hint::black_box(std::arch::is_x86_feature_detected!("avx2"));
}
