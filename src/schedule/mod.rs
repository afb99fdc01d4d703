//! An algorithm as data: one rank's sends, receives and reductions for one call, pipelined by chunks.
//!
//! Each step involves a few ranks and a slice of a buffer. All steps advance together, each as far as its peers
//! and the steps that it follows allow. The call is posted once, and has one sequence number however many steps it has.

mod envelope;
mod executor;
mod reduction;
mod step;

pub use envelope::{ENVELOPE_BYTES, Envelopes, fits_envelope, pack_envelope};
pub use executor::{Schedule, SchedulePolicy};
pub use reduction::{Operand, Output, ReductionScratch};
