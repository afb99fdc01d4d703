//! The public API.

mod action;
mod allocator;
mod buffers;
mod collectives;
mod communicator;
mod completion;
mod future;
mod groups;
mod messages;
mod neighbourhood;
pub mod op;
mod operation;
mod options;
mod pending;
mod progress_thread;
mod ready_set;
mod request;
mod root_claim;
mod scope;
mod shared;
#[forbid(unsafe_code)]
mod tiles;

pub use allocator::SharedAllocator;
pub use buffers::{Counted, InPlace, Input, LaidOut, Output, Reduction, Sink, Source};
pub use communicator::Communicator;
pub use completion::{Completion, test_all, test_any, wait_all, wait_any, wait_any_timeout};
pub use future::RequestFuture;
pub use messages::ANY_SOURCE;
pub use operation::{Op, Status};
pub use options::Options;
pub use progress_thread::ProgressThread;
pub use ready_set::ReadySet;
pub use request::{Failed, Persistent, Request};
pub use root_claim::RootClaim;
pub use scope::{Scope, scope};
pub use shared::{SharedBuffer, SharedView};
pub use tiles::{TileId, TileRole, TileRoute};
