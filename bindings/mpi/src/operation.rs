//! An MPI operation on an MPI type, as a shmcoll reducer.

use std::ffi::c_int;

use shmcoll::raw::{Buffer, Call, Reducer, Span};
use shmcoll::{Collective, DataType};

use crate::builtin::Builtin;
use crate::comm_state::CommState;
use crate::datatype::TypeLayout;
use crate::error::{BAD_ARGUMENT, CallError, CallResult, Reason};
use crate::host::{self, Handle};
use crate::layer::Layer;
use crate::typed_buffer::ScratchBuffer;

/// The maximum bytes per `MPI_Reduce_local` call.
const BATCH_BYTES: usize = 32 << 10;

#[derive(Clone, Copy)]
pub struct Operation {
    layer: &'static Layer,
    pub handle: Handle,
    pub layout: TypeLayout,
    element: DataType,
    /// If `None`, the host's `MPI_Reduce_local` is used.
    builtin: Option<Reducer>,
}

impl Operation {
    /// All ranks pass the same type and operation, so each can fall back independently.
    #[inline(always)]
    pub fn new(state: &CommState, datatype: Handle, handle: Handle) -> CallResult<Self> {
        let layer = state.layer;
        let (layout, element, builtin) = match state.builtin_cache.find(layer, datatype, handle)? {
            Some(Builtin { element, size, padded, reducer, .. }) => (
                if padded {
                    TypeLayout::padded_pair(datatype, size)
                } else {
                    TypeLayout::dense(datatype, size)
                },
                element,
                reducer,
            ),
            None => Self::describe_user_elements(layer, datatype, handle)
                .map(|(layout, element)| (layout, element, None))?,
        };
        Ok(Self { layer, handle, layout, element, builtin })
    }

    #[inline(never)]
    fn describe_user_elements(
        layer: &Layer,
        datatype: Handle,
        handle: Handle,
    ) -> CallResult<(TypeLayout, DataType)> {
        if layer.abi.is_null(handle, layer.abi.op_null) {
            return Err(BAD_ARGUMENT);
        }
        let layout = TypeLayout::of(layer, datatype)?;
        let size = u32::try_from(layout.size).ok().filter(|&size| size > 0);
        Ok((layout, DataType::Opaque(size.ok_or(CallError::Fallback(Reason::Operation))?)))
    }

    /// Reduces among the members of `state` on this node.
    #[inline(always)]
    pub fn run(
        self,
        state: &CommState,
        collective: Collective,
        send: Buffer,
        receive: Buffer,
        root: usize,
    ) -> CallResult {
        let element = self.element;
        // SAFETY: `self` outlives the call, and only its own thread advances a blocking call.
        let host_reducer = || unsafe { Reducer::custom(element, std::ptr::from_ref(&self).cast(), combine) };
        let reducer = self.builtin.unwrap_or_else(host_reducer);
        // SAFETY: as above, and the spans are valid by the contract of `Span::new`.
        unsafe { state.run(Call { collective, element, send, receive, root, reducer: Some(reducer) }) }
    }

    /// The host's functions need aligned elements in the type's own layout, and overwrite their right operand.
    fn combine(&self, [left, right, out]: [Span; 3]) -> CallResult {
        let (layer, layout) = (self.layer, self.layout);
        let batch = (BATCH_BYTES / layout.size.max(layout.extent.unsigned_abs())).max(1) * layout.size;
        (0..out.len()).step_by(batch).try_for_each(|start| {
            let len = batch.min(out.len() - start);
            let count = len / layout.size;
            let ((_left, first), (_right, second)) =
                (ScratchBuffer::for_elements(layout, count)?, ScratchBuffer::for_elements(layout, count)?);
            first.unpack(layer, left.part(start, len))?;
            second.unpack(layer, right.part(start, len))?;
            // SAFETY: both have `count` elements of this type.
            unsafe {
                host::reduce_local(
                    first.base_address(),
                    second.base_address(),
                    count as c_int,
                    layout.handle,
                    self.handle,
                )?
            };
            second.pack(layer, out.part(start, len))
        })
    }
}

unsafe fn combine(context: *const (), left: *const u8, right: *const u8, out: *mut u8, count: usize) {
    // SAFETY: `Operation::run` made the context, and the reducer is given `count` elements at each pointer.
    let (operation, spans) = unsafe {
        let operation = &*context.cast::<Operation>();
        (
            operation,
            [left.cast_mut(), right.cast_mut(), out]
                .map(|address| Span::new(address, count * operation.layout.size)),
        )
    };
    if let Err(error) = operation.combine(spans) {
        // Unwinding fails the communicator, so that no peer accepts the incomplete result.
        std::panic::resume_unwind(Box::new(shmcoll::Error::from(error).to_string()));
    }
}
