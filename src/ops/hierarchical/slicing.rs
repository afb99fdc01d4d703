//! The bytes of each slice of a vector.

use std::ops::Range;

use crate::buffer::{Buffer, Span};
use crate::ops::{Builder, Plan};
use crate::topology::truncate_to_elements;
use crate::transport::layout::CACHE_LINE_BYTES;

/// A vector has at most about this many segments, which bounds the steps of a schedule.
const MAX_SEGMENT_COUNT: usize = 64;

/// A vector, as a sequence of units that no slice divides.
pub enum Slicing {
    /// The last unit may be short.
    Equal { len: usize, unit_bytes: usize },
    /// The offset of each unit, and the end.
    Counted(Vec<usize>),
}

impl Slicing {
    /// For `len` bytes in `slice_count` slices. Where they are long enough, they consist of whole cache lines.
    pub fn of_elements(len: usize, element: usize, slice_count: usize) -> Self {
        let is_long = len / slice_count >= 8 * CACHE_LINE_BYTES;
        Self::Equal {
            len,
            unit_bytes: if is_long { element * CACHE_LINE_BYTES.div_ceil(element) } else { element },
        }
    }

    /// For the concatenated `blocks` of all ranks.
    pub fn of_blocks(plan: &Plan, blocks: &Buffer) -> Self {
        if plan.block > 0 {
            return Self::Equal { len: plan.block * plan.size, unit_bytes: plan.block };
        }
        let mut offsets = vec![0];
        (0..plan.size)
            .for_each(|rank| offsets.push(offsets[rank] + blocks.get_block(rank, plan.element).len()));
        Self::Counted(offsets)
    }

    fn count_units(&self) -> usize {
        match self {
            Self::Equal { len, unit_bytes } => len.div_ceil(*unit_bytes),
            Self::Counted(offsets) => offsets.len() - 1,
        }
    }

    /// The units in `slice` of `slice_count`.
    pub fn list_units(&self, slice: usize, slice_count: usize) -> Range<usize> {
        let unit_count = self.count_units();
        slice * unit_count / slice_count..(slice + 1) * unit_count / slice_count
    }

    /// The slice of `slice_count` that contains `unit`.
    pub fn find_slice(&self, unit: usize, slice_count: usize) -> usize {
        ((unit + 1) * slice_count - 1) / self.count_units()
    }

    pub fn locate_units(&self, units: Range<usize>) -> Range<usize> {
        match self {
            Self::Equal { len, unit_bytes } => {
                (units.start * unit_bytes).min(*len)..(units.end * unit_bytes).min(*len)
            }
            Self::Counted(offsets) => offsets[units.start]..offsets[units.end],
        }
    }

    /// The bytes in `slice` of `slice_count`.
    pub fn locate_slice(&self, slice: usize, slice_count: usize) -> Range<usize> {
        self.locate_units(self.list_units(slice, slice_count))
    }
}

pub fn get_part(span: Span, bytes: Range<usize>) -> Span {
    span.part(bytes.start, bytes.len())
}

/// The ranges in which the call's vector passes through the hierarchy, one after another, so that it needs little
/// scratch memory and that stays in the caches.
pub fn list_segments(Builder { plan, tuning, .. }: &Builder) -> impl Iterator<Item = Range<usize>> + use<> {
    let len = plan.block;
    let segment_len =
        truncate_to_elements(tuning.ring_bytes.max(len / MAX_SEGMENT_COUNT), plan.element).max(plan.element);
    (0..len.max(1)).step_by(segment_len).map(move |start| start..len.min(start + segment_len))
}
