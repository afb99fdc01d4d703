//! Estimates of the time of one round of communication, from a few figures of the machine.

use super::policy::FLAG_LINE_BYTES;
use super::{MachineFigures, Tuning};
use crate::topology::{Distance, Hierarchies};
use crate::transport::layout::CACHE_LINE_BYTES;

/// The bytes that share a cache line with the flag of a first cell.
pub const FIRST_LINE_BYTES: usize = 32;
/// About this many calls pass before a sender must check that its readers have finished one.
const CALLS_PER_SLOT_CHECK: f64 = 16.0;

/// How a reader finds its bytes.
#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    /// The inline algorithm, with a payload of this many blocks.
    Inline(usize),
    FirstCell,
    SecondCell,
    /// A table of this many cells, in the slot.
    SlotTable(usize),
    /// A table of this many cells, in a staging buffer if it is too long for the slot.
    Table(usize),
}

/// What the busiest rank and the busiest links do in one round. Arrays count by [`Distance`].
#[derive(Clone, Copy)]
pub struct Round {
    pub path: Path,
    /// In each transfer.
    pub bytes: f64,
    pub reads: [f64; 3],
    pub write_count: f64,
    /// Of one transfer, or of one table.
    pub readers: [f64; 3],
    /// Those of the readers that share a cache.
    pub readers_per_cache: f64,
    /// The transfers through the link of a cache, and through that of a node.
    pub link_loads: [f64; 2],
    /// The nodes whose links have that load. An alltoall counts one, since its algorithms all move the same bytes.
    pub busy_node_count: f64,
    pub reduces: bool,
}

/// `count` at `distance`, and none at the others.
pub fn place_at(distance: Distance, count: f64) -> [f64; 3] {
    std::array::from_fn(|index| if index == distance as usize { count } else { 0.0 })
}

/// A machine and a group on it.
pub struct CostModel<'a> {
    pub tuning: &'a Tuning,
    pub topology: &'a Hierarchies,
    pub size: usize,
    pub slot_capacity: usize,
}

impl CostModel<'_> {
    /// The time of `round` in nanoseconds.
    pub fn estimate(&self, round: Round) -> f64 {
        let Round {
            path, bytes, reads, write_count, readers, readers_per_cache, link_loads, reduces, ..
        } = round;
        let MachineFigures { latency_ns, read_gbs, local_gbs, link_gbs, overlap, step_ns, .. } =
            self.tuning.figures;
        let exceeds = |count: usize, limit: usize| bytes * count as f64 > limit as f64;
        let exceeds_slot = |cell_count: usize| {
            exceeds(cell_count, self.slot_capacity.saturating_sub(FLAG_LINE_BYTES * cell_count))
        };
        let (flag_count, flag_line_bytes, is_staged) = match path {
            Path::Inline(block_count) => (1.0, FIRST_LINE_BYTES / block_count.max(1), false),
            Path::FirstCell => (1.0, FIRST_LINE_BYTES, exceeds(1, self.slot_capacity)),
            Path::SecondCell => (1.0, FLAG_LINE_BYTES, exceeds(1, FLAG_LINE_BYTES)),
            Path::SlotTable(cell_count) | Path::Table(cell_count) => {
                (2.0, FLAG_LINE_BYTES, exceeds_slot(cell_count))
            }
        };
        let is_with_flag = !exceeds(1, flag_line_bytes);
        // Blocks that are too long to be inline in their table are acked separately.
        let shares_acks = !matches!(path, Path::Table(count) if exceeds(1, self.tuning.select_schedule_policy(count).table_inline_bytes));
        let weigh = |counts: [f64; 3], weights: [f64; 3]| {
            (0..3).map(|index| counts[index] * weights[index]).sum::<f64>()
        };
        let read_count = weigh(reads, [1.0; 3]);
        let step_ns = if matches!(path, Path::Inline(_)) { 0.0 } else { step_ns };
        // A staged transfer needs an ack, and the acks of one transfer are serialized.
        let misses = flag_count / overlap + f64::from(u8::from(!is_with_flag) + u8::from(is_staged));
        let ack_latency_ns =
            latency_ns.map(|latency| latency_ns[0] + (latency - latency_ns[0]) / readers_per_cache);
        let ack_ns = if is_staged && shares_acks { weigh(readers, ack_latency_ns) } else { 0.0 };
        let slot_ns = weigh(readers, latency_ns) / overlap / CALLS_PER_SLOT_CHECK;
        let farthest_ns = (0..3).rfind(|&index| reads[index] > 0.0).map_or(0.0, |index| latency_ns[index]);
        let first_ns = farthest_ns * (1.0 - 1.0 / overlap);
        let copy_ns = bytes
            * (weigh(reads, read_gbs.map(f64::recip))
                + if reduces { (read_count + 1.0) / local_gbs } else { 0.0 });
        let core_ns = weigh(reads, latency_ns) * misses + read_count * step_ns + copy_ns;
        let [cache_link_ns, node_link_ns] = [0, 1].map(|index| bytes * link_loads[index] / link_gbs[index]);
        // The links between nodes also serve memory and other jobs, so long data counts even where it is not the limit.
        let flag_bytes = if is_with_flag { 0.0 } else { (flag_count + 1.0) * CACHE_LINE_BYTES as f64 };
        let node_traffic_ns = round.busy_node_count * (bytes + flag_bytes) * link_loads[1] / link_gbs[1];
        let wait_ns = if read_count > 0.0 { core_ns / read_count - copy_ns / read_count } else { 0.0 };
        // Reusing a staging buffer takes a look at its acks.
        let buffer_count = if shares_acks && matches!(path, Path::Table(_)) { 1.0 } else { write_count };
        let reuse_ns = if is_staged { buffer_count * farthest_ns / overlap } else { 0.0 };
        write_count * (step_ns + bytes / local_gbs)
            + reuse_ns
            + slot_ns
            + first_ns
            + core_ns.max(cache_link_ns.max(node_link_ns) + wait_ns).max(ack_ns)
            + node_traffic_ns
    }

    /// The time of a private copy of `bytes`.
    pub fn estimate_copy(&self, bytes: f64) -> f64 {
        bytes / self.tuning.figures.local_gbs
    }

    /// A rank's peers, by distance.
    pub fn count_peers(&self) -> [f64; 3] {
        let Hierarchies { cache_size, node_size, is_pinned, .. } = *self.topology;
        let near_count = if is_pinned { cache_size } else { 1 };
        [near_count - 1, node_size - near_count, self.size - node_size].map(|count| count as f64)
    }

    /// The ranks in a cache, and in a node.
    pub fn get_domain_sizes(&self) -> [f64; 2] {
        [self.topology.cache_size, self.topology.node_size].map(|size| size as f64)
    }

    /// The ranks outside a cache, and outside a node.
    fn count_outsiders(&self) -> [f64; 2] {
        self.get_domain_sizes().map(|size| self.size as f64 - size)
    }

    /// A round in which one rank reads `bytes` from every other.
    pub fn make_all_to_one(&self, path: Path, bytes: f64) -> Round {
        let (reads, link_loads) = (self.count_peers(), self.count_outsiders());
        let readers_per_cache = self.count_peers()[0] + 1.0;
        Round {
            path,
            bytes,
            reads,
            write_count: 1.0,
            readers: [0.0; 3],
            readers_per_cache,
            link_loads,
            busy_node_count: 1.0,
            reduces: false,
        }
    }

    /// A round in which every rank reads the same `bytes` from every other.
    pub fn make_allgather(&self, path: Path, bytes: f64) -> Round {
        let busy_node_count = self.size as f64 / self.topology.node_size as f64;
        Round { readers: self.count_peers(), busy_node_count, ..self.make_all_to_one(path, bytes) }
    }

    /// A round in which every rank reads `bytes` of its own from every other.
    pub fn make_alltoall(&self, path: Path, bytes: f64) -> Round {
        let link_loads = [0, 1].map(|index| self.count_outsiders()[index] * self.get_domain_sizes()[index]);
        Round { write_count: self.size as f64 - 1.0, link_loads, ..self.make_allgather(path, bytes) }
    }

    /// A round in which every rank reads `bytes` of its own from one rank.
    pub fn make_scatter(&self, path: Path, bytes: f64) -> Round {
        let farthest = (0..3).rfind(|&index| self.count_peers()[index] > 0.0);
        let reads = std::array::from_fn(|index| f64::from(u8::from(Some(index) == farthest)));
        Round {
            reads,
            write_count: self.size as f64 - 1.0,
            busy_node_count: 1.0,
            ..self.make_allgather(path, bytes)
        }
    }

    /// A round in which every rank reads the same `bytes` from one rank.
    pub fn make_broadcast(&self, path: Path, bytes: f64) -> Round {
        let link_loads =
            [0, 1].map(|index| (self.count_outsiders()[index] / self.get_domain_sizes()[index]).ceil());
        Round { write_count: 1.0, link_loads, ..self.make_scatter(path, bytes) }
    }
}
