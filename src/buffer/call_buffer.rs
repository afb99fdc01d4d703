//! A caller's buffer and its partition into one block per rank.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::{BufferView, Layout, Span};
use crate::{Error, Result};

/// A type of count or displacement: `i32`, `i64` or `usize`.
pub trait Index: bytemuck::Pod + Send + Sync + sealed::Index {}

mod sealed {
    pub trait Index {
        const WIDTH: super::Width;
    }
}

/// It leaves no padding in [`Indices`], since copying padding stalls the CPU.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Width {
    I32,
    I64,
    Usize,
}

macro_rules! index {
    ($($type:ty => $width:ident),*) => {$(
        impl Index for $type {}
        impl sealed::Index for $type {
            const WIDTH: Width = Width::$width;
        }
    )*};
}
index!(i32 => I32, i64 => I64, usize => Usize);

/// The number of blocks in a buffer, and what error messages call the owner of one.
pub type BlockOwners = (usize, &'static str);

/// A borrowed array of counts or displacements. It is not copied.
#[derive(Clone, Copy, Debug)]
pub struct Indices {
    start: *const u8,
    len: u32,
    width: Width,
}

impl Indices {
    /// # Safety
    /// `values` must not be moved, freed or modified while the result is in use.
    pub unsafe fn new<I: Index>(values: &[I]) -> Self {
        let len = values.len().try_into().unwrap_or(u32::MAX);
        Self { start: values.as_ptr().cast(), len, width: I::WIDTH }
    }

    #[inline]
    fn get_signed(&self, index: usize) -> i128 {
        assert!(index < self.len as usize, "index {index} is out of bounds for an array of {}", self.len);
        // SAFETY: in bounds of a live array of this width, by the contract of `new`.
        unsafe {
            match self.width {
                Width::I32 => (*self.start.cast::<i32>().add(index)).into(),
                Width::I64 => (*self.start.cast::<i64>().add(index)).into(),
                Width::Usize => *self.start.cast::<usize>().add(index) as i128,
            }
        }
    }

    #[inline]
    fn get(&self, index: usize) -> usize {
        self.get_signed(index) as usize
    }

    fn check(&self, role: &str, name: &str, (rank_count, owner): BlockOwners) -> Result<()> {
        let len = self.len as usize;
        if len != rank_count {
            return Err(Error::invalid(format!("{len} {role} {name}s were given for {rank_count} {owner}s")));
        }
        (0..rank_count).try_for_each(|rank| match self.get_signed(rank) {
            0.. => Ok(()),
            value => {
                Err(Error::invalid(format!("the {role} {name} for {owner} {rank} is negative: {value}")))
            }
        })
    }
}

/// The send or receive buffer of a call, and the location of each rank's block in it.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    span: Span,
    partition: Partition,
}

#[derive(Clone, Copy, Debug)]
enum Partition {
    InPlace,
    Whole,
    /// Blocks of this size in bytes, truncated at the end of the buffer.
    Equal(usize),
    Counted(Indices, Indices),
    Packed(Indices),
    Layouts(*const Layout, usize),
}

// SAFETY: the arrays are only read, and live as long as the span may be used (see the constructors).
unsafe impl Send for Buffer {}

/// Scratch memory for argument checks, reused across calls to avoid allocation.
#[derive(Default)]
pub struct BufferScratch {
    offsets: Vec<usize>,
    /// The start, block, index and end of the next run of each block.
    next_runs: BinaryHeap<Reverse<(usize, usize, usize, usize)>>,
}

impl BufferScratch {
    pub(crate) fn for_ranks(rank_count: usize) -> Self {
        Self { offsets: Vec::with_capacity(rank_count), next_runs: BinaryHeap::with_capacity(rank_count) }
    }

    /// Merges the runs of `block_count` blocks in address order. `get_run(block, index)` must ascend by index.
    fn merge_runs(
        &mut self,
        block_count: usize,
        get_run: impl Fn(usize, usize) -> Option<Range<usize>>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let get_entry =
            move |block, index| get_run(block, index).map(|run| Reverse((run.start, block, index, run.end)));
        self.next_runs.clear();
        self.next_runs.extend((0..block_count).filter_map(|block| get_entry(block, 0)));
        std::iter::from_fn(move || {
            let Reverse((start, block, index, end)) = self.next_runs.pop()?;
            self.next_runs.extend(get_entry(block, index + 1));
            Some((block, start..end))
        })
    }
}

impl Buffer {
    /// An empty buffer, for an argument that this rank does not use.
    pub const NONE: Self = Self::whole(Span::EMPTY);
    /// The data is in the call's other buffer, as with `MPI_IN_PLACE`.
    pub const IN_PLACE: Self = Self { span: Span::EMPTY, partition: Partition::InPlace };

    /// One block, or equal blocks in rank order.
    #[inline]
    pub const fn whole(span: Span) -> Self {
        Self { span, partition: Partition::Whole }
    }

    /// A count and a displacement for each rank, in elements.
    pub fn counted(span: Span, counts: Indices, displacements: Indices) -> Self {
        Self { span, partition: Partition::Counted(counts, displacements) }
    }

    /// A count for each rank, with contiguous blocks in rank order.
    pub fn packed(span: Span, counts: Indices) -> Self {
        Self { span, partition: Partition::Packed(counts) }
    }

    /// A layout for each rank, or a single one for a message.
    ///
    /// # Safety
    /// `layouts` must not be moved, freed or modified while `span` is in use.
    pub unsafe fn laid_out(span: Span, layouts: &[Layout]) -> Self {
        Self { span, partition: Partition::Layouts(layouts.as_ptr(), layouts.len()) }
    }

    #[inline]
    pub(crate) fn span(&self) -> Span {
        self.span
    }

    #[inline]
    pub(crate) fn is_in_place(&self) -> bool {
        matches!(self.partition, Partition::InPlace)
    }

    #[inline]
    pub(crate) fn is_whole(&self) -> bool {
        matches!(self.partition, Partition::Whole)
    }

    pub(crate) fn has_layouts(&self) -> bool {
        matches!(self.partition, Partition::Layouts(..))
    }

    /// Partitions `span` into blocks of `bytes`; the last blocks may be short or empty.
    #[inline]
    pub(crate) fn with_equal_blocks(span: Span, bytes: usize) -> Self {
        Self { span, partition: Partition::Equal(bytes) }
    }

    /// Applies the same partition to another `span`.
    pub(crate) fn with_span(self, span: Span) -> Self {
        Self { span, ..self }
    }

    fn get_layouts(&self) -> &[Layout] {
        match self.partition {
            // SAFETY: a live slice, by the contract of `laid_out`.
            Partition::Layouts(start, len) => unsafe { std::slice::from_raw_parts(start, len) },
            _ => &[],
        }
    }

    /// The block of `rank`. A buffer with counts or layouts must have passed [`Self::validate_blocks`].
    #[inline(always)]
    pub(crate) fn get_block(&self, rank: usize, element_size: usize) -> BufferView {
        match self.partition {
            Partition::Equal(bytes) => {
                let start = (rank * bytes).min(self.span.len());
                self.span.part(start, bytes.min(self.span.len() - start)).into()
            }
            Partition::Whole | Partition::InPlace | Partition::Packed(_) => self.span.into(),
            Partition::Counted(..) | Partition::Layouts(..) => self.get_irregular_block(rank, element_size),
        }
    }

    /// Takes a copy, so that a caller's plan can stay in registers.
    #[inline(never)]
    fn get_irregular_block(self, rank: usize, element_size: usize) -> BufferView {
        match self.partition {
            Partition::Counted(counts, displacements) => match counts.get(rank) {
                0 => Span::EMPTY.into(),
                count => self.span.part(displacements.get(rank) * element_size, count * element_size).into(),
            },
            // SAFETY: the layouts outlive the span's use, by the contract of `Buffer::laid_out`.
            _ => unsafe { BufferView::from_layout(self.span, &self.get_layouts()[rank], element_size) },
        }
    }

    /// Validates the counts or layouts of `rank_count` blocks. `self` may then point into `scratch`, which
    /// must not be reused for another packed buffer while this one is in use.
    pub(crate) fn validate_blocks(
        &mut self,
        role: &str,
        owners @ (rank_count, owner): BlockOwners,
        element_size: usize,
        scratch: &mut BufferScratch,
    ) -> Result<()> {
        match self.partition {
            Partition::Counted(counts, displacements) => {
                counts.check(role, "count", owners)?;
                displacements.check(role, "displacement", owners)?;
            }
            Partition::Packed(counts) => {
                counts.check(role, "count", owners)?;
                let mut next = 0usize;
                scratch.offsets.clear();
                for rank in 0..rank_count {
                    scratch.offsets.push(next);
                    next = next.saturating_add(counts.get(rank));
                }
                // SAFETY: the scratch belongs to the operation, and is not touched again until it ends.
                self.partition = Partition::Counted(counts, unsafe { Indices::new(&scratch.offsets) });
            }
            Partition::Layouts(_, len) if len != rank_count => {
                let message = format!("{len} {role} layouts were given where {rank_count} are needed");
                return Err(Error::invalid(message));
            }
            Partition::Layouts(..) => {}
            _ => return Err(Error::invalid(format!("the {role} buffer needs counts or layouts"))),
        }
        let element_count = self.span.len() / element_size;
        let overflows = |layout: &Layout| layout.len() > isize::MAX as usize / element_size;
        if self.get_layouts().iter().any(overflows) {
            return Err(Error::invalid(format!("the length of a {role} layout overflows")));
        }
        (0..rank_count).try_for_each(|rank| match self.get_block_extent(rank) {
            extent if extent.end <= element_count => Ok(()),
            extent => Err(Error::invalid(format!(
                "the {role} block for {owner} {rank} covers elements {extent:?} of a buffer of {element_count}"
            ))),
        })
    }

    fn get_block_extent(&self, rank: usize) -> Range<usize> {
        match self.partition {
            Partition::Counted(counts, _) if counts.get(rank) == 0 => 0..0,
            Partition::Counted(counts, displacements) => {
                displacements.get(rank)..displacements.get(rank).saturating_add(counts.get(rank))
            }
            _ => self.get_layouts()[rank].extent(),
        }
    }

    /// The elements of run `index`, in address order, of a validated block.
    fn get_sorted_run(&self, rank: usize, index: usize) -> Option<Range<usize>> {
        match self.get_layouts().get(rank) {
            Some(layout) => layout.get_sorted_run(index),
            None => Some(self.get_block_extent(rank)).filter(|run| index == 0 && !run.is_empty()),
        }
    }

    /// The number of blocks of a whole or validated buffer.
    fn count_blocks(&self) -> usize {
        match self.partition {
            Partition::Counted(counts, _) => counts.len as usize,
            Partition::Layouts(_, len) => len,
            _ => 1,
        }
    }

    /// The addresses of [`Self::get_sorted_run`]. A whole buffer is block 0.
    fn get_run_addresses(&self, rank: usize, index: usize, element_size: usize) -> Option<Range<usize>> {
        let base = self.span.as_ptr().addr();
        if self.is_whole() || rank >= self.count_blocks() {
            return (self.is_whole() && (rank, index) == (0, 0)).then_some(base..base + self.span.len());
        }
        let run = self.get_sorted_run(rank, index)?;
        Some(base + run.start * element_size..base + run.end * element_size)
    }

    /// Whether a block of this buffer overlaps a block of `other`. Both must be whole or validated.
    #[cold]
    pub(crate) fn blocks_overlap(
        self,
        other: Self,
        element_size: usize,
        scratch: &mut BufferScratch,
    ) -> bool {
        // Even block indices refer to `self`, and odd ones to `other`.
        let buffers = [self, other];
        let run = |block: usize, index| buffers[block % 2].get_run_addresses(block / 2, index, element_size);
        let mut ends = [0; 2];
        scratch.merge_runs(2 * self.count_blocks().max(other.count_blocks()), run).any(|(block, run)| {
            ends[block % 2] = run.end.max(ends[block % 2]);
            run.start < ends[1 - block % 2]
        })
    }

    /// Returns an error if validated blocks overlap.
    pub(crate) fn check_disjoint(
        &self,
        (rank_count, owner): BlockOwners,
        scratch: &mut BufferScratch,
    ) -> Result<()> {
        let mut end = 0;
        let mut ascending =
            (0..rank_count).map(|rank| self.get_block_extent(rank)).filter(|extent| !extent.is_empty());
        if self.get_layouts().iter().all(Layout::is_contiguous)
            && ascending.all(|extent| std::mem::replace(&mut end, extent.end) <= extent.start)
        {
            return Ok(());
        }
        let (mut end, mut previous) = (0, 0);
        for (rank, run) in scratch.merge_runs(rank_count, |rank, index| self.get_sorted_run(rank, index)) {
            if run.start < end {
                let blocks = format!("the receive blocks for {owner}s {previous} and {rank}");
                return Err(Error::invalid(format!("{blocks} overlap at element {}", run.start)));
            }
            (end, previous) = (run.end, rank);
        }
        Ok(())
    }
}
