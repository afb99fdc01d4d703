//! The passes that copy slices of a vector, and the collectives that need no others.

use super::rounds::{Rounds, Route};
use super::slicing::{Slicing, get_part, list_segments};
use crate::buffer::Span;
use crate::ops::{Builder, Flow, Plan};
use crate::topology::Team;

/// The members of a team that need the parts of its slice.
#[derive(Clone, Copy, PartialEq)]
pub enum Recipients {
    All,
    /// The one whose domain contains the root.
    Root,
    AllButRoot,
}

impl Recipients {
    /// Those of the result of a gather or a reduction.
    pub fn of(plan: &Plan) -> Self {
        if plan.shape.has_root { Self::Root } else { Self::All }
    }
}

impl Rounds<'_, '_> {
    /// From the top down, the owners of the parts of each slice of `vector` copy them to `recipients`.
    pub(super) fn share_down(
        &mut self,
        route: &Route,
        vector: Span,
        slicing: &Slicing,
        recipients: Recipients,
    ) {
        if recipients != Recipients::Root {
            self.forward_down(route, vector, slicing);
        }
        for level in (1..=route.ownership.splitting_count).rev() {
            self.start(route.ownership.count_slices_per_rank(level));
            let slice_count = route.ownership.count_slices(level);
            for team in route.list_teams(level) {
                let is_recipient = |index: usize| match recipients {
                    Recipients::All => true,
                    Recipients::Root => team.root_index == Some(index),
                    Recipients::AllButRoot => team.root_index != Some(index),
                };
                let get_bytes = |slice| get_part(vector, slicing.locate_slice(slice, slice_count));
                let parts = team.list_slices().zip(0..).map(|(slice, part)| (slice, team.find_owner(part)));
                for (slice, (_, owner)) in parts.clone().filter(|(_, (index, _))| *index == team.own_index) {
                    let readers = (0..team.members.len())
                        .filter(|&index| index != team.own_index && is_recipient(index));
                    self.send(
                        owner.ordinal,
                        get_bytes(slice),
                        Flow::Copied,
                        readers.map(|index| team.members[index].rank),
                    );
                }
                // Each member starts with the part after its own, so that no owner is read by all at once.
                let first_part = team.own_index + 1;
                for (slice, (index, owner)) in parts.clone().skip(first_part).chain(parts.take(first_part)) {
                    if index != team.own_index && is_recipient(team.own_index) {
                        self.receive(owner.rank, owner.ordinal, get_bytes(slice));
                    }
                }
            }
        }
    }

    /// Over all leading levels at once, each rank receives a slice from its leader and forwards it to those it leads.
    fn forward_down(&mut self, route: &Route, vector: Span, slicing: &Slicing) {
        let levels = route.ownership.splitting_count + 1..route.ownership.last_owning_level + 1;
        if levels.is_empty() {
            return;
        }
        self.start_with_length(route.ownership.count_slices_per_rank(levels.start), vector.len());
        for lowest in route.list_teams(levels.start) {
            let bytes = get_part(
                vector,
                slicing.locate_slice(lowest.slice, route.ownership.count_slices(levels.start)),
            );
            let teams =
                route.teams.iter().filter(|team| levels.contains(&team.level) && team.slice == lowest.slice);
            let (own, is_led) =
                (lowest.members[lowest.own_index], |team: &&Team| team.find_owner(0).0 == team.own_index);
            let leader = teams.clone().find(|team| !is_led(team)).map(|team| team.find_owner(0).1);
            let receive = leader.map_or(0..0, |leader| self.receive(leader.rank, leader.ordinal, bytes));
            let members = teams.filter(is_led).flat_map(|team| &team.members).map(|member| member.rank);
            self.forward(receive, own.ordinal, bytes, Flow::Copied, members.filter(|&rank| rank != own.rank));
        }
    }

    /// In the domains that contain the root, from the bottom up, the parts of each slice go to their owners.
    fn scatter_up(&mut self, route: &Route, vector: Span, slicing: &Slicing) {
        for level in 1..=route.ownership.splitting_count {
            self.start(route.ownership.count_slices_per_rank(level - 1) * route.ownership.count_parts(level));
            let slice_count = route.ownership.count_slices(level);
            for team in route.list_teams(level) {
                let Some(root_index) = team.root_index else { continue };
                let source = team.members[root_index];
                for (part, slice) in team.list_slices().enumerate() {
                    let (bytes, cell) = (
                        get_part(vector, slicing.locate_slice(slice, slice_count)),
                        source.ordinal * team.part_count + part,
                    );
                    match team.find_owner(part) {
                        (index, _) if index == root_index => {}
                        (_, owner) if team.own_index == root_index => {
                            self.send(cell, bytes, Flow::Copied, [owner.rank])
                        }
                        (index, _) if index == team.own_index => _ = self.receive(source.rank, cell, bytes),
                        _ => {}
                    }
                }
            }
        }
    }
}

pub fn build_broadcast(builder: &mut Builder) {
    let (plan, segments) = (builder.plan, list_segments(builder));
    builder.build_rounds(Some(plan.root), |rounds, route| {
        for segment in segments {
            let slicing = Slicing::of_elements(segment.len(), 1, route.ownership.count_slices(route.top));
            let vector = get_part(plan.receive.span(), segment);
            rounds.scatter_up(route, vector, &slicing);
            rounds.share_down(route, vector, &slicing, Recipients::AllButRoot);
        }
    });
}

/// An allgather, or a gather in which the cores of a cache share the reads from other caches.
pub fn build_allgather(builder: &mut Builder) {
    let plan = builder.plan;
    builder.build_rounds(plan.shape.has_root.then_some(plan.root), |rounds, route| {
        let (slicing, slice_count) =
            (Slicing::of_blocks(plan, &plan.receive), route.ownership.count_slices(route.top));
        let (result, len) = (plan.receive.span(), slicing.locate_units(0..plan.size).len());
        let get_block = |vector, rank| get_part(vector, slicing.locate_units(rank..rank + 1));
        let is_at_offset = |rank| {
            let block = plan.get_receive_block(rank).as_span().unwrap_or(Span::EMPTY);
            block.is_empty() || block.as_ptr() == get_block(result, rank).as_ptr()
        };
        let is_packed = !plan.shape.has_counts() || (0..plan.size).all(is_at_offset);
        let vector =
            if is_packed && !plan.is_non_root() { result.part(0, len) } else { rounds.allocate(len) };
        rounds.start(1);
        let owner = route.ownership.find_owner(route.top, 0, slicing.find_slice(plan.rank, slice_count)).rank;
        if owner != plan.rank {
            rounds.send(0, plan.send.span(), Flow::Copied, [owner]);
        }
        for sender in
            route.list_top_slices(plan.rank).flat_map(|slice| slicing.list_units(slice, slice_count))
        {
            match sender == plan.rank {
                true => rounds.copy(get_block(vector, sender), plan.send.span()),
                false => _ = rounds.receive(sender, 0, get_block(vector, sender)),
            }
        }
        rounds.share_down(route, vector, &slicing, Recipients::of(plan));
        rounds.start(0);
        (0..plan.size)
            .filter(|_| !is_packed)
            .for_each(|rank| rounds.copy(plan.get_receive_block(rank), get_block(vector, rank)));
    });
}
