//! The C interface. `include/shmcoll.h` is generated from this crate, doc comments included.
//!
//! All `unsafe` functions, and all types that only C can construct, share one contract: a non-null pointer is
//! valid for the type, length and lifetime that the header documents.
#![allow(clippy::missing_safety_doc, clippy::too_many_arguments)]

mod buffers;
mod collectives;
mod comm;
mod elements;
mod errors;
mod heap;
mod messages;
mod neighbours;
mod requests;
mod topology;
