//! The shared memory segment of a job, its heap, and the rendezvous through which ranks obtain it.

mod address;
mod arena;
mod client;
mod embedded;
mod errors;
mod handle;
mod heap;
mod join;
mod join_options;
mod join_state;
mod join_timer;
mod launcher;
mod layout;
mod mapped_segment;
#[cfg(feature = "cli")]
mod observer;
mod oversubscription;
mod page_table;
mod segment_file;
mod server;

pub use self::handle::Segment;
pub use self::heap::Block;
pub use self::join::{Rendezvous, UnjoinedSegment};
pub use self::join_options::JoinOptions;
pub use self::layout::{GROUP_SLOT_BYTES, MAX_RANKS, RANK_BYTES};
#[cfg(feature = "cli")]
pub use self::observer::{Observer, list_jobs};
pub use crate::sys::topology::Place;
