//! The collectives that aggregate short blocks, so that a rank exchanges a few long transfers with a few ranks.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::rounds::{Rounds, Route};
use super::sharing::build_allgather;
use crate::buffer::{BufferView, Layout, Span};
use crate::ops::{Builder, Flow};
use crate::topology::{RankOrder, Team};

impl Rounds<'_, '_> {
    /// The blocks of `buffer` in `order`.
    fn reorder(&mut self, buffer: Span, order: &RankOrder) -> BufferView {
        let Builder { schedule, plan, .. } = self.builder;
        order
            .layout
            .clone()
            .map_or(buffer.into(), |layout| schedule.arena.make_view(buffer, layout, plan.block))
    }

    /// A buffer for the blocks of the largest domain that this rank leads, and the first position in it. A root whose
    /// `buffer` is in the right order uses that.
    fn allocate_domain(&mut self, route: &Route, own_block: Span, buffer: Span) -> (Span, usize) {
        let (plan, hierarchy) = (self.builder.plan, route.ownership.hierarchy);
        let is_led =
            |&level: &usize| route.list_teams(level).any(|team| team.find_owner(0).0 == team.own_index);
        let level = (1..=route.top).take_while(is_led).count();
        let positions = hierarchy
            .get_positions(level, hierarchy.find_domain(level, hierarchy.order.positions[plan.rank].into()));
        match level {
            0 => (own_block, positions.start),
            _ if level == route.top && hierarchy.order.layout.is_none() => (buffer, 0),
            _ => (self.allocate(positions.len() * plan.block), positions.start),
        }
    }
}

fn get_member_positions(route: &Route, team: &Team, index: usize) -> Range<usize> {
    route.ownership.hierarchy.get_positions(team.level - 1, team.first_child + index)
}

pub fn build_gather(builder: &mut Builder) {
    let plan = builder.plan;
    if plan.pattern.splitting_count > 0 {
        return build_allgather(builder);
    }
    builder.build_rounds(Some(plan.root), |rounds, route| {
        let (input, order) = (plan.send.span(), &route.ownership.hierarchy.order);
        let (blocks, first) = rounds.allocate_domain(route, input, plan.receive.span());
        let get_blocks = |positions: Range<usize>| {
            blocks.part((positions.start - first) * plan.block, positions.len() * plan.block)
        };
        let position = order.positions[plan.rank].into();
        rounds.start(1);
        rounds.copy(get_blocks(position..position + 1), input);
        for level in 1..=route.top {
            for team in route.list_teams(level) {
                let (leader_index, leader) = team.find_owner(0);
                for (index, member) in
                    team.members.iter().enumerate().filter(|&(index, _)| index != leader_index)
                {
                    let get_bytes = || get_blocks(get_member_positions(route, team, index));
                    if index == team.own_index {
                        rounds.repeat();
                        rounds.send(0, get_bytes(), Flow::Copied, [leader.rank]);
                    } else if leader_index == team.own_index {
                        rounds.receive(member.rank, 0, get_bytes());
                    }
                }
            }
        }
        if !plan.is_non_root() {
            rounds.start(0);
            let result = rounds.reorder(plan.receive.span(), order);
            rounds.copy(result, blocks);
        }
    });
}

pub fn build_scatter(builder: &mut Builder) {
    let plan = builder.plan;
    builder.build_rounds(Some(plan.root), |rounds, route| {
        let (result, hierarchy) = (plan.receive.span(), route.ownership.hierarchy);
        let (blocks, first) = rounds.allocate_domain(route, result, plan.send.span());
        let get_blocks = |positions: Range<usize>| {
            blocks.part((positions.start - first) * plan.block, positions.len() * plan.block)
        };
        if !plan.is_non_root() {
            let input = rounds.reorder(plan.send.span(), &hierarchy.order);
            rounds.copy(blocks, input);
        }
        for level in (1..=route.top).rev() {
            rounds.start(hierarchy.get_level(level).fan_in);
            for team in route.list_teams(level) {
                let (leader_index, leader) = team.find_owner(0);
                for (index, member) in
                    team.members.iter().enumerate().filter(|&(index, _)| index != leader_index)
                {
                    let get_bytes = || get_blocks(get_member_positions(route, team, index));
                    if index == team.own_index {
                        rounds.receive(leader.rank, index, get_bytes());
                    } else if leader_index == team.own_index {
                        rounds.send(index, get_bytes(), Flow::Copied, [member.rank]);
                    }
                }
            }
        }
        let position = hierarchy.order.positions[plan.rank].into();
        rounds.start(0);
        rounds.copy(result, get_blocks(position..position + 1));
    });
}

/// A slice is a set of receivers. Its owner has a matrix of blocks, with a row for each of those receivers and a
/// column for each rank of its domain. At the top, each rank owns the one row that is its result.
pub fn build_alltoall(builder: &mut Builder) {
    let (plan, block) = (builder.plan, builder.plan.block);
    builder.build_rounds(None, |rounds, route| {
        let (ownership, hierarchy) = (route.ownership, route.ownership.hierarchy);
        let (receivers, first_slices) = hierarchy.get_slice_order();
        let (input, matrix) =
            (rounds.reorder(plan.send.span(), receivers), rounds.allocate(plan.size * block));
        rounds.copy(matrix, input);
        let mut matrices: SmallVec<Span, 4> = SmallVec::from([matrix]);
        for level in 1..=route.top {
            rounds.start(ownership.count_slices_per_rank(level - 1) * ownership.count_parts(level));
            let width = ownership.count_slices(route.top) / ownership.count_slices(level);
            let find_row = |slice: usize| first_slices.partition_point(|&first| first < slice * width);
            let mut kept: SmallVec<_, 4> = SmallVec::new();
            for (team, matrix) in route.list_teams(level).zip(std::mem::take(&mut matrices)) {
                let (row_bytes, mut offset) =
                    (get_member_positions(route, team, team.own_index).len() * block, 0);
                for (part, slice) in team.list_slices().enumerate() {
                    let row_count = find_row(slice + 1) - find_row(slice);
                    let (rows, owner) =
                        (matrix.part(offset, row_count * row_bytes), team.find_owner(part).1.rank);
                    offset += rows.len();
                    match owner == plan.rank {
                        true => kept.push((team, part, row_count, rows)),
                        false => rounds.send(
                            team.members[team.own_index].ordinal * team.part_count + part,
                            rows,
                            Flow::Copied,
                            [owner],
                        ),
                    }
                }
            }
            for (team, part, row_count, own_rows) in kept {
                let (member_count, first) = (team.members.len(), get_member_positions(route, team, 0).start);
                let column_count = get_member_positions(route, team, member_count - 1).end - first;
                let is_result = level == route.top && row_count > 0 && hierarchy.order.layout.is_none();
                let matrix = if is_result {
                    plan.receive.span()
                } else {
                    rounds.allocate(row_count * column_count * block)
                };
                for index in (team.own_index..member_count).chain(0..team.own_index).filter(|_| row_count > 0)
                {
                    let (columns, member) = (get_member_positions(route, team, index), team.members[index]);
                    let layout =
                        Layout::strided(columns.start - first, columns.len(), row_count, column_count);
                    let destination =
                        rounds.builder.schedule.arena.make_view(matrix, Arc::new(layout), block);
                    match index == team.own_index {
                        true => rounds.copy(destination, own_rows),
                        false => {
                            _ = rounds.receive(
                                member.rank,
                                member.ordinal * team.part_count + part,
                                destination,
                            )
                        }
                    }
                }
                matrices.push(matrix);
            }
        }
        rounds.start(0);
        let result = rounds.reorder(plan.receive.span(), &hierarchy.order);
        rounds.copy(result, matrices[0]);
    });
}
