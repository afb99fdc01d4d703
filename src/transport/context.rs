//! The context of one progress step, and the validation of offsets that peers publish.

use super::{GroupInfo, SharedMemory};
use crate::{Error, ErrorKind, Result};

/// The memory, the group and a progress flag.
pub struct StepContext<'a, M> {
    /// This rank's view of the job.
    pub memory: &'a M,
    /// The group that the step belongs to.
    pub group: &'a GroupInfo,
    /// Set by every action that a peer may be waiting for, and by every copy.
    pub made_progress: bool,
}

impl<'a, M: SharedMemory> StepContext<'a, M> {
    /// A context with `made_progress` unset.
    #[inline(always)]
    pub fn new(memory: &'a M, group: &'a GroupInfo) -> Self {
        Self { memory, group, made_progress: false }
    }

    /// A copy with `made_progress` unset. Passing it to a function that is not inlined lets `self` stay in registers.
    #[inline(always)]
    pub fn renew(&self) -> Self {
        Self::new(self.memory, self.group)
    }

    /// Checks that `len` bytes at an `offset` from `sender` are allocated and aligned, and maps them.
    #[inline(always)]
    pub fn validate_and_map(&self, sender: usize, offset: u64, len: usize, align: usize) -> Result<usize> {
        let offset = offset as usize;
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= self.memory.get_extent());
        let is_valid = is_inside && offset.is_multiple_of(align) && self.memory.map(offset, len)?;
        if is_valid { Ok(offset) } else { Err(make_corruption_error(sender)) }
    }
}

/// The error for an invalid value in the shared memory of `sender`.
#[cold]
pub fn make_corruption_error(sender: usize) -> Error {
    let message = format!(
        "the shared memory of rank {sender} holds an invalid offset or length; something overwrote it"
    );
    Error::naming(ErrorKind::Corrupt, [sender], message)
}
