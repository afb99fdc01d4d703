//! Payload buffers whose ownership passes to their reader.
//!
//! A core that has read a peer's modified cache lines holds them, and can rewrite them without coherence
//! traffic. So the single reader of a recycled buffer keeps it for its next send, to any peer. A rank without
//! one uses its slot or a staging buffer, so no rank waits for one, and one leaked by a failed call costs only
//! speed.

mod buffer;
mod eager_payload;
mod pieces;

pub(super) use buffer::RecycledBuffer;
pub use buffer::RecycledBufferStack;
pub(super) use eager_payload::EagerPayload;
pub(super) use pieces::Pieces;
