//! The types that operations accept as buffers and as reduction operators.
//!
//! The traits are sealed because the library keeps pointers to the elements while their owner moves. No
//! implementor relocates its elements until it is dropped or mutably borrowed. Owned containers with
//! arbitrary allocators are excluded: a detached request may drop its buffers on any thread.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use super::{SharedAllocator, SharedBuffer, SharedView};
use crate::Result;
use crate::buffer::{Buffer, Index, Indices, Layout, Span};
use crate::reduce::{DataType, ReduceOp, Reducer};

pub(super) mod sealed {
    use super::*;

    pub trait Input<T> {
        fn elements(&self) -> &[T];
    }

    pub trait Output<T> {
        fn elements_mut(&mut self) -> &mut [T];
    }

    pub trait Source<T> {
        fn source(&self) -> Buffer;
    }

    pub trait Sink<T> {
        fn sink(&mut self) -> Buffer;
    }

    /// The owner of the closure that a reducer points to. It must outlive the reducer.
    pub type ReducerOwner = Option<Arc<dyn Send + Sync>>;

    pub trait Reduction<T> {
        fn reducer(self) -> (Result<Reducer>, ReducerOwner);
    }
}

/// A readable buffer: a reference to a slice, array or vector, or an owned `Vec`, `Arc<[T]>`,
/// [`SharedBuffer`] or [`SharedView`], or an owned `Vec` or boxed slice with a [`SharedAllocator`].
pub trait Input<T>: sealed::Input<T> {}
/// A writable buffer: a mutable reference to a slice, array or vector, or an owned `Vec` or [`SharedBuffer`],
/// or an owned `Vec` or boxed slice with a [`SharedAllocator`].
pub trait Output<T>: sealed::Output<T> {}
/// A send buffer: an [`Input`], optionally wrapped in [`Counted`] or [`LaidOut`], or [`InPlace`].
pub trait Source<T>: sealed::Source<T> {}
/// A receive buffer: an [`Output`], optionally wrapped in [`Counted`] or [`LaidOut`], or [`InPlace`].
pub trait Sink<T>: sealed::Sink<T> {}
/// A reduction operator: a [`ReduceOp`], or a reference or `Arc` to a closure `Fn(T, T) -> T`.
///
/// The closure's left argument comes from the lower ranks, so it need not be commutative. It runs under the
/// communicator's lock, so any call that it makes on a communicator or a request fails.
pub trait Reduction<'a, T>: sealed::Reduction<T> + 'a {}

impl<T, B: sealed::Input<T>> Input<T> for B {}
impl<T, B: sealed::Output<T>> Output<T> for B {}
impl<T, B: sealed::Source<T>> Source<T> for B {}
impl<T, B: sealed::Sink<T>> Sink<T> for B {}
impl<'a, T, R: sealed::Reduction<T> + 'a> Reduction<'a, T> for R {}

/// The bytes of `elements`, for an operation that keeps their owner alive until it completes.
#[inline]
fn make_span<T: Pod>(elements: NonNull<[T]>) -> Span {
    // SAFETY: `Op` and `Request` keep the owner alive and inaccessible to the user while the span is in use,
    // and only spans derived from a mutable reference are written.
    unsafe { Span::new(elements.as_ptr().cast(), elements.len() * size_of::<T>()) }
}

#[inline]
pub(super) fn make_read_span<T: Pod>(input: &impl sealed::Input<T>) -> Span {
    make_span(input.elements().into())
}

#[inline]
pub(super) fn make_write_span<T: Pod>(output: &mut impl sealed::Output<T>) -> Span {
    make_span(output.elements_mut().into())
}

pub(super) fn make_indices<I: Index>(input: &impl sealed::Input<I>) -> Indices {
    // SAFETY: as for `make_span`.
    unsafe { Indices::new(input.elements()) }
}

macro_rules! impl_input {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<$($generics)*> sealed::Input<T> for $type {
            #[inline]
            fn elements(&self) -> &[T] {
                (**self).as_ref()
            }
        }

        impl<$($generics)*> sealed::Source<T> for $type where T: Pod {
            #[inline]
            fn source(&self) -> Buffer {
                Buffer::whole(make_read_span(self))
            }
        }
    )*};
}
impl_input! {
    [T, B: AsRef<[T]> + ?Sized] &B;
    [T, B: AsRef<[T]> + ?Sized] &mut B;
    [T] Vec<T>;
    [T] Vec<T, SharedAllocator>;
    [T] Box<[T], SharedAllocator>;
    [T] Arc<[T]>;
    [T: Pod] SharedBuffer<T>;
    [T: Pod] SharedView<T>;
}

macro_rules! impl_output {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<$($generics)*> sealed::Output<T> for $type {
            #[inline]
            fn elements_mut(&mut self) -> &mut [T] {
                (**self).as_mut()
            }
        }

        impl<$($generics)*> sealed::Sink<T> for $type where T: Pod {
            #[inline]
            fn sink(&mut self) -> Buffer {
                Buffer::whole(make_write_span(self))
            }
        }
    )*};
}
impl_output! {
    [T, B: AsMut<[T]> + ?Sized] &mut B;
    [T] Vec<T>;
    [T] Vec<T, SharedAllocator>;
    [T] Box<[T], SharedAllocator>;
    [T: Pod] SharedBuffer<T>;
}

/// Passed instead of the send or the receive buffer to use the other buffer for both, like `MPI_IN_PLACE`.
#[derive(Clone, Copy, Debug)]
pub struct InPlace;

impl<T> sealed::Source<T> for InPlace {
    #[inline]
    fn source(&self) -> Buffer {
        Buffer::IN_PLACE
    }
}

impl<T> sealed::Sink<T> for InPlace {
    #[inline]
    fn sink(&mut self) -> Buffer {
        Buffer::IN_PLACE
    }
}

/// A buffer with a count and a displacement for each rank, both in elements. It is used by `gatherv`,
/// `scatterv`, `allgatherv` and `alltoallv`, and with one entry per neighbour by the `neighbour_` v forms.
#[derive(Debug)]
pub struct Counted<B, C, I> {
    /// The buffer that holds all blocks.
    pub buffer: B,
    /// The number of elements in each rank's block.
    pub counts: C,
    /// The index in `buffer` at which each rank's block starts.
    pub displacements: C,
    index: PhantomData<I>,
}

impl<B, C: Input<I>, I: Index> Counted<B, C, I> {
    /// Wraps `buffer`. `counts` and `displacements` hold `i32`, `i64` or `usize`, and are not copied.
    pub fn new(buffer: B, counts: C, displacements: C) -> Self {
        Self { buffer, counts, displacements, index: PhantomData }
    }
}

impl<T: Pod, B: Input<T>, C: Input<I>, I: Index> sealed::Source<T> for Counted<B, C, I> {
    fn source(&self) -> Buffer {
        Buffer::counted(
            make_read_span(&self.buffer),
            make_indices(&self.counts),
            make_indices(&self.displacements),
        )
    }
}

impl<T: Pod, B: Output<T>, C: Input<I>, I: Index> sealed::Sink<T> for Counted<B, C, I> {
    fn sink(&mut self) -> Buffer {
        Buffer::counted(
            make_write_span(&mut self.buffer),
            make_indices(&self.counts),
            make_indices(&self.displacements),
        )
    }
}

/// A buffer with one [`Layout`] per rank for `alltoallw`, one per neighbour for `neighbour_alltoallw`, or a single
/// one for a message.
#[derive(Debug)]
pub struct LaidOut<B, L> {
    /// The buffer that holds all blocks.
    pub buffer: B,
    /// The layout of each block in `buffer`.
    pub layouts: L,
}

impl<B, L: Input<Layout>> LaidOut<B, L> {
    /// Wraps `buffer`. `layouts` is not copied.
    pub fn new(buffer: B, layouts: L) -> Self {
        Self { buffer, layouts }
    }
}

impl<T: Pod, B: Input<T>, L: Input<Layout>> sealed::Source<T> for LaidOut<B, L> {
    fn source(&self) -> Buffer {
        // SAFETY: as for `make_span`.
        unsafe { Buffer::laid_out(make_read_span(&self.buffer), self.layouts.elements()) }
    }
}

impl<T: Pod, B: Output<T>, L: Input<Layout>> sealed::Sink<T> for LaidOut<B, L> {
    fn sink(&mut self) -> Buffer {
        // SAFETY: as for `make_span`.
        unsafe { Buffer::laid_out(make_write_span(&mut self.buffer), self.layouts.elements()) }
    }
}

impl<T: Pod> sealed::Reduction<T> for ReduceOp {
    #[inline]
    fn reducer(self) -> (Result<Reducer>, sealed::ReducerOwner) {
        (Reducer::builtin(DataType::of::<T>(), self), None)
    }
}

impl<T: Pod, F: Fn(T, T) -> T + Sync> sealed::Reduction<T> for &F {
    #[inline]
    fn reducer(self) -> (Result<Reducer>, sealed::ReducerOwner) {
        // SAFETY: the `Op` that holds the reducer carries the lifetime of this reference.
        (Ok(unsafe { Reducer::closure::<T, F>(self) }), None)
    }
}

impl<T: Pod, F: Fn(T, T) -> T + Send + Sync + 'static> sealed::Reduction<T> for Arc<F> {
    fn reducer(self) -> (Result<Reducer>, sealed::ReducerOwner) {
        // SAFETY: the `Op` that holds the reducer keeps this `Arc`.
        (Ok(unsafe { Reducer::closure::<T, F>(Arc::as_ptr(&self)) }), Some(self))
    }
}
