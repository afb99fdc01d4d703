//! An `LD_PRELOAD` library for MPI programs. It runs the blocking collectives through shmcoll and forwards all
//! other calls to the program's MPI library, the *host*. See `docs/mpi.md`.
//!
//! Invariant: all ranks of a call take the same path. A call therefore falls back to the host only on a
//! condition that every rank observes, or on an argument that the host will reject.

mod big_count;
mod blocks;
mod builtin;
mod collective_id;
mod comm_state;
mod data_movement;
mod datatype;
mod entry;
mod error;
mod handshake;
mod heap;
mod hierarchy;
mod host;
mod layer;
mod operation;
mod predefined;
mod progress;
mod reduction_args;
mod reductions;
mod registry;
mod report;
mod settings;
mod setup;
mod two_level;
mod typed_buffer;
