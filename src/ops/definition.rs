//! What each collective's module states about it, and the validation and selection that follow from that.

use smallvec::SmallVec;

use super::candidates::{Candidates, Choice, estimate_candidates};
use super::{BufferCheck, Builder, Call, Partition, Plan, Role, Shape, Tuning};
use crate::buffer::BufferScratch;
use crate::reduce::Representation;
use crate::schedule::ENVELOPE_BYTES;
use crate::topology::Pattern;
use crate::transport::{Algorithm, Collective, GroupInfo, Signature};
use crate::{Error, Result};

/// Within this factor of a length at which a rule changes its algorithm, a trial decides.
const TRIAL_RANGE: usize = 4;

/// A bit for each algorithm.
pub struct AlgorithmSet(u16);

impl AlgorithmSet {
    pub const fn of(algorithms: &[Algorithm]) -> Self {
        match algorithms {
            [first, rest @ ..] => Self(1 << *first as u16 | Self::of(rest).0),
            [] => Self(0),
        }
    }
}

/// Everything that is specific to a collective. The short-call path is compiled once per collective with this as
/// a constant, so the functions that it calls are `#[inline(always)]`.
pub struct Definition {
    pub(super) shape: Shape,
    /// The algorithms that can run it. The v and w forms never run inline.
    pub(super) algorithms: AlgorithmSet,
    /// Validates the buffers of a call, stores them in the plan, and returns the block length in bytes.
    pub(super) check_buffers: fn(&mut BufferCheck, &Call) -> Result<usize>,
    /// Adds the algorithms that apply to a call, with their costs, if it has a model of those.
    pub(super) list_costs: Option<fn(&mut Candidates)>,
    /// The algorithm for a block length without that model, or among two or oversubscribed ranks. A flat call then
    /// runs inline if it fits.
    pub(super) select_default: fn(&Tuning, usize) -> Algorithm,
    /// This rank's role in the flat and inline algorithms.
    pub(super) get_role: fn(&Plan) -> Role,
    /// Adds this rank's steps of any algorithm but the inline one.
    pub(super) build: fn(&mut Builder),
}

impl Definition {
    /// Its v or w form.
    pub(super) const fn with_partition(self, partition: Partition) -> Self {
        Self { shape: Shape { partition, ..self.shape }, ..self }
    }

    #[inline(always)]
    pub(super) fn supports(&self, algorithm: Algorithm) -> bool {
        self.algorithms.0 >> algorithm as u16 & 1 == 1
            && !(algorithm == Algorithm::Inline && self.shape.has_counts())
    }

    /// Whether the costs of its algorithms are estimated.
    #[inline(always)]
    fn uses_costs(&self, tuning: &Tuning) -> bool {
        self.list_costs.is_some()
            && (tuning.has_cost_model() || tuning.algorithm == Some(Algorithm::Hierarchical))
    }

    /// The default algorithms for blocks of `bytes`, and for much shorter and longer ones.
    #[inline(always)]
    fn list_defaults(&self, tuning: &Tuning, bytes: usize) -> [Algorithm; 3] {
        let select = self.select_default;
        [
            select(tuning, bytes),
            select(tuning, bytes / TRIAL_RANGE),
            select(tuning, bytes.saturating_mul(TRIAL_RANGE)),
        ]
    }

    /// The algorithm for blocks of `bytes`, unless it must be chosen from [`Self::list_candidates`]. A slot holds
    /// `slot_capacity` bytes inline.
    #[inline(always)]
    pub fn find_only_algorithm(
        &self,
        tuning: &Tuning,
        bytes: usize,
        slot_capacity: usize,
    ) -> Option<Algorithm> {
        let payload = if self.shape.scatters { bytes.saturating_mul(tuning.size - 1) } else { bytes };
        let pair_limit = tuning.pair_inline_bytes >> u8::from(self.shape.pair_splits_work);
        let limit = if tuning.size == 2 { slot_capacity.max(pair_limit) } else { slot_capacity };
        let fits = self.supports(Algorithm::Inline) && payload <= limit;
        if let Some(forced) = tuning.algorithm.filter(|&forced| self.supports(forced)) {
            std::hint::cold_path();
            if forced != Algorithm::Hierarchical && (forced != Algorithm::Inline || fits) {
                return Some(forced);
            }
        }
        if self.uses_costs(tuning) {
            return None;
        }
        if fits && (self.select_default)(tuning, bytes) == Algorithm::Flat {
            return Some(Algorithm::Inline);
        }
        let [algorithm, shorter, longer] = self.list_defaults(tuning, bytes);
        (shorter == algorithm && longer == algorithm).then_some(algorithm)
    }

    /// The choices for blocks of `bytes`, fastest first, with their estimated times in nanoseconds, or else 0.
    pub fn list_candidates(
        &self,
        (collective, bytes): (Collective, usize),
        (group, tuning): (&GroupInfo, &Tuning),
        slot_capacity: usize,
    ) -> SmallVec<(f64, Choice), 3> {
        let Some(list_costs) = self.list_costs.filter(|_| self.uses_costs(tuning)) else {
            return self
                .list_defaults(tuning, bytes)
                .map(|algorithm| (0.0, (algorithm, Pattern::NONE)))
                .into();
        };
        let estimate =
            |bytes| estimate_candidates((collective, list_costs), (group, tuning), bytes, slot_capacity);
        if !self.shape.has_private_counts() {
            return estimate(bytes).into();
        }
        // Envelopes help only if the blocks are short, which no rank knows. So the direct algorithm comes first, with
        // its cost for the shortest blocks, and a trial decides.
        let is_direct = |(_, (algorithm, _)): &(f64, Choice)| *algorithm != Algorithm::Hierarchical;
        let aggregating = estimate(ENVELOPE_BYTES).into_iter().filter(|candidate| !is_direct(candidate));
        let mut candidates: SmallVec<_, 3> =
            estimate(1).into_iter().filter(is_direct).chain(aggregating).collect();
        candidates
            .extend(candidates.is_empty().then(|| (0.0, ((self.select_default)(tuning, 0), Pattern::NONE))));
        candidates
    }

    /// Validates `call`, and fills `plan` for it. `collective` is the call's, passed so that it can be a constant.
    /// `select` gives the choice for a block length that all ranks share.
    #[inline(always)]
    pub fn plan_call(
        &self,
        plan: &mut Plan,
        (collective, call): (Collective, &Call),
        group: &GroupInfo,
        scratch: &mut BufferScratch,
        select: impl FnOnce(usize) -> Choice,
    ) -> Result<()> {
        let (shape, element, size) = (self.shape, call.element.size(), group.size());
        let (root, reducer) = (shape.has_root.then_some(call.root), call.reducer.filter(|_| shape.reduces));
        *plan =
            Plan { shape, element, reducer, rank: group.rank, size, root: root.unwrap_or(0), ..Plan::EMPTY };
        let reducer_size = call.reducer.as_ref().map(|reducer| reducer.size(Representation::Element));
        let block = if root.is_some_and(|root| root >= size) {
            Err(make_root_error(call.root, size))
        } else if element == 0 {
            Err(Error::invalid("elements of size zero cannot be sent"))
        } else if reducer_size != shape.reduces.then_some(element) {
            Err(Error::invalid(
                "`reducer` must match the element type in a reduction, and be absent otherwise",
            ))
        } else {
            (self.check_buffers)(&mut BufferCheck { plan, group, scratch }, call)
        };
        let block = block.map_err(|error| add_collective_name(call, error))?;
        plan.block = if shape.has_counts() { 0 } else { block };
        let (blocks, has_public_counts) = (
            if shape.scatters { plan.send } else { plan.receive },
            shape.has_counts() && !shape.has_private_counts() && self.list_costs.is_some(),
        );
        let lengths =
            (0..size).filter(|_| has_public_counts).map(move |rank| blocks.get_block(rank, element).len());
        let mean_bytes = if has_public_counts {
            lengths.clone().fold(0, usize::saturating_add).div_ceil(size)
        } else {
            plan.block
        };
        (plan.algorithm, plan.pattern) = select(mean_bytes);
        let is_hashed = has_public_counts && plan.algorithm == Algorithm::Hierarchical;
        let shared_bytes = if is_hashed { Signature::hash_lengths(lengths) } else { plan.block };
        plan.role = (self.get_role)(plan);
        let reduction = reducer.map_or(0, |reducer| reducer.code());
        plan.signature =
            Signature::new(collective, plan.algorithm, reduction, root, call.element, shared_bytes);
        Ok(())
    }
}

#[cold]
fn add_collective_name(call: &Call, error: Error) -> Error {
    Error::invalid(format!("{}: {error}", call.collective))
}

#[cold]
fn make_root_error(root: usize, size: usize) -> Error {
    Error::invalid(format!("root {root} is not one of the {size} ranks"))
}
