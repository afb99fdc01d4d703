//! Reduces any number of inputs in the canonical order: a balanced binary tree over their indices.

use std::mem::MaybeUninit;

use super::loops::{Loop, Loops};
use super::reducer::Representation::{self, Element, Partial};
use super::reducer::{Implementation, Reducer};
use super::reentry::run_custom_reduction;
use crate::buffer::Span;

/// Storage for the tree's intermediate results, small enough to stay in the L1 cache.
#[repr(align(64))]
struct StackScratch {
    _bytes: [u8; 16 << 10],
}

/// A multiple of this many elements fills whole cache lines and whole vector blocks.
const CHUNK_ALIGNMENT: usize = 64;

/// Heap storage for elements that are too large for the stack scratch. Allocates on first use.
#[derive(Default)]
pub struct ReduceScratch(Vec<u8>);

impl Reducer {
    /// Reduces `inputs`, in representation `from`, along the balanced tree into `out`, in representation `to`.
    ///
    /// `to == Element` selects the final result: 16-bit floats are rounded, and an average is divided by
    /// `rank_count`. `out` may be identical to an input if both representations have the same size.
    ///
    /// Panics unless there is an input and all spans hold the same whole number of elements.
    #[inline(never)]
    pub fn reduce_inputs(
        &self,
        out: Span,
        inputs: &[Span],
        from: Representation,
        to: Representation,
        rank_count: usize,
        scratch: &mut ReduceScratch,
    ) {
        let count = count_elements(out.len(), self.size(to));
        let input_bytes = count * self.size(from);
        let check_length =
            |input: &Span| assert!(input.len() == input_bytes, "`inputs` and `out` differ in length");
        match inputs {
            [left, right] if !(self.is_average() && to == Element) => {
                check_length(left);
                check_length(right);
                // SAFETY: all three spans hold `count` elements in their representations.
                unsafe { self.combine_two([left.as_ptr(), right.as_ptr()], out.as_ptr(), count, from, to) }
            }
            _ => {
                inputs.iter().for_each(check_length);
                // SAFETY: all spans hold `count` elements in their representations.
                unsafe { self.reduce_chunks(out, inputs, from, to, rank_count, scratch) }
            }
        }
    }

    /// Reduces `input(0)..input(count)` to the final result. `views` is scratch for [`Self::reduce_inputs`].
    #[inline(always)]
    pub(crate) fn reduce_to_final(
        self,
        out: Span,
        count: usize,
        input: impl Fn(usize) -> Span,
        views: &mut Vec<Span>,
        scratch: &mut ReduceScratch,
    ) {
        if let Some(loops) = self.get_loops().filter(|_| count == 2 && !self.is_average()) {
            let (left, right) = (input(0).part(0, out.len()), input(1).part(0, out.len()));
            let combine = loops.two_inputs[Element as usize][Element as usize];
            // SAFETY: all three spans have `out.len()` bytes.
            return unsafe { combine([left.as_ptr(), right.as_ptr()], out.as_ptr(), out.len()) };
        }
        views.clear();
        for index in 0..count {
            views.push(input(index));
        }
        // Pass a copy, so that the reducer can stay in registers on the fast path above.
        { self }.reduce_inputs(out, views, Element, Element, count, scratch);
    }

    /// # Safety
    /// Each pointer must be valid for `count` elements in its representation.
    #[inline(always)]
    unsafe fn combine_two(
        &self,
        inputs: [*const u8; 2],
        out: *mut u8,
        count: usize,
        from: Representation,
        to: Representation,
    ) {
        // SAFETY: the caller guarantees valid pointers, and the contract of `custom` covers a custom loop.
        unsafe {
            match self.implementation {
                Implementation::Builtin(loops) => {
                    loops.two_inputs[from as usize][to as usize](inputs, out, count * self.size(to))
                }
                Implementation::Custom { .. } if count == 0 => {}
                Implementation::Custom { context, combine } => {
                    run_custom_reduction(|| combine(context, inputs[0], inputs[1], out, count))
                }
            }
        }
    }

    #[inline(always)]
    fn get_loops(&self) -> Option<&'static Loops> {
        match self.implementation {
            Implementation::Builtin(loops) => Some(loops),
            Implementation::Custom { .. } => None,
        }
    }

    /// Evaluates the whole tree one chunk at a time (cache blocking), so that each input is read once.
    ///
    /// # Safety
    /// All spans must hold the same number of elements in their representations.
    #[inline(never)]
    unsafe fn reduce_chunks(
        &self,
        out: Span,
        inputs: &[Span],
        from: Representation,
        to: Representation,
        rank_count: usize,
        scratch: &mut ReduceScratch,
    ) {
        assert!(!inputs.is_empty(), "`inputs` is empty");
        let has_valid_divisor = !self.is_average() || (1..=i32::MAX as usize).contains(&rank_count);
        assert!(has_valid_divisor, "average over {rank_count} ranks");
        let count = count_elements(out.len(), self.size(to));
        let loops = self.get_loops();
        let needs_finish = to == Element && (self.is_average() || inputs.len() == 1);
        let finish = loops.and_then(|loops| loops.finish).filter(|_| needs_finish);
        let one_pass = finish.is_none()
            && (inputs.len() <= 2
                || inputs.len() == 4 && loops.is_some_and(|loops| loops.four_inputs.is_some()));

        // Each tree level holds at most two intermediate results, and `finish` also needs the root's.
        let slots = if one_pass { 0 } else { 2 * inputs.len().next_power_of_two().ilog2() as usize + 1 };
        let bytes_per_element = slots * self.size(Partial);
        let mut stack = MaybeUninit::<StackScratch>::uninit();
        let (mut workspace, mut chunk_len) = (stack.as_mut_ptr().cast(), count);
        if count * bytes_per_element > size_of::<StackScratch>() {
            chunk_len = size_of::<StackScratch>() / bytes_per_element;
            if chunk_len >= CHUNK_ALIGNMENT {
                chunk_len -= chunk_len % CHUNK_ALIGNMENT;
            } else if chunk_len == 0 {
                scratch.0.reserve(bytes_per_element);
                (workspace, chunk_len) = (scratch.0.as_mut_ptr(), 1);
            }
        }

        let mut start = 0;
        while start < count {
            let chunk = Chunk { reducer: self, from, start, len: chunk_len.min(count - start) };
            // SAFETY: the chunk is within every span, and `workspace` can hold `slots` partial results of it.
            unsafe {
                let out = out.as_ptr().add(start * self.size(to));
                if let Some(finish) = finish {
                    let [root] = chunk.compute_partials(inputs, inputs.len(), workspace);
                    finish(root, out, chunk.size_in_bytes(to), rank_count);
                } else {
                    chunk.reduce_subtree(inputs, out, to, workspace);
                }
            }
            start += chunk.len;
        }
    }
}

/// The number of elements in `bytes`, without a division for the usual sizes.
#[inline(always)]
fn count_elements(bytes: usize, size: usize) -> usize {
    let has_single_bit = size & size.wrapping_sub(1) == 0;
    let count = if has_single_bit { bytes.wrapping_shr(size.trailing_zeros()) } else { bytes / size };
    assert!(count * size == bytes, "{bytes} bytes is not a multiple of the element size {size}");
    count
}

/// The same element range of every input.
///
/// Its methods require `inputs` and `out` to be valid for that range, and `workspace` to hold two partial
/// results of it per tree level, plus one.
struct Chunk<'a> {
    reducer: &'a Reducer,
    from: Representation,
    start: usize,
    len: usize,
}

impl Chunk<'_> {
    fn size_in_bytes(&self, representation: Representation) -> usize {
        self.len * self.reducer.size(representation)
    }

    fn get_input_pointer(&self, input: Span) -> *const u8 {
        input.as_ptr().wrapping_add(self.start * self.reducer.size(self.from))
    }

    /// The loop that converts an input to a partial result, or `None` if no conversion is needed.
    fn get_widening_loop(&self) -> Option<Loop<1>> {
        self.reducer.get_loops()?.widen.filter(|_| self.from == Element)
    }

    /// Reduces `inputs` into `out`. Each element is written only after all reads of it.
    unsafe fn reduce_subtree(&self, inputs: &[Span], out: *mut u8, to: Representation, workspace: *mut u8) {
        let width = inputs.len().next_power_of_two();
        // The top two levels are fused into one pass if there are four subtrees below them.
        let four_input_loops = self.reducer.get_loops().and_then(|loops| loops.four_inputs.as_ref());
        let four_input_loops = four_input_loops.filter(|_| width >= 4 && inputs.len() > width / 4 * 3);
        let bytes = self.size_in_bytes(to);
        // SAFETY: guaranteed by the caller, and the operands have the representation that is passed.
        unsafe {
            if let [input] = *inputs {
                match self.get_widening_loop() {
                    Some(widen) => widen([self.get_input_pointer(input)], out, bytes),
                    None => std::ptr::copy(self.get_input_pointer(input), out, bytes),
                }
            } else if let Some(four_input_loops) = four_input_loops {
                let (operands, from) = self.prepare_operands(inputs, width / 4, workspace);
                four_input_loops[from as usize][to as usize](operands, out, bytes);
            } else {
                let (operands, from) = self.prepare_operands(inputs, width / 2, workspace);
                self.reducer.combine_two(operands, out, self.len, from, to);
            }
        }
    }

    /// Like `compute_partials`, but does not convert the inputs if `block` is 1.
    #[inline(always)]
    unsafe fn prepare_operands<const K: usize>(
        &self,
        inputs: &[Span],
        block: usize,
        workspace: *mut u8,
    ) -> ([*const u8; K], Representation) {
        if block == 1 {
            return (std::array::from_fn(|index| self.get_input_pointer(inputs[index])), self.from);
        }
        // SAFETY: guaranteed by the caller.
        (unsafe { self.compute_partials(inputs, block, workspace) }, Partial)
    }

    /// The partial results of `K` consecutive groups of `block` inputs. The last group may be shorter.
    unsafe fn compute_partials<const K: usize>(
        &self,
        inputs: &[Span],
        block: usize,
        mut workspace: *mut u8,
    ) -> [*const u8; K] {
        std::array::from_fn(|index| match &inputs[index * block..inputs.len().min((index + 1) * block)] {
            [input] if self.get_widening_loop().is_none() => self.get_input_pointer(*input),
            subtree => {
                let slot = workspace;
                workspace = workspace.wrapping_add(self.size_in_bytes(Partial));
                // SAFETY: the levels that this pass covers have `K` slots reserved.
                unsafe { self.reduce_subtree(subtree, slot, Partial, workspace) };
                slot.cast_const()
            }
        })
    }
}
