//! The call that is timed, with its buffers.
//!
//! The calls that the MPI baseline also times use the typed methods, as an application would. All other
//! variants use [`crate::raw`], which avoids an instantiation per call mode, type and kind of buffer, and
//! lets the persistent requests of all roots share the buffers.

use std::ops::Range;

use super::arguments::{Arguments, CallMode};
use super::data::{Buffer, Element};
use super::ops::{Case, Op};
use crate::raw::{self, Call, Indices, Reducer, Span};
use crate::{Communicator, DataType, Layout, Persistent, ReduceOp::Sum, Result};

/// Allocates the buffers of `case`, prepares its calls, and passes them to `measure`.
pub fn with_workload<T: Element, R>(
    comm: &mut Communicator,
    case @ Case { op, count, rank, size }: Case,
    arguments: &Arguments,
    measure: impl FnOnce(&mut Workload<T>) -> Result<R>,
) -> Result<R> {
    let offset = arguments.misalign / size_of::<T>();
    let in_place = arguments.in_place && !matches!(op, Op::Barrier | Op::Bcast | Op::Pingpong);
    let mut input = Buffer::<T>::new(comm, arguments.buffers, offset + case.input_len(rank))?;
    let output_len = case.output_len(rank).max(if in_place { case.input_len(rank) } else { count });
    let mut output = Buffer::<T>::new(comm, arguments.buffers, offset + output_len)?;
    let blocks = Blocks {
        counts: vec![count; size],
        displacements: (0..size).map(|rank| rank * count).collect(),
        layouts: (0..size).map(|rank| Layout::contiguous(rank * count, count)).collect(),
    };
    let (input, output) = (&mut input.elements()[offset..], &mut output.elements()[offset..]);
    let mut workload = Workload { comm, case, input, output, in_place, calls: Calls::Typed };

    let Arguments { form, closure, .. } = *arguments;
    if in_place || closure || form != CallMode::Blocking || !op.is_in_mpi_baseline() {
        let reducer = if closure {
            // SAFETY: a reference to a function item is static.
            unsafe { Reducer::closure::<T, _>(const { &T::add }) }
        } else {
            Reducer::builtin(DataType::of::<T>(), Sum)?
        };
        let steps: Vec<_> = (0..size).map(|root| workload.build_steps(root, &blocks, reducer)).collect();
        let persistent = |step: &Step| Ok(workload.comm.persistent(step.operation())?);
        workload.calls = match form {
            CallMode::Blocking => Calls::Blocking(steps),
            CallMode::Nonblocking => Calls::Nonblocking(steps),
            CallMode::Persistent => Calls::Persistent(
                steps.iter().map(|steps| steps.iter().map(persistent).collect()).collect::<Result<_>>()?,
            ),
        };
    }
    measure(&mut workload)
}

/// Equal contiguous blocks for the v and w variants.
struct Blocks {
    counts: Vec<usize>,
    displacements: Vec<usize>,
    layouts: Vec<Layout>,
}

/// The steps of one call, indexed by root.
enum Calls {
    Typed,
    Blocking(Vec<Vec<Step>>),
    Nonblocking(Vec<Vec<Step>>),
    Persistent(Vec<Vec<Persistent<'static, [raw::Buffer; 2]>>>),
}

enum Step {
    Collective(Call),
    Send(raw::Buffer, DataType, usize),
    Receive(raw::Buffer, DataType, usize),
}

impl Step {
    #[inline]
    fn operation(&self) -> crate::Op<'static, [raw::Buffer; 2]> {
        // SAFETY: the buffers and blocks outlive the workload that holds this step, and `Workload::call`
        // borrows the workload until the operation has finished.
        unsafe {
            match *self {
                Self::Collective(call) => crate::Op::raw_collective(call),
                Self::Send(data, element, to) => crate::Op::raw_send(data, element, to, 0),
                Self::Receive(into, element, from) => crate::Op::raw_receive(into, element, Some(from), 0),
            }
        }
    }
}

pub struct Workload<'a, T> {
    pub comm: &'a mut Communicator,
    pub case: Case,
    input: &'a mut [T],
    output: &'a mut [T],
    in_place: bool,
    calls: Calls,
}

impl<T: Element> Workload<'_, T> {
    fn local_block_range(&self) -> Range<usize> {
        self.case.rank * self.case.count..(self.case.rank + 1) * self.case.count
    }

    /// The buffer that holds this rank's input.
    #[inline]
    pub fn input(&mut self) -> &mut [T] {
        let local_block = self.local_block_range();
        match (self.in_place, self.case.op) {
            (false, _) | (_, Op::Scatter | Op::Scatterv) => self.input,
            (_, Op::Gather | Op::Gatherv | Op::Allgather | Op::Allgatherv) => &mut self.output[local_block],
            _ => self.output,
        }
    }

    /// The buffer that holds this rank's result.
    #[inline]
    pub fn output(&self, root: usize) -> &[T] {
        let is_in_input =
            self.in_place && matches!(self.case.op, Op::Scatter | Op::Scatterv) && self.case.rank == root;
        if is_in_input {
            &self.input[self.local_block_range()]
        } else {
            &self.output[..self.case.output_len(root)]
        }
    }

    #[inline]
    pub fn call(&mut self, root: usize) -> Result<()> {
        match &mut self.calls {
            Calls::Typed => self.call_typed(root),
            calls => calls.execute(self.comm, root),
        }
    }

    #[inline(never)]
    fn call_typed(&mut self, root: usize) -> Result<()> {
        let Self { comm, case: Case { op, count, rank, size }, input, output, .. } = self;
        let (count, total_count, is_root) = (*count, *count * *size, *rank == root);
        match op {
            Op::Bcast => {
                comm.broadcast(if is_root { &mut input[..count] } else { &mut output[..count] }, root)
            }
            Op::Reduce => comm.reduce(&input[..count], &mut output[..count], Sum, root),
            Op::Allreduce => comm.allreduce(&input[..count], &mut output[..count], Sum),
            Op::Gather => comm.gather(&input[..count], &mut output[..total_count], root),
            Op::Scatter => comm.scatter(&input[..total_count], &mut output[..count], root),
            Op::Allgather => comm.allgather(&input[..count], &mut output[..total_count]),
            Op::Alltoall => comm.alltoall(&input[..total_count], &mut output[..total_count]),
            Op::ReduceScatter => comm.reduce_scatter(&input[..total_count], &mut output[..count], Sum),
            Op::Barrier => comm.barrier(),
            _ => unreachable!("{op} has no typed call"),
        }
    }

    fn build_steps(&mut self, root: usize, blocks: &Blocks, reducer: Reducer) -> Vec<Step> {
        let Case { op, count, rank, .. } = self.case;
        let (input_len, output_len) = (self.case.input_len(rank), self.case.output_len(rank).max(count));
        // SAFETY: see `Step::operation`.
        let span = |part: &mut [T]| unsafe { Span::new(part.as_mut_ptr().cast(), size_of_val(part)) };
        let input = span(&mut self.input()[..input_len]);
        let holds_input = self.in_place && matches!(op, Op::ReduceScatter | Op::ReduceScatterV);
        let output = span(&mut self.output[..if holds_input { input_len } else { output_len }]);
        let Some(collective) = op.collective() else {
            let (element, whole) = (DataType::of::<T>(), raw::Buffer::whole);
            return match rank {
                0 => vec![Step::Send(whole(input), element, 1), Step::Receive(whole(output), element, 1)],
                1 => vec![Step::Receive(whole(output), element, 0), Step::Send(whole(input), element, 0)],
                _ => Vec::new(),
            };
        };

        let [mut send, mut receive] = blocks.describe_buffers(op, input, output, rank == root);
        match (self.in_place, op) {
            (false, _) => {}
            _ if op.has_root() && rank != root => {}
            (_, Op::Scatter | Op::Scatterv) => receive = raw::Buffer::IN_PLACE,
            _ => send = raw::Buffer::IN_PLACE,
        }
        let element = if op == Op::Barrier { DataType::of::<u8>() } else { DataType::of::<T>() };
        let (root, reducer) = (if op.has_root() { root } else { 0 }, op.is_reduction().then_some(reducer));
        vec![Step::Collective(Call { collective, element, send, receive, root, reducer })]
    }
}

impl Blocks {
    /// The send and receive buffers of `op`.
    fn describe_buffers(&self, op: Op, input: Span, output: Span, is_root: bool) -> [raw::Buffer; 2] {
        use raw::Buffer as RawBuffer;
        // SAFETY: see `Step::operation`.
        let (counts, displacements) =
            unsafe { (Indices::new(&self.counts), Indices::new(&self.displacements)) };
        // SAFETY: likewise.
        let laid_out = |span| unsafe { RawBuffer::laid_out(span, &self.layouts) };
        let counted = |span| RawBuffer::counted(span, counts, displacements);
        match op {
            Op::Barrier => [RawBuffer::NONE; 2],
            Op::Bcast => [RawBuffer::NONE, RawBuffer::whole(if is_root { input } else { output })],
            Op::Gatherv | Op::Allgatherv => [RawBuffer::whole(input), counted(output)],
            Op::Scatterv => [counted(input), RawBuffer::whole(output)],
            Op::Alltoallv => [input, output].map(counted),
            Op::Alltoallw => [input, output].map(laid_out),
            Op::ReduceScatterV => [RawBuffer::whole(input), RawBuffer::packed(output, counts)],
            _ => [input, output].map(RawBuffer::whole),
        }
    }
}

impl Calls {
    fn execute(&mut self, comm: &Communicator, root: usize) -> Result<()> {
        match self {
            Self::Typed => unreachable!("typed calls have no steps"),
            Self::Blocking(steps) => {
                steps[root].iter().try_for_each(|step| comm.run(step.operation()).map(drop))
            }
            Self::Nonblocking(steps) => {
                steps[root].iter().try_for_each(|step| Ok(comm.start(step.operation())?.wait().map(drop)?))
            }
            Self::Persistent(requests) => requests[root].iter_mut().try_for_each(|request| {
                request.start()?;
                request.wait().map(drop)
            }),
        }
    }
}
