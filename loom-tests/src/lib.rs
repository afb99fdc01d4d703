//! Runs shmcoll's own protocol and state machines under loom, with a thread for each rank.
//!
//! `docs/protocol.md` says what the models check and what they cannot.

mod arena;
mod model;
mod rank;
mod schedule;
mod view;
mod weaken;

pub use model::{Bounds, Model, THREE_RANKS, TWO_RANKS};
pub use rank::{BufferKind, Rank, TestBuffer, generate_pattern};
pub use schedule::Wait;
pub use view::View;
