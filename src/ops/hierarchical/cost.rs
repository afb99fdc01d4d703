//! Estimates of the time of each pass, in nanoseconds.

use crate::ops::cost::{CostModel, Path, Round, place_at};
use crate::ops::policy::FLAG_LINE_BYTES;
use crate::topology::{Distance, Level, Ownership};

/// A pattern on a machine.
pub struct PatternCosts<'a> {
    pub model: &'a CostModel<'a>,
    pub ownership: Ownership<'a>,
}

impl PatternCosts<'_> {
    fn sum_levels(&self, last: usize, estimate: impl Fn(usize, &Level) -> f64) -> f64 {
        (1..=last).zip(&self.ownership.hierarchy.levels).map(|(number, level)| estimate(number, level)).sum()
    }

    fn get_top(&self) -> usize {
        self.ownership.hierarchy.levels.len()
    }

    fn count_ranks(&self, level: usize) -> f64 {
        if level == 0 { 1.0 } else { self.ownership.hierarchy.get_level(level).rank_count as f64 }
    }

    /// The cells for reducing or scattering up.
    fn count_cells_up(&self, last: usize) -> usize {
        let ownership = &self.ownership;
        let count_cells = |level| {
            ownership.count_slices_per_rank(level - 1)
                * ownership.count_parts(level)
                * ownership.count_cells_per_part(level)
        };
        (1..=last).filter(|&level| !ownership.shares_cells_with_level_below(level)).map(count_cells).sum()
    }

    /// The path of a call on a vector of `bytes` that uses `cell_count` cells, and then shares it down.
    fn select_path(&self, cell_count: usize, bytes: f64, is_for_all: bool) -> Path {
        let Ownership { splitting_count, last_owning_level, .. } = self.ownership;
        let last = splitting_count + usize::from(is_for_all && last_owning_level > splitting_count);
        match (cell_count, (1..=last).map(|level| self.ownership.count_slices_per_rank(level)).sum()) {
            (0, 1) | (1, 0) => Path::FirstCell,
            (1, 1) if splitting_count == 0 && bytes <= FLAG_LINE_BYTES as f64 => Path::FirstCell,
            (up_count, down_count) => Path::SlotTable(up_count + down_count),
        }
    }

    /// An allreduce or a barrier, or else a reduce.
    pub fn estimate_reduction(&self, bytes: f64, is_for_all: bool) -> f64 {
        let path = self.select_path(self.count_cells_up(self.get_top()), bytes, is_for_all);
        self.estimate_reduce_up(path, bytes) + self.estimate_share_down(path, bytes, is_for_all)
    }

    pub fn estimate_reduce_scatter(&self, bytes: f64) -> f64 {
        if self.ownership.last_owning_level < self.get_top() {
            return self.estimate_reduction(bytes * self.model.size as f64, true);
        }
        let path = Path::SlotTable(self.count_cells_up(self.get_top()) + self.count_top_blocks() as usize);
        self.estimate_reduce_up(path, bytes * self.model.size as f64)
            + self.estimate_redistribution(path, bytes, false)
    }

    pub fn estimate_broadcast(&self, bytes: f64) -> f64 {
        let path = self.select_path(self.count_cells_up(self.ownership.splitting_count), bytes, true);
        self.estimate_scatter_up(path, bytes) + self.estimate_share_down(path, bytes, true)
    }

    /// An allgather, or else a gather.
    pub fn estimate_gather(&self, bytes: f64, is_for_all: bool) -> f64 {
        if !is_for_all && self.ownership.splitting_count == 0 {
            return self.estimate_aggregation(bytes, true);
        }
        let total = bytes * self.model.size as f64;
        let path = self.select_path(1, total, is_for_all);
        self.estimate_redistribution(path, bytes, true) + self.estimate_share_down(path, total, is_for_all)
    }

    /// A scatter, which no level splits.
    pub fn estimate_scatter(&self, bytes: f64) -> f64 {
        self.estimate_aggregation(bytes, false)
    }

    /// The most blocks that a rank owns at the top.
    fn count_top_blocks(&self) -> f64 {
        self.divide(self.model.size as f64, self.get_top()).ceil()
            * self.ownership.count_slices_per_rank(self.get_top()) as f64
    }

    /// A round at level `number` in which each owner reads `read_count` transfers, and writes one for one reader.
    fn make_round(&self, path: Path, number: usize, bytes: f64, read_count: f64) -> Round {
        let Ownership { hierarchy, splitting_count, last_owning_level, .. } = self.ownership;
        let distance = hierarchy.get_level(number).distance;
        // The owners in a child are the ranks of one domain of the last splitting level.
        let owner_count = self.count_ranks(splitting_count.min(number - 1));
        let density = owner_count / self.count_ranks(last_owning_level.min(number - 1));
        let mut link_loads =
            self.model.get_domain_sizes().map(|size| read_count * owner_count.min(size).max(density * size));
        for (load, limit) in link_loads.iter_mut().zip([Distance::Near, Distance::Far]) {
            *load = if distance > limit { *load } else { 0.0 };
        }
        let leading_level = if number > splitting_count { number.min(last_owning_level) } else { 0 };
        let ranks_per_busy_node = self.count_ranks(leading_level).max(self.model.get_domain_sizes()[1]);
        let (reads, readers) = (place_at(distance, read_count), place_at(distance, 1.0));
        Round {
            path,
            bytes,
            reads,
            write_count: 1.0,
            readers,
            readers_per_cache: 1.0,
            link_loads,
            busy_node_count: self.model.size as f64 / ranks_per_busy_node,
            reduces: false,
        }
    }

    /// The bytes in a slice at level `number` of a vector of `bytes`.
    fn divide(&self, bytes: f64, number: usize) -> f64 {
        bytes / self.ownership.count_slices(number) as f64
    }

    /// The transfers that an owner reads from the other members of its teams.
    fn count_reads(&self, number: usize, level: &Level) -> f64 {
        match number <= self.ownership.splitting_count {
            true => level.reads_per_rank as f64,
            false => (self.ownership.count_slices_per_rank(number) * (level.fan_in - 1)) as f64,
        }
    }

    /// Reducing a vector of `bytes` to the top.
    fn estimate_reduce_up(&self, path: Path, bytes: f64) -> f64 {
        self.sum_levels(self.get_top(), |number, level| {
            let block_count = if bytes > 0.0 { level.block_count as f64 } else { 1.0 };
            let read_count = self.count_reads(number, level) * block_count;
            let mut round = Round {
                reduces: true,
                ..self.make_round(path, number, self.divide(bytes, number), read_count)
            };
            round.write_count =
                if number <= self.ownership.splitting_count { read_count } else { block_count };
            if number > self.ownership.last_owning_level {
                round.readers = place_at(level.distance, level.fan_in as f64 - 1.0);
            } else if number == 1 && round.write_count == 1.0 {
                round.path = Path::FirstCell;
            }
            self.model.estimate(round)
        })
    }

    /// Sharing a vector of `bytes` from the top, with all ranks or else with only the root.
    fn estimate_share_down(&self, path: Path, bytes: f64, is_for_all: bool) -> f64 {
        let last = if is_for_all { self.ownership.last_owning_level } else { self.ownership.splitting_count };
        self.sum_levels(last, |number, level| {
            let (mut round, write_count) = (
                self.make_round(path, number, self.divide(bytes, number), self.count_reads(number, level)),
                self.ownership.count_slices_per_rank(number) as f64,
            );
            if number > self.ownership.splitting_count {
                round.reads = place_at(level.distance, write_count);
            }
            let readers = place_at(level.distance, if is_for_all { level.fan_in as f64 - 1.0 } else { 1.0 });
            self.model.estimate(Round { write_count, readers, ..round })
        })
    }

    /// Scattering a vector of `bytes` from the root to the owners at the top.
    fn estimate_scatter_up(&self, path: Path, bytes: f64) -> f64 {
        self.sum_levels(self.ownership.splitting_count, |number, level| {
            let write_count = self.count_reads(number, level);
            let reads = place_at(level.distance, level.slices_per_rank as f64);
            self.model.estimate(Round {
                reads,
                write_count,
                ..self.make_round(path, number, self.divide(bytes, number), write_count)
            })
        })
    }

    /// Moving blocks of `bytes` from their ranks to the owners at the top, or else back.
    fn estimate_redistribution(&self, path: Path, bytes: f64, is_upwards: bool) -> f64 {
        let (top, count) = (self.get_top(), self.count_top_blocks());
        let distance = self.ownership.hierarchy.get_level(top).distance;
        let round = self.make_round(path, top, bytes, count);
        self.model.estimate(match is_upwards {
            true => round,
            false => Round { reads: place_at(distance, 1.0), write_count: count, ..round },
        })
    }

    /// Gathering blocks of `bytes`, or else scattering them.
    fn estimate_aggregation(&self, bytes: f64, is_gather: bool) -> f64 {
        let cell_count = self.ownership.hierarchy.levels.iter().map(|level| level.fan_in).sum();
        let path = if is_gather { Path::FirstCell } else { Path::SlotTable(cell_count) };
        self.sum_levels(self.get_top(), |number, level| {
            let count = level.fan_in as f64 - 1.0;
            let round = self.make_round(path, number, bytes * self.count_ranks(number - 1), count);
            self.model.estimate(match is_gather {
                true => round,
                false => Round { reads: place_at(level.distance, 1.0), write_count: count, ..round },
            })
        }) + self.estimate_reordering(bytes)
    }

    /// An alltoall with blocks of `bytes`.
    pub fn estimate_alltoall(&self, bytes: f64) -> f64 {
        let (total, path) =
            (bytes * self.model.size as f64, Path::SlotTable(self.count_cells_up(self.get_top())));
        self.sum_levels(self.get_top(), |number, level| {
            let (count, bytes) =
                (self.count_reads(number, level), self.divide(total, number) * self.count_ranks(number - 1));
            self.model.estimate(Round {
                write_count: count,
                busy_node_count: 1.0,
                ..self.make_round(path, number, bytes, count)
            }) + self.model.estimate_copy(bytes)
        }) + self.model.estimate_copy(total)
            + self.estimate_reordering(bytes)
    }

    fn estimate_reordering(&self, bytes: f64) -> f64 {
        let is_needed = self.ownership.hierarchy.order.layout.is_some();
        if is_needed { self.model.estimate_copy(bytes * self.model.size as f64) } else { 0.0 }
    }
}
