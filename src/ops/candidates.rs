//! The algorithms that apply to a call among ranks that have a CPU each, and their estimated costs.

use std::ops::RangeInclusive;

use super::Tuning;
use super::cost::{CostModel, FIRST_LINE_BYTES, Path, Round};
use super::hierarchical::PatternCosts;
use crate::topology::{Ownership, Pattern};
use crate::transport::{Algorithm, Collective, GroupInfo};

/// A pattern does not apply if an irregular topology would give one rank more slices than this.
const MAX_SLICES_PER_RANK: usize = 64;
/// Longer data is not aggregated, which bounds the scratch memory of a call.
const MAX_AGGREGATED_BYTES: f64 = (2 << 20) as f64;
/// A tree of one fixed shape takes about this much longer than the best shape.
const FIXED_SHAPE_PENALTY: f64 = 1.1;

/// An algorithm, with its pattern if it is hierarchical.
pub type Choice = (Algorithm, Pattern);

/// The patterns that a hierarchical algorithm can use.
#[derive(Clone, Copy, PartialEq)]
pub enum Patterns {
    /// No level splits.
    Leading,
    /// All levels split.
    Splitting,
    /// Any number of levels split.
    Mixed,
    /// Any number also replicate.
    Replicating,
}

/// The algorithms that apply to one call, and their costs.
pub struct Candidates<'a> {
    pub model: CostModel<'a>,
    /// The length of a block.
    pub bytes: f64,
    /// The order of the ranks matters.
    reduces: bool,
    can_run_inline: bool,
    costs: Vec<(f64, Choice)>,
}

impl Candidates<'_> {
    pub fn add(&mut self, algorithm: Algorithm, cost: f64) {
        self.costs.push((cost, (algorithm, Pattern::NONE)));
    }

    /// Adds `algorithm`, which is the single `round`, and its inline form if the payload of `block_count` blocks fits.
    pub fn add_direct(&mut self, algorithm: Algorithm, round: Round, block_count: usize) {
        if self.can_run_inline && self.bytes * block_count as f64 <= self.model.slot_capacity as f64 {
            self.add(
                Algorithm::Inline,
                self.model.estimate(Round { path: Path::Inline(block_count), ..round }),
            );
        }
        self.add(algorithm, self.model.estimate(round));
    }

    /// As [`Self::add_hierarchical`], for an algorithm that needs scratch memory for the blocks of all ranks.
    pub fn add_aggregating(&mut self, patterns: Patterns, estimate: impl Fn(&PatternCosts) -> f64) {
        let is_forced = self.model.tuning.algorithm == Some(Algorithm::Hierarchical);
        if is_forced || self.bytes * self.model.size as f64 <= MAX_AGGREGATED_BYTES {
            self.add_hierarchical(patterns, estimate);
        }
    }

    /// Adds the tree algorithm if the bytes travel with their flags. It is then like the best pattern in which all levels
    /// lead, with a fixed shape and far fewer instructions.
    pub fn add_tree(&mut self, estimate: impl Fn(&PatternCosts) -> f64) {
        let hierarchies = self.model.topology.candidates.iter();
        let costs = hierarchies.filter(|hierarchy| !self.reduces || hierarchy.order.layout.is_none()).map(
            |hierarchy| {
                estimate(&PatternCosts {
                    model: &self.model,
                    ownership: Ownership::new(hierarchy, Pattern::NONE, None),
                })
            },
        );
        if let Some(cost) = costs.min_by(f64::total_cmp).filter(|_| self.bytes <= FIRST_LINE_BYTES as f64) {
            self.add(Algorithm::Tree, cost * FIXED_SHAPE_PENALTY);
        }
    }

    /// Adds the hierarchical algorithm with each of `patterns`.
    pub fn add_hierarchical(&mut self, patterns: Patterns, estimate: impl Fn(&PatternCosts) -> f64) {
        for (index, hierarchy) in (0..).zip(&self.model.topology.candidates) {
            let top = hierarchy.levels.len() as u8;
            let splitting_counts: RangeInclusive<u8> = match patterns {
                _ if self.reduces && hierarchy.order.layout.is_some() => continue,
                Patterns::Splitting => top..=top,
                _ if self.bytes == 0.0 || patterns == Patterns::Leading => 0..=0,
                _ => 0..=top,
            };
            for splitting_count in splitting_counts {
                for replicating_count in
                    0..=if patterns == Patterns::Replicating { top - splitting_count } else { 0 }
                {
                    let pattern = Pattern { hierarchy: index, splitting_count, replicating_count };
                    let ownership = Ownership::new(hierarchy, pattern, None);
                    if ownership.count_slices_per_rank(top.into()) <= MAX_SLICES_PER_RANK {
                        let cost = estimate(&PatternCosts { model: &self.model, ownership });
                        let level_ns = f64::from(top) * self.model.tuning.figures.level_ns;
                        self.costs.push((cost + level_ns, (Algorithm::Hierarchical, pattern)));
                    }
                }
            }
        }
    }
}

/// The choices for a call with their estimated times in nanoseconds, fastest first.
pub fn estimate_candidates(
    (collective, list_costs): (Collective, fn(&mut Candidates)),
    (group, tuning): (&GroupInfo, &Tuning),
    bytes: usize,
    slot_capacity: usize,
) -> Vec<(f64, Choice)> {
    let mut candidates = Candidates {
        model: CostModel { tuning, topology: group.get_hierarchies(), size: group.size(), slot_capacity },
        bytes: bytes as f64,
        reduces: collective.reduces(),
        can_run_inline: Algorithm::Inline.serves(collective),
        costs: Vec::new(),
    };
    list_costs(&mut candidates);
    let mut costs = candidates.costs;
    let is_forced = |(_, (algorithm, _)): &(f64, Choice)| tuning.algorithm == Some(*algorithm);
    if costs.iter().any(is_forced) {
        costs.retain(is_forced);
    }
    for (cost, _) in costs.iter_mut().filter(|(_, (algorithm, _))| *algorithm != Algorithm::Inline) {
        *cost += tuning.figures.schedule_ns;
    }
    costs.sort_by(|a, b| a.0.total_cmp(&b.0));
    costs
}
