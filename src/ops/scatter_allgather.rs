//! The large-message broadcast of Open MPI's former `bcol/basesmuma`: a binomial scatter, then an allgather by
//! recursive doubling, so that no single rank's memory is the bottleneck.
//!
//! Cells `0..levels` of a rank's table are for its children, cell `levels` is for the extra rank or its proxy, and
//! the rest are for the allgather. In the any-root form, its second cell first names the root.

use std::ops::Range;

use super::{Builder, Flow};
use crate::Result;
use crate::schedule::Schedule;
use crate::topology::Hypercube;
use crate::transport::{CallContext, CellIndex, Memory, Partners};

/// The state of this rank's claim to be the root of an any-root broadcast.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Claim {
    #[default]
    None,
    /// The caller is filling the buffer.
    Filling,
    /// The buffer holds the message. The election follows once the call has its slot.
    Candidate,
}

/// The first phase of an any-root broadcast.
#[derive(Default)]
pub struct RootSearch {
    pub claim: Claim,
    is_posted: bool,
}

impl RootSearch {
    /// The root, once this rank has been elected or a neighbour in the hypercube has named it.
    pub(super) fn poll(&mut self, call: &mut CallContext<impl Memory>) -> Result<Option<usize>> {
        let (rank, size, signal) = (call.group.rank, call.group.size(), call.get_own_cell(CellIndex::Second));
        if !std::mem::replace(&mut self.is_posted, true) {
            call.get_own_cell(CellIndex::First).clear(call.memory);
            signal.clear(call.memory);
            call.post(Partners::All);
        }
        let mut root = match self.claim {
            Claim::Filling => return Ok(None),
            Claim::Candidate => Some(call.channel.elect_root(call.memory, rank, call.number)),
            Claim::None => None,
        };
        let mut neighbours = (0..=size.ilog2()).map(|level| rank ^ 1 << level).filter(|&peer| peer < size);
        while root.is_none()
            && let Some(peer) = neighbours.next()
        {
            root = call.poll_signal(peer)?.filter(|&root| root < size);
        }
        Ok(root.inspect(|&root| signal.signal(call, root)))
    }
}

impl Builder<'_> {
    pub(super) fn add_scatter_allgather(&mut self) {
        let Builder { schedule, plan, tuning, .. } = self;
        let (rank, root, buffer, cube) =
            (plan.rank, plan.root, plan.receive.span(), Hypercube::new(plan.size));
        let slice = |range: Range<usize>| buffer.part(range.start, range.len()).into();
        let send = |schedule: &mut Schedule, cell, range: Range<usize>, earlier_steps| {
            let policy = tuning.select_policy(Flow::Copied, range.len(), 1, 2);
            schedule.after(earlier_steps).send(CellIndex::Table(cell), slice(range), policy);
        };
        // A leaf also pulls its parent's part, which is the first doubling step.
        let get_scatter_range = |child, level: usize| match level == cube.levels {
            true => 0..buffer.len(),
            false => cube.compute_byte_range(child, level.max(1), buffer.len()),
        };
        // A rank does not pull a block that it scattered itself.
        let get_missing_range = |rank: usize, level| match cube.compute_level(rank, root) > level {
            true => 0..0,
            false => cube.compute_byte_range(rank ^ 1 << level, level, buffer.len()),
        };
        let level = if cube.is_extra(rank) { cube.levels } else { cube.compute_level(rank, root) };
        if rank != root {
            let part = slice(get_scatter_range(rank, level));
            schedule.receive(rank ^ 1 << level, CellIndex::Table(level), part);
        }
        // An extra root's only child is its proxy.
        let child_levels =
            if cube.is_extra(rank) { level..level + usize::from(rank == root) } else { 0..level };
        let scatter = schedule.list_steps();
        for level in child_levels.rev() {
            send(schedule, level, get_scatter_range(rank ^ 1 << level, level), scatter.clone());
        }
        if cube.is_extra(rank) {
            return;
        }
        for level in 1..cube.levels {
            let (partner, cell) = (rank ^ 1 << level, cube.levels + level);
            send(schedule, cell, get_missing_range(partner, level), schedule.list_steps());
            schedule.receive(partner, CellIndex::Table(cell), slice(get_missing_range(rank, level)));
        }
        if cube.find_proxy_partner(rank).is_some_and(|extra| extra != root) {
            send(schedule, cube.levels, 0..buffer.len(), schedule.list_steps());
        }
    }
}
