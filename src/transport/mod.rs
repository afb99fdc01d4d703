//! The transport layer: flags, slot rings and the four transfer methods. Every `Ordering` is here.
//!
//! `docs/protocol.md` numbers the ordering rules that the comments cite. Nothing here blocks, reads a clock or
//! uses `unsafe`: all access to shared memory goes through [`SharedMemory`].

pub mod activity;
pub mod ballot;
mod channel;
mod context;
pub mod cpu_sharing;
mod descriptor;
pub mod doorbell;
mod group_info;
mod hints;
pub mod inbox;
mod incoming;
pub mod layout;
mod memory;
mod outgoing;
mod pool;
mod recycled;
mod ring_allocator;
mod signature;
mod staging_buffer;
pub mod status;
mod table;

pub use channel::{CallContext, CellIndex, Channel, PayloadRange};
pub use context::{StepContext, make_corruption_error};
pub use descriptor::{DescriptorCell, TransferDescriptor, Way};
pub use group_info::{GroupInfo, Member, Partners};
pub use hints::{Hints, PrivateWork, ReaderLocality};
pub use incoming::Incoming;
pub use layout::{Geometry, ONE_CHUNK_BYTES, QUANTUM};
pub use memory::SharedMemory;
pub use outgoing::{Outgoing, SendPolicy};
pub use pool::{Memory, Pool};
pub use recycled::RecycledBufferStack;
pub use signature::{Algorithm, Collective, Signature};
pub use staging_buffer::StagingBuffer;
pub use table::DescriptorTable;
