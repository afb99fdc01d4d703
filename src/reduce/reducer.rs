//! A reduction operation bound to an element type.

use bytemuck::Pod;

use super::format::Plain;
use super::loops::{self, Loops};
use super::op::{CUSTOM_CODE, NAMES, ReduceOp};
use super::{DataType, elementwise};
use crate::{Error, Result};

/// The representation of values at a stage of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Representation {
    /// As in the caller's buffers: an input, or the final result.
    Element,
    /// As in partial results: `f32` for f16 and bf16, a wider integer for an integer average, and otherwise
    /// the same as `Element`.
    Partial,
}

/// Sets `out[i] = left[i] op right[i]` for `count` elements.
type CustomLoop =
    unsafe fn(context: *const (), left: *const u8, right: *const u8, out: *mut u8, count: usize);

#[derive(Clone, Copy)]
pub(super) enum Implementation {
    Builtin(&'static Loops),
    Custom { context: *const (), combine: CustomLoop },
}

/// A reduction operation on one element type. [`Self::reduce_inputs`] applies it to spans.
#[derive(Clone, Copy)]
pub struct Reducer {
    pub(super) implementation: Implementation,
    /// Element sizes in bytes, indexed by `Representation`.
    sizes: [u32; 2],
    /// A whole word, so that a reducer is copied in whole words.
    code: u64,
}

const _: () = assert!(size_of::<Reducer>() <= 32);

// SAFETY: the only pointer is a custom context, which the contract of `custom` makes valid on every thread.
unsafe impl Send for Reducer {}

impl Reducer {
    /// Returns an error if `op` is not defined for `element`, such as bitwise and for floats.
    #[inline(always)]
    pub fn builtin(element: DataType, op: ReduceOp) -> Result<Self> {
        let Some(loops) = loops::find_loops(element, op) else { return Err(undefined_op_error(element, op)) };
        let size = element.size() as u32;
        let sizes = [size, loops.partial_size.unwrap_or(size)];
        Ok(Self { implementation: Implementation::Builtin(loops), sizes, code: op.code().into() })
    }

    /// An operation whose `combine` sets `out[i] = left[i] op right[i]` for `count` elements.
    ///
    /// # Safety
    /// While the reducer or a copy is in use, on any thread, `combine` must be sound to call with `context`
    /// and pointers to `count` elements each. They may be unaligned, and `out` may equal `left` or `right`.
    #[inline]
    pub unsafe fn custom(element: DataType, context: *const (), combine: CustomLoop) -> Self {
        let sizes = [element.size() as u32; 2];
        Self { implementation: Implementation::Custom { context, combine }, sizes, code: CUSTOM_CODE.into() }
    }

    /// An operation that calls `f(left, right)` for each element.
    ///
    /// # Safety
    /// `f` must stay valid for as long as the reducer or a copy is used.
    #[inline]
    pub unsafe fn closure<T: Pod, F: Fn(T, T) -> T + Sync>(f: *const F) -> Self {
        // SAFETY: the loop casts its context to an `F`, which is `Sync` and outlives the reducer.
        unsafe { Self::custom(DataType::of::<T>(), f.cast(), closure_loop::<T, F>) }
    }

    /// Identifies the operation in call signatures: 1 to 15. All custom operations share one code.
    #[inline]
    pub fn code(&self) -> u8 {
        self.code as u8
    }

    /// The name of the operation with this [`code`](Self::code).
    pub fn name_of(code: u8) -> &'static str {
        NAMES.get(usize::from(code).wrapping_sub(1)).unwrap_or(&"an unknown operation")
    }

    /// The size in bytes of one element in `representation`.
    #[inline]
    pub fn size(&self, representation: Representation) -> usize {
        self.sizes[representation as usize] as usize
    }

    #[inline]
    pub(super) fn is_average(&self) -> bool {
        self.code() == ReduceOp::Average.code()
    }
}

#[cold]
fn undefined_op_error(element: DataType, op: ReduceOp) -> Error {
    Error::invalid(format!("{op} is not defined for {element}"))
}

unsafe fn closure_loop<T: Pod, F: Fn(T, T) -> T>(
    context: *const (),
    left: *const u8,
    right: *const u8,
    out: *mut u8,
    count: usize,
) {
    // SAFETY: `Reducer::closure` made the context from a live `F`, and `reduce_inputs` checked the lengths.
    unsafe {
        let f = &*context.cast::<F>();
        let operation = move |[left, right]: [T; 2]| f(left, right);
        elementwise::map_simd::<T, Plain, Plain, _, 2>([left, right], out, count * size_of::<T>(), operation);
    }
}
