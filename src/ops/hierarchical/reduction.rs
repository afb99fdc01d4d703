//! The pass that reduces a vector up a hierarchy, and the collectives built on it.
//!
//! A domain keeps one partial result for each of its aligned blocks of ranks, so the bits do not depend on the topology.

use std::ops::Range;

use smallvec::SmallVec;

use super::rounds::{Rounds, Route};
use super::sharing::Recipients;
use super::slicing::{Slicing, get_part, list_segments};
use crate::buffer::Span;
use crate::ops::{Builder, Flow};
use crate::reduce::Representation::{self, Element, Partial};
use crate::schedule::{Operand, Output};
use crate::topology::{Team, list_aligned_blocks};

/// A slice's partial results, by aligned block.
type Partials = SmallVec<Span, 4>;

/// One part of a team's slice.
struct Part<'a> {
    team: &'a Team,
    /// Its index, times the cells that a part may have.
    first_cell: usize,
    /// The cells that a member has for one slice.
    cell_count: usize,
    element_count: usize,
    /// This rank's operands.
    own: Partials,
}

fn select_representation(block: &Range<usize>) -> Representation {
    if block.len() == 1 { Element } else { Partial }
}

impl Rounds<'_, '_> {
    /// The aligned blocks of `domain` of `level`. A barrier, which has no order to keep, has one.
    fn list_blocks(
        &self,
        route: &Route,
        level: usize,
        domain: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let (plan, ranks) = (self.builder.plan, route.ownership.hierarchy.get_positions(level, domain));
        list_aligned_blocks(ranks, plan.size).take(if plan.shape.is_barrier { 1 } else { usize::MAX })
    }

    fn get_element_size(&self, block: &Range<usize>) -> usize {
        self.builder.plan.reducer.map_or(1, |reducer| reducer.size(select_representation(block)))
    }

    /// From the bottom up, reduces each slice of `input` on its owner. At the top, the result goes to
    /// `get_output(bytes)`. Returns those results.
    fn reduce_up(
        &mut self,
        route: &Route,
        (input, slicing): (Span, &Slicing),
        mut get_output: impl FnMut(&mut Self, Range<usize>) -> Span,
    ) -> SmallVec<Partials, 2> {
        let (ownership, plan) = (route.ownership, self.builder.plan);
        let mut owned: SmallVec<Partials, 2> = SmallVec::from([SmallVec::from([input])]);
        for level in 1..=route.top {
            let block_count = if plan.shape.is_barrier { 1 } else { ownership.count_cells_per_part(level) };
            let (cell_count, slice_count) =
                (ownership.count_parts(level) * block_count, ownership.count_slices(level));
            match ownership.shares_cells_with_level_below(level) {
                true => self.repeat(),
                false => self.start(ownership.count_slices_per_rank(level - 1) * cell_count),
            }
            let mut kept: SmallVec<_, 2> = SmallVec::new();
            for (team, partials) in route.list_teams(level).zip(std::mem::take(&mut owned)) {
                let start = slicing.locate_slice(team.list_slices().start, slice_count).start;
                for (index, slice) in team.list_slices().enumerate() {
                    let bytes = slicing.locate_slice(slice, slice_count);
                    let (offset, element_count) =
                        ((bytes.start - start) / plan.element, bytes.len() / plan.element);
                    let sizes = self
                        .list_blocks(route, level - 1, team.first_child + team.own_index)
                        .map(|block| self.get_element_size(&block));
                    let own = partials
                        .iter()
                        .zip(sizes)
                        .map(|(partial, size)| partial.part(offset * size, element_count * size));
                    let part = Part {
                        team,
                        first_cell: index * block_count,
                        cell_count,
                        element_count,
                        own: own.collect(),
                    };
                    let owner = team.find_owner(index).1.rank;
                    match &team.replicas {
                        Some(readers) => self.send_part(&part, readers),
                        None if owner != plan.rank => self.send_part(&part, &[owner]),
                        None => {}
                    }
                    kept.extend((owner == plan.rank).then_some((part, bytes)));
                }
            }
            for (part, bytes) in kept {
                let output = (level == route.top).then(|| get_output(self, bytes));
                owned.push(self.reduce_part(route, &part, output));
            }
        }
        owned
    }

    fn send_part(&mut self, part: &Part, readers: &[usize]) {
        let first_cell = part.team.members[part.team.own_index].ordinal * part.cell_count + part.first_cell;
        for (cell, &partial) in (first_cell..).zip(&part.own) {
            let flow = Flow::Reduced(partial.len().checked_div(part.element_count).unwrap_or(1));
            self.send(cell, partial, flow, readers.iter().copied());
        }
    }

    /// Combines the members' partial results of `part` into those of their domain, or into the final `output`.
    fn reduce_part(&mut self, route: &Route, part: &Part, output: Option<Span>) -> Partials {
        let (plan, team) = (self.builder.plan, part.team);
        // Each operand's ranks, with its sender and cell or else its span.
        let mut operands: SmallVec<_, 16> = SmallVec::new();
        for (index, member) in team.members.iter().enumerate() {
            let first_cell = member.ordinal * part.cell_count + part.first_cell;
            let blocks = self.list_blocks(route, team.level - 1, team.first_child + index).enumerate();
            operands.extend(blocks.map(|(number, block)| match index == team.own_index {
                true => (block, Ok(part.own[number])),
                false => (block, Err((member.rank, first_cell + number))),
            }));
        }
        let ranks = operands[0].0.start..operands[operands.len() - 1].0.end;
        let Some(reducer) = plan.reducer else {
            let senders = operands.iter().filter_map(|(_, source)| source.err());
            senders.for_each(|(sender, cell)| _ = self.receive(sender, cell, Span::EMPTY));
            return SmallVec::from([Span::EMPTY]);
        };
        let mut rest = &operands[..];
        let reduce_block = |block: Range<usize>| {
            let inputs = rest
                .split_off(..rest.partition_point(|(operand, _)| operand.start < block.end))
                .unwrap_or(&[]);
            let len = part.element_count * self.get_element_size(&block);
            match *inputs {
                _ if len == 0 => Span::EMPTY,
                [(_, Ok(own))] if output.is_none() => own,
                [(_, Err((sender, cell)))] => {
                    let partial = self.allocate(len);
                    self.receive(sender, cell, partial);
                    partial
                }
                _ => {
                    let result = output.unwrap_or_else(|| self.allocate(len));
                    let make_operand = |(block, source): &(Range<usize>, Result<Span, _>)| match *source {
                        Ok(own) => Operand::local_block(block.start, own, select_representation(block)),
                        Err((sender, cell)) => Operand::remote(
                            sender,
                            self.get_cell(cell),
                            block.start,
                            select_representation(block),
                        ),
                    };
                    let operands: SmallVec<_, 8> = inputs.iter().map(make_operand).collect();
                    let schedule = &mut *self.builder.schedule;
                    schedule
                        .listed_partners
                        .extend(inputs.iter().filter_map(|(_, source)| Some(source.err()?.0)));
                    let destination =
                        if output.is_some() { Output::Local(result) } else { Output::Partial(result) };
                    schedule.reduce(
                        (reducer, plan.size),
                        operands,
                        (destination, part.element_count * plan.element),
                    );
                    result
                }
            }
        };
        list_aligned_blocks(ranks, plan.size).map(reduce_block).collect()
    }
}

/// A barrier, a reduce or an allreduce.
pub fn build_reduction(builder: &mut Builder) {
    let (plan, segments) = (builder.plan, list_segments(builder));
    builder.build_rounds(plan.shape.has_root.then_some(plan.root), |rounds, route| {
        for segment in segments {
            rounds.builder.schedule.arena.rewind();
            let slicing =
                Slicing::of_elements(segment.len(), plan.element, route.ownership.count_slices(route.top));
            let mut input = get_part(plan.send.span(), segment.clone());
            if plan.in_place && route.ownership.last_owning_level < route.top {
                // The result would overwrite an input that other replicas are still reading.
                let original = std::mem::replace(&mut input, rounds.allocate(segment.len()));
                rounds.start(0);
                rounds.copy(input, original);
            }
            let result = if plan.is_non_root() {
                rounds.allocate(segment.len())
            } else {
                get_part(plan.receive.span(), segment)
            };
            rounds.reduce_up(route, (input, &slicing), |_, bytes| get_part(result, bytes));
            rounds.share_down(route, result, &slicing, Recipients::of(plan));
        }
    });
}

pub fn build_reduce_scatter(builder: &mut Builder) {
    let plan = builder.plan;
    builder.build_rounds(None, |rounds, route| {
        let (slicing, slice_count) =
            (Slicing::of_blocks(plan, &plan.send), route.ownership.count_slices(route.top));
        // In place, the result goes to the start of the input, once that has been consumed.
        let result = if plan.in_place {
            plan.send.span().part(0, plan.receive.span().len())
        } else {
            plan.receive.span()
        };
        if route.ownership.last_owning_level < route.top {
            // For the shortest blocks, a whole allreduce takes fewer rounds.
            let vector = rounds.allocate(slicing.locate_units(0..plan.size).len());
            rounds.reduce_up(route, (plan.send.span(), &slicing), |_, bytes| get_part(vector, bytes));
            rounds.share_down(route, vector, &slicing, Recipients::All);
            rounds.start(0);
            return rounds.copy(result, get_part(vector, slicing.locate_units(plan.rank..plan.rank + 1)));
        }
        let results = rounds
            .reduce_up(route, (plan.send.span(), &slicing), |rounds, bytes| rounds.allocate(bytes.len()));
        let cells_per_slice = plan.size.div_ceil(slice_count);
        let locate_block = |rank: usize| {
            let slice = slicing.find_slice(rank, slice_count);
            let owner = route.ownership.find_owner(route.top, 0, slice);
            (
                owner.rank,
                owner.ordinal * cells_per_slice + rank - slicing.list_units(slice, slice_count).start,
            )
        };
        rounds.start(route.ownership.count_slices_per_rank(route.top) * cells_per_slice);
        for (slice, partials) in route.list_top_slices(plan.rank).zip(results) {
            let (ranks, mut offset) = (slicing.list_units(slice, slice_count), 0);
            for (rank, cell) in
                ranks.clone().zip(ranks.map(|rank| locate_block(rank).1).next().unwrap_or(0)..)
            {
                let block = partials[0].part(offset, slicing.locate_units(rank..rank + 1).len());
                offset += block.len();
                match rank == plan.rank {
                    true => rounds.copy(result, block),
                    false => rounds.send(cell, block, Flow::Copied, [rank]),
                }
            }
        }
        if let (owner, cell) = locate_block(plan.rank)
            && owner != plan.rank
        {
            rounds.receive(owner, cell, result);
        }
    });
}
