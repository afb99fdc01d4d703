//! Collective operations between the processes of one Linux machine, through shared memory.
//!
//! ```
//! let mut comm = shmcoll::Communicator::from_env()?;
//! let mut weights = vec![0.0f32; 1 << 20];
//! comm.broadcast(&mut weights, 0)?;
//! comm.allreduce(shmcoll::InPlace, &mut weights, shmcoll::ReduceOp::Sum)?;
//! # Ok::<(), shmcoll::Error>(())
//! ```
//!
//! Start such a program with `shmcoll run -n 4 -- ./program`, mpirun, torchrun or srun.
//!
//! | To | See |
//! |---|---|
//! | get a communicator | [`Communicator::from_env`], [`Communicator::join`], [`Options`] |
//! | run a collective or send a message | the methods of [`Communicator`] |
//! | overlap it with other work | [`op`], [`Communicator::start`], [`Communicator::persistent`], [`scope`] |
//! | await it, or wait in an event loop | [`RequestFuture`], [`Request::poll_ready`], [`ReadySet`] |
//! | save a copy | [`Communicator::alloc`], [`Communicator::allocator`], [`Communicator::broadcast_view`] |
//! | work in smaller groups | [`Communicator::split`], [`Communicator::subgroup`], [`Communicator::multicast`] |
//! | exchange halos | [`Communicator::create_cartesian`], [`Communicator::create_graph`], [`op::neighbour_alltoall`] |
//! | handle a failure | [`Error`], [`ErrorKind`] |
#![cfg_attr(not(feature = "internals"), warn(missing_docs))]
// Without the command and the test crates, the readers of a segment that only they use are dead code.
#![cfg_attr(not(feature = "cli"), allow(dead_code))]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("shmcoll needs 64-bit Linux");

mod api;
mod buffer;
#[cfg(feature = "cli")]
pub mod cli;
mod error;
#[forbid(unsafe_code)]
mod launch;
#[forbid(unsafe_code)]
mod ops;
#[forbid(unsafe_code)]
mod progress;
mod reduce;
#[forbid(unsafe_code)]
mod schedule;
mod segment;
mod sys;
#[forbid(unsafe_code)]
mod topology;
#[forbid(unsafe_code)]
mod transport;
#[forbid(unsafe_code)]
mod tuning;

pub use api::*;
pub use buffer::{Index, Layout};
pub use error::{Error, ErrorKind, Result};
pub use launch::{spawn, testing};
pub use reduce::{DataType, Loc, LocValue, ReduceOp};
pub use segment::{MAX_RANKS, Place};
pub use topology::{BlockCyclic, Dimension, Distribution, TileRange};
pub use transport::{Algorithm, Collective, Way};
pub use {bytemuck, half, num_complex};

/// Calls whose element type is a value and whose buffers are raw memory, for bindings to other
/// languages. [`Op::raw_collective`] and its siblings turn them into operations.
pub mod raw {
    pub use crate::buffer::{Buffer, Indices, Span};
    pub use crate::ops::Call;
    pub use crate::progress::{abort_detached, is_in_progress_callback};
    pub use crate::reduce::{Reducer, check_not_in_reduction};
}

/// The protocol and the state machines, for the simulator and for loom. Not a stable interface, and
/// not a safe one: calls keep using their spans for as long as they are queued.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::buffer::{BufferView, LocalCopy};
    pub use crate::ops::message::{Delivery, Mailbox, MessageMemory, Receive, ReceiveTarget, Topic};
    pub use crate::ops::{Flow, MachineFigures, Tuning};
    pub use crate::progress::{
        Backoff, InlineOutcome, OperationId, OperationTable, Started, WaitAction, WaitPolicy, WaitReason,
    };
    pub use crate::reduce::{ReduceScratch, Representation};
    pub use crate::topology::{Hypercube, Neighbours, Pattern, Tree};
    pub use crate::transport::*;
    pub use crate::tuning::RECYCLED_BUFFER_BYTES;

    pub fn get_definition(collective: Collective) -> &'static crate::ops::Definition {
        collective.get_definition()
    }
}
