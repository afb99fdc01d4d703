//! The steps of a schedule, and the order among them.

use std::ops::Range;

use super::envelope::Envelopes;
use super::reduction::{Output, Reduction};
use crate::buffer::BufferView;
use crate::transport::{CellIndex, SendPolicy};

/// The progress of a step that has finished.
pub const FINISHED: usize = usize::MAX;

/// The earlier steps, by index, that hold a step back.
#[derive(Default)]
pub enum Dependency {
    #[default]
    None,
    /// They use the same slice, and this step handles each byte after them.
    Pipelined(Range<usize>),
    /// This step starts when they have finished.
    After(Range<usize>),
}

pub enum Action {
    Send { cell: CellIndex, source: BufferView, policy: SendPolicy },
    Receive { sender: usize, cell: CellIndex, destination: BufferView },
    Reduce(Reduction),
    Unpack(Envelopes),
    Copy { destination: BufferView, source: BufferView },
}

pub struct Step {
    pub action: Action,
    pub dependency: Dependency,
    /// Neither it nor any later step starts before all earlier ones have finished.
    pub starts_round: bool,
    /// The bytes of its slice that it no longer accesses, or [`FINISHED`].
    pub progress: usize,
    /// The key of its transfer, while that is in progress.
    pub transfer: Option<usize>,
}

impl Dependency {
    /// How many bytes of its slice the dependent step may have handled.
    #[inline]
    pub(super) fn compute_limit(&self, steps: &[Step]) -> usize {
        let find_min = |range: &Range<usize>| {
            steps[range.clone()].iter().fold(FINISHED, |min, step| min.min(step.progress))
        };
        match self {
            Self::Pipelined(range) => find_min(range),
            Self::After(range) if find_min(range) != FINISHED => 0,
            Self::After(_) | Self::None => FINISHED,
        }
    }
}

impl Action {
    /// The length of what it sends through a descriptor table.
    #[inline]
    pub fn get_table_payload_len(&self) -> Option<usize> {
        if let Self::Send { cell: CellIndex::Table(_), source, .. } = self {
            Some(source.len())
        } else {
            None
        }
    }

    /// The cell in which it publishes a transfer, and the number of readers.
    #[inline]
    pub fn get_publication(&self) -> Option<(CellIndex, usize)> {
        match self {
            Self::Send { cell, policy, .. }
            | Self::Reduce(Reduction { output: Output::Stream(cell, policy, _), .. }) => {
                Some((*cell, policy.reader_count))
            }
            _ => None,
        }
    }
}
