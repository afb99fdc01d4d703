//! A step that reduces its operands without copying them, one chunk at a time.
//!
//! Each operand stands for an aligned block of ranks, which is a subtree of the one order of reduction. So every
//! schedule gives the same bits.

use std::ops::Range;

use crate::Result;
use crate::buffer::{BufferView, ScratchBuffer, Span};
use crate::reduce::Representation::{self, Element, Partial};
use crate::reduce::{ReduceScratch, Reducer};
use crate::transport::{
    CallContext, CellIndex, Incoming, Memory, Outgoing, PrivateWork, QUANTUM, SendPolicy,
};

/// The length of each intermediate result, where operands stand for blocks of different sizes.
const TEMPORARY_BYTES: usize = 4 << 10;
/// One for each level of the tree over the most ranks, and one for its leaves.
const TEMPORARY_COUNT: usize = crate::segment::MAX_RANKS.ilog2() as usize + 2;

/// One input of a reduction: this rank's own, or a peer's transfer.
pub struct Operand {
    /// The first rank of the block whose reduction it holds.
    first_rank: usize,
    representation: Representation,
    source: Source,
}

enum Source {
    Local(Span),
    Awaited(usize, CellIndex),
    Arriving(Incoming),
}

impl Operand {
    /// The input of `rank`, the caller.
    pub fn local(rank: usize, input: Span) -> Self {
        Self::local_block(rank, input, Element)
    }

    /// The caller's `partial` result for the block of ranks that starts at `first_rank`.
    pub fn local_block(first_rank: usize, partial: Span, representation: Representation) -> Self {
        Self { first_rank, representation, source: Source::Local(partial) }
    }

    /// The transfer in `cell` of `sender`, which stands for the block of ranks that starts at `first_rank`.
    pub fn remote(sender: usize, cell: CellIndex, first_rank: usize, representation: Representation) -> Self {
        Self { first_rank, representation, source: Source::Awaited(sender, cell) }
    }

    pub(super) fn get_sender(&self) -> Option<usize> {
        if let Source::Awaited(sender, _) = self.source { Some(sender) } else { None }
    }
}

/// Where the result of a reduction goes.
pub enum Output {
    Local(Span),
    /// A local result that is reduced further.
    Partial(Span),
    /// A local result that may get non-temporal stores, since it is not read again soon.
    Uncached(Span),
    /// A transfer to other ranks.
    Stream(CellIndex, SendPolicy, Representation),
}

pub struct Reduction {
    pub reducer: Reducer,
    pub element_count: usize,
    /// The divisor of an average.
    pub rank_count: usize,
    /// Its operands among those of the schedule, in rank order.
    pub operands: Range<usize>,
    pub output: Output,
}

/// Working memory of reductions, which is reused so that calls do not allocate.
#[derive(Default)]
pub struct ReductionScratch {
    /// The current chunk of each operand.
    pub views: Vec<Span>,
    pub kernel: ReduceScratch,
    /// A chunk of the result that is then copied with other store instructions.
    chunk: ScratchBuffer,
    temporaries: ScratchBuffer,
}

impl ReductionScratch {
    /// Reserves capacity for `rank_count` operands and, if `has_long_calls`, for whole chunks.
    pub fn with_capacity(rank_count: usize, has_long_calls: bool) -> Self {
        let reserve = |len| ScratchBuffer::with_capacity(if has_long_calls { len } else { 0 });
        let (chunk, temporaries) = (reserve(QUANTUM), reserve(TEMPORARY_COUNT * TEMPORARY_BYTES));
        let views = Vec::with_capacity(2 * rank_count + TEMPORARY_COUNT);
        Self { views, kernel: ReduceScratch::default(), chunk, temporaries }
    }

    /// A private span for one chunk of a result.
    pub fn get_chunk(&mut self, len: usize) -> Span {
        self.chunk.get_span(len)
    }
}

impl Reduction {
    pub fn get_output_representation(&self) -> Representation {
        match self.output {
            Output::Stream(.., representation) => representation,
            Output::Partial(_) => Partial,
            Output::Local(_) | Output::Uncached(_) => Element,
        }
    }

    /// Reduces the next chunk of `elements`, if every operand has it and `stream` has room. Returns its length.
    pub fn reduce_chunk(
        &self,
        call: &mut CallContext<impl Memory>,
        operands: &mut [Operand],
        elements: Range<usize>,
        stream: Option<&mut Outgoing>,
        scratch: &mut ReductionScratch,
    ) -> Result<Option<usize>> {
        let (memory, output_size) = (call.memory, self.reducer.size(self.get_output_representation()));
        // A stream's readers wait for its first chunk, so that is shorter.
        let room = stream.as_ref().map_or(usize::MAX, |stream| stream.find_free_range(memory).1);
        let chunk_bytes = (QUANTUM >> u8::from(stream.is_some())).max(output_size).min(room);
        let mut count = elements.len().min(chunk_bytes / output_size);
        for operand in &mut *operands {
            let size = self.reducer.size(operand.representation);
            if let Source::Awaited(sender, cell) = operand.source {
                let Some(incoming) = call.poll_transfer(sender, cell, self.element_count * size)? else {
                    return Ok(None);
                };
                operand.source = Source::Arriving(incoming);
            }
            if let Source::Arriving(incoming) = &mut operand.source {
                count = count.min(incoming.poll_available_bytes(memory, size) / size);
            }
        }
        if count == 0 && self.element_count > 0 {
            return Ok(None);
        }
        scratch.views.clear();
        for operand in &*operands {
            let size = self.reducer.size(operand.representation);
            scratch.views.push(match &operand.source {
                Source::Local(input) => input.part(elements.start * size, count * size),
                Source::Arriving(incoming) => incoming.get_next_span(call, count * size)?,
                Source::Awaited(..) => unreachable!("every operand has arrived"),
            });
        }
        memory.record_work(PrivateWork::Reduce(scratch.views.iter().map(|view| view.len()).sum()));
        let (offset, len) = (elements.start * output_size, count * output_size);
        match (&self.output, stream) {
            (&Output::Uncached(result), _) if BufferView::from(result).is_non_temporal() => {
                BufferView::from(result)
                    .write(offset, self.evaluate(scratch.get_chunk(len), operands, scratch))
            }
            (Output::Local(result) | Output::Partial(result) | Output::Uncached(result), _) => {
                _ = self.evaluate(result.part(offset, len), operands, scratch)
            }
            (_, Some(stream)) => stream.write(call, self.evaluate(scratch.get_chunk(len), operands, scratch)),
            (_, None) => unreachable!("a stream is opened before its first chunk"),
        }
        for operand in operands {
            if let Source::Arriving(incoming) = &mut operand.source {
                incoming.consume(call, count * self.reducer.size(operand.representation))?;
            }
        }
        call.made_progress = true;
        Ok(Some(count))
    }

    /// Reduces `scratch.views`, the chunks of `operands`, into `out`, and returns that.
    fn evaluate(&self, out: Span, operands: &[Operand], scratch: &mut ReductionScratch) -> Span {
        let to = self.get_output_representation();
        let (output_size, partial_size) = (self.reducer.size(to), self.reducer.size(Partial));
        let total = out.len() / output_size;
        // Operands of one size need no temporaries, and so no blocking.
        let is_uniform = are_uniform(operands);
        let block_len = if is_uniform { total.max(1) } else { (TEMPORARY_BYTES / partial_size).max(1) };
        for start in (0..total).step_by(block_len) {
            let elements = start..total.min(start + block_len);
            let temporary_bytes =
                if is_uniform { 0 } else { TEMPORARY_COUNT * elements.len() * partial_size };
            let temporaries = scratch.temporaries.get_span(temporary_bytes);
            let out = out.part(start * output_size, elements.len() * output_size);
            self.evaluate_subtree(operands, 0, &elements, (out, to), temporaries, scratch);
        }
        out
    }

    /// Reduces `elements` of `operands`, whose chunks start at `first_view` in `scratch.views`, into `out`.
    fn evaluate_subtree(
        &self,
        operands: &[Operand],
        first_view: usize,
        elements: &Range<usize>,
        (out, to): (Span, Representation),
        mut temporaries: Span,
        scratch: &mut ReductionScratch,
    ) {
        let (view_count, mut from) = (scratch.views.len(), operands[0].representation);
        let slice = |view: Span, size| view.part(elements.start * size, elements.len() * size);
        if are_uniform(operands) {
            for index in first_view..first_view + operands.len() {
                scratch.views.push(slice(scratch.views[index], self.reducer.size(from)));
            }
        } else {
            from = Partial;
            let len = elements.len() * self.reducer.size(from);
            let middle = (1..operands.len()).max_by_key(|&index| operands[index].first_rank.trailing_zeros());
            let (left, right) = operands.split_at(middle.expect("one operand is uniform"));
            for (half, first_view) in [(left, first_view), (right, first_view + left.len())] {
                let mut view = temporaries.part(0, len);
                if let [Operand { representation: Partial, .. }] = half {
                    view = slice(scratch.views[first_view], self.reducer.size(from));
                } else {
                    self.evaluate_subtree(half, first_view, elements, (view, from), temporaries, scratch);
                    temporaries = temporaries.part(len, temporaries.len() - len);
                }
                scratch.views.push(view);
            }
        }
        let ReductionScratch { views, kernel, .. } = scratch;
        self.reducer.reduce_inputs(out, &views[view_count..], from, to, self.rank_count, kernel);
        views.truncate(view_count);
    }
}

/// Whether `operands` are the leaves of one balanced tree: of one representation, and evenly spaced.
fn are_uniform(operands: &[Operand]) -> bool {
    let get_stride = |pair: &[Operand]| pair[1].first_rank - pair[0].first_rank;
    let is_alike = |pair: &[Operand]| pair[0].representation == pair[1].representation;
    operands.windows(2).all(|pair| is_alike(pair) && get_stride(pair) == get_stride(operands))
}
