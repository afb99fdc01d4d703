//! The validated arguments of a reduction, for its one-level and two-level forms.

use shmcoll::Collective;
use shmcoll::raw::Buffer;

use crate::comm_state::CommState;
use crate::error::CallResult;
use crate::operation::Operation;
use crate::typed_buffer::{Access, TypedBuffer, whole_or_in_place, with_packed_buffers};

/// One rank's validated reduction arguments.
pub struct ReductionArgs {
    pub operation: Operation,
    pub send: TypedBuffer,
    pub receive: TypedBuffer,
    pub in_place: bool,
}

impl ReductionArgs {
    #[inline(always)]
    pub fn run(self, state: &CommState, collective: Collective, root: usize) -> CallResult {
        let Self { operation, send, receive, in_place } = self;
        with_packed_buffers(state.layer, send, receive, Access::for_receive(in_place), |from, to| {
            operation.run(state, collective, whole_or_in_place(from, in_place), Buffer::whole(to), root)
        })
    }
}
