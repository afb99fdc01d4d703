//! The state of one collective call, from its validation to its last step.

use super::broadcast::build as build_broadcast;
use super::inline::Inline;
use super::pair::Pair;
use super::scatter_allgather::RootSearch;
use super::{Builder, Call, Choice, Plan, Prologue, Tuning};
use crate::Result;
use crate::buffer::BufferScratch;
use crate::schedule::Schedule;
use crate::transport::{Algorithm, CallContext, GroupInfo, Memory};

/// What a call's next poll runs.
pub enum Machine {
    /// `None` until the call is posted.
    Inline(Option<Inline>),
    Pair(Pair),
    RootSearch(RootSearch),
    Schedule,
}

/// One call. It is reused for later calls, so that they do not allocate.
pub struct CollectiveCall {
    pub plan: Plan,
    pub machine: Machine,
    pub schedule: Schedule,
    pub checks: BufferScratch,
    /// Its sequence number, once it has a slot.
    pub number: Option<u64>,
}

impl CollectiveCall {
    /// See [`Schedule::with_capacity`].
    pub fn with_capacity(rank_count: usize) -> Box<Self> {
        let (schedule, checks) = (Schedule::with_capacity(rank_count), BufferScratch::for_ranks(rank_count));
        Box::new(Self { plan: Plan::EMPTY, machine: Machine::Schedule, schedule, checks, number: None })
    }

    /// Validates `call` and builds its schedule. A slot holds `slot_capacity` bytes inline.
    pub fn prepare(
        &mut self,
        call: &Call,
        (group, tuning): (&GroupInfo, &Tuning),
        slot_capacity: usize,
        select: impl FnOnce(usize) -> Choice,
    ) -> Result<()> {
        let Self { plan, schedule, checks, .. } = self;
        let definition = call.collective.get_definition();
        definition.plan_call(plan, (call.collective, call), group, checks, select)?;
        self.number = None;
        if plan.algorithm == Algorithm::Inline {
            self.machine = Machine::Inline(None);
            return Ok(());
        }
        schedule.reset(plan.get_flat_partners(), tuning.select_schedule_policy(plan.size));
        let mut builder =
            Builder { schedule, prologue: Prologue::None, plan, tuning, group, slot_capacity, cell_count: 0 };
        (definition.build)(&mut builder);
        self.machine = match builder.prologue {
            Prologue::None => Machine::Schedule,
            Prologue::Pair => Machine::Pair(Pair::Start),
            Prologue::FindRoot => Machine::RootSearch(RootSearch::default()),
        };
        Ok(())
    }

    /// An estimate of the bytes that the call leaves staged for its peers, beyond a slot's `slot_capacity`.
    pub fn count_staged_bytes(&self, slot_capacity: usize) -> usize {
        match self.machine {
            Machine::Inline(_) => Inline::count_staged_bytes(&self.plan, slot_capacity),
            _ => self.schedule.sent_bytes,
        }
    }

    /// Posts the call if necessary, and advances it. Returns true, once, when it has finished.
    #[inline]
    pub fn poll(&mut self, call: &mut CallContext<impl Memory>, tuning: &Tuning) -> Result<bool> {
        let Self { plan, machine, schedule, .. } = self;
        match machine {
            Machine::Schedule => {}
            Machine::Inline(Some(inline)) => return inline.poll(call, plan, tuning, &mut schedule.scratch),
            Machine::Inline(None) => {
                *machine = Machine::Inline(Some(Inline::start(call, plan, tuning)?));
                return self.poll(call, tuning);
            }
            Machine::Pair(pair) => {
                if let Some(is_finished) = pair.poll(call, plan, tuning, schedule)? {
                    return Ok(is_finished);
                }
            }
            Machine::RootSearch(search) => {
                let Some(root) = search.poll(call)? else { return Ok(false) };
                (plan.root, schedule.partners) = (root, None);
                let (prologue, group, slot_capacity) =
                    (Prologue::None, call.group, call.channel.get_inline_capacity());
                build_broadcast(&mut Builder {
                    schedule,
                    prologue,
                    plan,
                    tuning,
                    group,
                    slot_capacity,
                    cell_count: 0,
                });
            }
        }
        *machine = Machine::Schedule;
        schedule.poll(call)
    }

    /// The current phase, for diagnostics.
    pub fn get_phase(&self) -> &'static str {
        match self.machine {
            _ if self.number.is_none() => "WaitingForSlot",
            Machine::Inline(_) => "Collect",
            Machine::Pair(_) => "Reduce",
            Machine::RootSearch(_) => "Probe",
            Machine::Schedule => self.schedule.get_phase(),
        }
    }
}
