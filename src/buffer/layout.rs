//! The positions of a block's elements in a buffer.

use std::ops::Range;

/// The location of a block in a buffer, in elements: one contiguous run, a strided tile, or a list of runs.
///
/// A call returns an error for a layout that exceeds its buffer or overflows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    len: usize,
    start: usize,
    end: usize,
    shape: Shape,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Shape {
    Contiguous,
    Strided { run: usize, stride: usize },
    Indexed { runs: Box<[Run]>, address_order: Box<[usize]> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run {
    /// The total element count of the preceding runs.
    packed_offset: usize,
    start: usize,
    len: usize,
}

impl Layout {
    /// `len` elements starting at `offset`.
    pub fn contiguous(offset: usize, len: usize) -> Self {
        let start = if len == 0 { 0 } else { offset };
        Self { len, start, end: start.saturating_add(len), shape: Shape::Contiguous }
    }

    /// `count` runs of `run` elements, starting at `offset`, whose starts are `stride` elements apart.
    ///
    /// For a column-major tile, `run` is its rows, `count` its columns and `stride` the leading dimension.
    pub fn strided(offset: usize, run: usize, count: usize, stride: usize) -> Self {
        let len = run.saturating_mul(count);
        if len == 0 || count == 1 || run == stride {
            return Self::contiguous(offset, len);
        }
        let end = offset.saturating_add(stride.saturating_mul(count - 1)).saturating_add(run);
        Self { len, start: offset, end, shape: Shape::Strided { run, stride } }
    }

    /// The runs `(offset, len)`, in the order given.
    pub fn blocks(blocks: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let mut total = 0usize;
        let mut runs = Vec::new();
        for (start, len) in blocks.into_iter().filter(|&(_, len)| len > 0) {
            runs.push(Run { packed_offset: total, start, len });
            total = total.saturating_add(len);
        }
        if runs.len() < 2 {
            return Self::contiguous(runs.first().map_or(0, |run| run.start), total);
        }
        let mut address_order: Box<[usize]> = (0..runs.len()).collect();
        address_order.sort_by_key(|&index| runs[index].start);
        let start = runs[address_order[0]].start;
        let end = runs.iter().map(|run| run.start.saturating_add(run.len)).fold(0, usize::max);
        Self { len: total, start, end, shape: Shape::Indexed { runs: runs.into(), address_order } }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The range from the lowest element index to one past the highest.
    pub fn extent(&self) -> Range<usize> {
        self.start..self.end
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.shape == Shape::Contiguous
    }

    /// The elements of the `index`th run in address order.
    pub(super) fn get_sorted_run(&self, index: usize) -> Option<Range<usize>> {
        let (start, len) = match &self.shape {
            Shape::Contiguous if index == 0 && self.len > 0 => (self.start, self.len),
            Shape::Strided { run, stride } if index * run < self.len => (self.start + index * stride, *run),
            Shape::Indexed { runs, address_order } if let Some(&index) = address_order.get(index) => {
                (runs[index].start, runs[index].len)
            }
            _ => return None,
        };
        Some(start..start + len)
    }

    /// Calls `visit(offset, len)` for each run of `packed_start..packed_start + len`. All units are bytes.
    #[inline]
    pub(super) fn for_each_run(
        &self,
        element_size: usize,
        packed_start: usize,
        mut len: usize,
        mut visit: impl FnMut(usize, usize),
    ) {
        let mut visit_run = |start: usize, run: usize, run_offset: usize| {
            let byte_count = len.min(run * element_size - run_offset);
            visit(start * element_size + run_offset, byte_count);
            len -= byte_count;
            len > 0
        };
        match &self.shape {
            Shape::Contiguous => _ = visit_run(self.start, self.len, packed_start),
            Shape::Strided { run, stride } => {
                let (mut index, mut run_offset) =
                    (packed_start / (run * element_size), packed_start % (run * element_size));
                while visit_run(self.start + index * stride, *run, run_offset) {
                    (index, run_offset) = (index + 1, 0);
                }
            }
            Shape::Indexed { runs, .. } => {
                let mut index =
                    runs.partition_point(|run| run.packed_offset * element_size <= packed_start) - 1;
                let mut run_offset = packed_start - runs[index].packed_offset * element_size;
                while visit_run(runs[index].start, runs[index].len, run_offset) {
                    (index, run_offset) = (index + 1, 0);
                }
            }
        }
    }
}
