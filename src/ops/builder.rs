//! The parts of schedules that several collectives share.
//!
//! Exchanges follow MVAPICH's scatter-destination order: at distance `i`, rank `r` receives from `r + i` and sends
//! to `r - i`, so that no rank is the target of all others at once.

use std::ops::Range;

use super::{Flow, Plan, Tuning};
use crate::buffer::{Buffer, BufferView, LocalCopy, Span};
use crate::reduce::Representation;
use crate::schedule::{Operand, Output, Schedule};
use crate::topology::{add_modulo, subtract_modulo};
use crate::transport::{CellIndex, GroupInfo, SendPolicy};

/// What must run before the steps of a schedule.
#[derive(Clone, Copy, PartialEq)]
pub enum Prologue {
    None,
    /// Two ranks find out whether they can reduce in each other's buffers instead.
    Pair,
    /// The ranks learn their root, on which the steps depend.
    FindRoot,
}

/// An empty schedule with the flat algorithm's partners, and the call to add steps for.
pub struct Builder<'a> {
    pub schedule: &'a mut Schedule,
    pub prologue: Prologue,
    pub plan: &'a Plan,
    pub tuning: &'a Tuning,
    pub group: &'a GroupInfo,
    /// The bytes that a slot holds inline.
    pub slot_capacity: usize,
    /// The table cells that all ranks have reserved for the rounds so far.
    pub cell_count: usize,
}

impl Builder<'_> {
    /// See [`Tuning::select_policy`].
    #[inline]
    pub fn select_policy(&self, flow: Flow, len: usize, readers: usize, streams: usize) -> SendPolicy {
        let policy = self.tuning.select_policy(flow, len, readers, streams);
        if self.plan.shape.is_one_way { policy } else { self.tuning.adapt_to_exchange(policy) }
    }

    /// `block` of the result, marked for non-temporal stores if those are faster, given `send_len` bytes of input.
    /// In place, it is already cached.
    #[inline]
    fn apply_cache_policy(&self, block: BufferView, send_len: usize) -> BufferView {
        let bytes = self.plan.receive.span().len().saturating_add(send_len);
        block.with_non_temporal_stores(!self.plan.in_place && self.tuning.bypasses_caches(block.len(), bytes))
    }

    /// Copies this rank's own block, unless it is in place. `send_len` bytes of input compete for the caches.
    #[inline]
    pub fn copy_own_block(&mut self, send_len: usize) {
        let plan = self.plan;
        if !plan.in_place {
            let destination = self.apply_cache_policy(plan.get_receive_block(plan.rank), send_len);
            self.schedule.local_copy = LocalCopy::new(destination, plan.get_send_block(plan.rank));
        }
    }

    /// Sends the peer at `distance` its block of `blocks`, as one of `streams` concurrent transfers.
    #[inline]
    pub fn send_block(
        &mut self,
        blocks: &Buffer,
        distance: usize,
        flow: Flow,
        streams: usize,
    ) -> Range<usize> {
        let peer = subtract_modulo(self.plan.rank, distance, self.plan.size);
        self.send_to(
            peer,
            CellIndex::Table(distance - 1),
            blocks.get_block(peer, self.plan.element),
            flow,
            streams,
        )
    }

    /// Sends `block` to `peer` through `cell`, as one of `streams` concurrent transfers.
    #[inline]
    pub fn send_to(
        &mut self,
        peer: usize,
        cell: CellIndex,
        block: BufferView,
        flow: Flow,
        streams: usize,
    ) -> Range<usize> {
        let mut policy = self.select_policy(flow, block.len(), 1, streams).with_reader(peer);
        // A block that the reply overwrites must be copied out first.
        let is_overwritten = self.plan.in_place && flow == Flow::Personalized && self.plan.shape.gathers;
        policy.allows_shared &= !is_overwritten;
        policy.allows_kernel &= !is_overwritten && !self.plan.send.has_layouts();
        self.schedule.send(cell, block, policy)
    }

    /// Sends each peer its block of `blocks`.
    #[inline]
    pub fn send_blocks(&mut self, blocks: &Buffer, flow: Flow) {
        (1..self.plan.size)
            .for_each(|distance| _ = self.send_block(blocks, distance, flow, self.plan.size - 1));
    }

    /// The cell in which `sender` publishes this rank's block.
    #[inline]
    pub fn locate_block_cell(&self, sender: usize) -> CellIndex {
        CellIndex::Table(subtract_modulo(sender, self.plan.rank, self.plan.size) - 1)
    }

    /// Receives the transfer in `cell` of `sender` into its block of `blocks`.
    #[inline]
    pub fn receive_block(&mut self, blocks: &Buffer, sender: usize, cell: CellIndex) {
        self.receive_from(sender, cell, blocks.get_block(sender, self.plan.element));
    }

    /// Receives the transfer in `cell` of `sender` into `block`.
    #[inline]
    pub fn receive_from(&mut self, sender: usize, cell: CellIndex, block: BufferView) {
        let block = self.apply_cache_policy(block, self.plan.send.span().len());
        self.schedule.receive(sender, cell, block);
    }

    /// Receives the transfer in `cell` of each peer into its block of `blocks`.
    #[inline]
    pub fn receive_blocks(&mut self, blocks: &Buffer, cell: CellIndex) {
        for distance in 1..self.plan.size {
            self.receive_block(blocks, add_modulo(self.plan.rank, distance, self.plan.size), cell);
        }
    }

    /// Reduces the inputs of the first `rank_count` ranks, of which `own` is this rank's. If `is_scattered`, peers
    /// publish a block for each rank.
    #[inline]
    pub fn reduce_inputs(
        &mut self,
        rank_count: usize,
        own: Span,
        is_scattered: bool,
        output: Output,
    ) -> Range<usize> {
        let Plan { rank, size, .. } = *self.plan;
        let operands = (0..rank_count).map(|sender| match subtract_modulo(sender, rank, size) {
            0 => Operand::local(rank, own),
            distance => {
                let cell = if is_scattered { CellIndex::Table(distance - 1) } else { CellIndex::First };
                Operand::remote(sender, cell, sender, Representation::Element)
            }
        });
        self.schedule.reduce((self.plan.get_reducer(), rank_count), operands, (output, own.len()))
    }

    /// The result buffer, as the output of a reduction that nothing follows.
    #[inline]
    pub fn get_final_output(&self) -> Output {
        let result = self.plan.receive.span();
        if self.plan.in_place { Output::Local(result) } else { Output::Uncached(result) }
    }

    /// The flat reduction of whole vectors: `reader_count` peers read this rank's input, and it reads those of its
    /// role.
    #[inline]
    pub fn add_flat_reduction(&mut self, reader_count: usize) {
        let (plan, input) = (self.plan, self.plan.send.span());
        let mut policy = self.select_policy(Flow::Reduced(plan.element), input.len(), reader_count, 1);
        policy.allows_shared &= !plan.in_place;
        policy.reader = plan.is_non_root().then_some(plan.root as u16);
        let send = self.schedule.send(CellIndex::First, input.into(), policy);
        if let rank_count @ 1.. = plan.role.sources.end + usize::from(plan.role.uses_own_block) {
            // In place, the result may overwrite only what has been staged for the peers.
            self.schedule.pipeline_with(if plan.in_place { send } else { 0..0 });
            self.reduce_inputs(rank_count, input, false, self.get_final_output());
        }
    }
}
