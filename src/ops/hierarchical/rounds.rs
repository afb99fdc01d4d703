//! The rounds of a hierarchical schedule, and the table cells of their transfers.

use std::ops::Range;

use smallvec::SmallVec;

use crate::buffer::{BufferView, Span};
use crate::ops::policy::FLAG_LINE_BYTES;
use crate::ops::{Builder, Flow};
use crate::topology::{Ownership, Team};
use crate::transport::{CellIndex, Partners};

/// This rank's part in the call's pattern.
pub struct Route<'a> {
    pub ownership: Ownership<'a>,
    /// The number of levels.
    pub top: usize,
    pub teams: SmallVec<Team, 8>,
}

impl Route<'_> {
    pub fn list_teams(&self, level: usize) -> impl Iterator<Item = &Team> {
        self.teams.iter().filter(move |team| team.level == level)
    }

    /// The slices that `rank`, which is this one, owns at the top.
    pub fn list_top_slices(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.list_teams(self.top).flat_map(move |team| {
            team.list_slices()
                .zip(0..)
                .filter(move |&(_, part)| team.find_owner(part).1.rank == rank)
                .map(|(slice, _)| slice)
        })
    }
}

/// Every rank gives a round the same range of cells, so that a reader can compute its sender's cell.
pub struct Rounds<'a, 'b> {
    pub builder: &'a mut Builder<'b>,
    first_cell: usize,
    cell_count: usize,
    /// The round's only cell is the slot's second.
    uses_second_cell: bool,
}

impl<'b> Builder<'b> {
    /// Builds a hierarchical schedule with `add_rounds`.
    pub(super) fn build_rounds(
        &mut self,
        root: Option<usize>,
        add_rounds: impl FnOnce(&mut Rounds<'_, 'b>, &Route),
    ) {
        let pattern = self.plan.pattern;
        let hierarchy = &self.group.get_hierarchies().candidates[usize::from(pattern.hierarchy)];
        let ownership = Ownership::new(hierarchy, pattern, root);
        let route =
            Route { ownership, top: hierarchy.levels.len(), teams: ownership.list_teams(self.plan.rank) };
        self.schedule.partners = self.schedule.partners.map(|_| Partners::Listed);
        add_rounds(
            &mut Rounds { builder: self, first_cell: 0, cell_count: 0, uses_second_cell: false },
            &route,
        );
        self.schedule.policy =
            self.tuning.select_rounds_policy(self.schedule.count_cells(), self.slot_capacity);
    }
}

impl Rounds<'_, '_> {
    /// Starts a round in which a rank sends through at most `cell_count` cells.
    pub fn start(&mut self, cell_count: usize) {
        (self.first_cell, self.cell_count) = (self.first_cell + self.cell_count, cell_count);
        (self.builder.cell_count, self.uses_second_cell) = (self.first_cell + cell_count, false);
        self.builder.schedule.start_round();
    }

    /// As [`Self::start`], for transfers of `len` bytes. A short call with two cells then needs no table, which saves
    /// each reader a cache miss.
    pub fn start_with_length(&mut self, cell_count: usize, len: usize) {
        self.start(cell_count);
        // A call that is already posted has used that cell to find its root.
        let is_free = self.builder.schedule.partners.is_some();
        self.uses_second_cell = is_free && (self.first_cell, cell_count) == (1, 1) && len <= FLAG_LINE_BYTES;
    }

    /// Starts a round with the cells of the last one, in a pass in which a rank sends only once.
    pub fn repeat(&mut self) {
        self.builder.schedule.start_round();
    }

    pub fn get_cell(&self, index: usize) -> CellIndex {
        debug_assert!(index < self.cell_count, "cell {index} is not one of the round's {}", self.cell_count);
        if self.uses_second_cell { CellIndex::Second } else { CellIndex::Table(self.first_cell + index) }
    }

    /// Whether a transfer of `len` bytes takes place. A barrier consists of empty ones.
    pub fn is_needed(&self, len: usize) -> bool {
        len > 0 || self.builder.plan.shape.is_barrier
    }

    pub fn send(&mut self, cell: usize, source: Span, flow: Flow, readers: impl IntoIterator<Item = usize>) {
        self.forward(0..0, cell, source, flow, readers);
    }

    /// As [`Self::send`], for bytes that the steps `receive` are receiving.
    pub fn forward(
        &mut self,
        receive: Range<usize>,
        cell: usize,
        source: Span,
        flow: Flow,
        readers: impl IntoIterator<Item = usize>,
    ) {
        if !self.is_needed(source.len()) {
            return;
        }
        let partners = &mut self.builder.schedule.listed_partners;
        let first_reader = partners.len();
        partners.extend(readers);
        let (reader_count, reader) = match partners[first_reader..] {
            [reader] => (1, Some(reader as u16)),
            ref readers => (readers.len(), None),
        };
        let mut policy = self.builder.select_policy(flow, source.len(), reader_count, self.cell_count);
        policy.reader = reader;
        let cell = self.get_cell(cell);
        self.builder.schedule.pipeline_with(receive).send(cell, source.into(), policy);
    }

    pub fn receive(
        &mut self,
        sender: usize,
        cell: usize,
        destination: impl Into<BufferView>,
    ) -> Range<usize> {
        let (cell, destination) = (self.get_cell(cell), destination.into());
        if !self.is_needed(destination.len()) {
            return 0..0;
        }
        self.builder.schedule.listed_partners.push(sender);
        self.builder.schedule.receive(sender, cell, destination)
    }

    pub fn copy(&mut self, destination: impl Into<BufferView>, source: impl Into<BufferView>) {
        self.builder.schedule.copy(destination.into(), source.into());
    }

    pub fn allocate(&mut self, len: usize) -> Span {
        self.builder.schedule.arena.allocate(len)
    }
}
