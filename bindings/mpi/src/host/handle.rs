//! MPI handles, in a representation common to all hosts.

/// An MPI handle: an `int` in the MPICH family and a pointer in Open MPI.
///
/// Either takes one register or one stack slot, so one signature serves both. The upper half of an
/// `int` that comes from C is undefined: compare only what [`Abi::key`](super::Abi::key) returns.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Handle(pub usize);

const _: () = assert!(cfg!(target_endian = "little"), "an int handle must be the first half of a word");

/// Hashes a handle of either family to an index below `slots`.
#[inline]
pub fn hash_to_slot(key: usize, slots: usize) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) % slots
}
