//! Building a schedule, and advancing its steps.

use std::ops::Range;

use slab::Slab;

use super::envelope::Envelopes;
use super::reduction::{Operand, Output, Reduction, ReductionScratch};
use super::step::{Action, Dependency, FINISHED, Step};
use crate::Result;
use crate::buffer::{Arena, BufferView, LocalCopy, Span};
use crate::reduce::{Reducer, Representation};
use crate::transport::{
    CallContext, CellIndex, DescriptorCell, DescriptorTable, Incoming, Memory, Outgoing, Partners,
    PrivateWork, SendPolicy,
};

/// The limits within which a schedule runs.
#[derive(Clone, Copy, Default)]
pub struct SchedulePolicy {
    /// The most steps in progress at once. The next starts as soon as any finishes.
    pub window: usize,
    /// The longest payload that is inline in a descriptor table.
    pub table_inline_bytes: usize,
    /// The least room for one, which can keep cells that are published at different times in different cache lines.
    pub min_table_inline_bytes: usize,
    /// The bytes of the local copy per poll in which no transfer advanced it.
    pub local_chunk_bytes: usize,
    /// The same while a sender that could take part in its own copy does not yet know the destination.
    pub short_local_chunk_bytes: usize,
}

/// The steps of one call. It is reused for later calls, so that they do not allocate.
#[derive(Default)]
pub struct Schedule {
    pub policy: SchedulePolicy,
    /// The partners to post the call with. `None` if it has been posted.
    pub partners: Option<Partners>,
    /// The ranks of [`Partners::Listed`]. They may repeat until the call is posted.
    pub listed_partners: Vec<usize>,
    /// The intermediate data of the steps.
    pub arena: Arena,
    /// The copy of this rank's own block, which is interleaved with the transfers.
    pub local_copy: LocalCopy,
    /// An estimate of the bytes that the steps leave staged for peers.
    pub sent_bytes: usize,
    pub scratch: ReductionScratch,
    steps: Vec<Step>,
    /// That of the next step to be added.
    dependency: Dependency,
    starts_round: bool,
    operands: Vec<Operand>,
    /// The unfinished steps before `next_step`.
    active: Vec<usize>,
    next_step: usize,
    /// Set by the first poll.
    table: Option<DescriptorTable>,
    table_len: usize,
    table_read_count: usize,
    /// The length of the longest slice.
    max_len: usize,
    outgoing: Slab<Outgoing>,
    incoming: Slab<Incoming>,
}

impl Schedule {
    /// Reserves capacity for any call among `rank_count` ranks. Only calls that need the pages touch them.
    pub fn with_capacity(rank_count: usize) -> Self {
        let step_count = 3 * rank_count + 2;
        Self {
            steps: Vec::with_capacity(step_count),
            active: Vec::with_capacity(step_count),
            operands: Vec::with_capacity(rank_count + 2),
            outgoing: Slab::with_capacity(rank_count + 1),
            incoming: Slab::with_capacity(rank_count),
            scratch: ReductionScratch::with_capacity(rank_count, rank_count > 0),
            ..Self::default()
        }
    }

    /// Removes the steps of the last call, which must have finished.
    #[inline]
    pub fn reset(&mut self, partners: Partners, policy: SchedulePolicy) {
        self.steps.clear();
        self.operands.clear();
        (self.partners, self.policy) = (Some(partners), policy);
        (self.next_step, self.sent_bytes, self.max_len) = (0, 0, 0);
        (self.table_len, self.table_read_count, self.starts_round) = (0, 0, false);
        self.listed_partners.clear();
        self.arena.reset();
    }

    /// The indices of all steps so far.
    #[inline]
    pub fn list_steps(&self) -> Range<usize> {
        0..self.steps.len()
    }

    /// Makes the next step handle each byte after `steps`, which use the same slice.
    #[inline]
    pub fn pipeline_with(&mut self, steps: Range<usize>) -> &mut Self {
        self.dependency = Dependency::Pipelined(steps);
        self
    }

    /// Makes the next step start when `steps` have finished.
    #[inline]
    pub fn after(&mut self, steps: Range<usize>) -> &mut Self {
        self.dependency = Dependency::After(steps);
        self
    }

    /// Makes all later steps start when all steps so far have finished.
    #[inline]
    pub fn start_round(&mut self) {
        self.starts_round = true;
    }

    /// The length of its descriptor table.
    pub fn count_cells(&self) -> usize {
        self.table_len
    }

    /// Adds a step on a slice of `len` bytes, and returns its index as a range.
    #[inline(always)]
    fn add(&mut self, action: Action, len: usize) -> Range<usize> {
        let dependency = std::mem::take(&mut self.dependency);
        if let Some((cell, reader_count)) = action.get_publication() {
            if reader_count == 0 {
                return 0..0;
            }
            self.sent_bytes += len;
            if let CellIndex::Table(index) = cell {
                self.table_len = self.table_len.max(index + 1);
                self.table_read_count += reader_count;
            }
        }
        self.max_len = self.max_len.max(len);
        let starts_round = std::mem::take(&mut self.starts_round) && !self.steps.is_empty();
        self.steps.push(Step { action, dependency, starts_round, progress: 0, transfer: None });
        self.steps.len() - 1..self.steps.len()
    }

    /// Adds a step that publishes `source` in `cell`, unless it has no readers.
    #[inline]
    pub fn send(&mut self, cell: CellIndex, source: BufferView, policy: SendPolicy) -> Range<usize> {
        self.add(Action::Send { cell, source, policy }, source.len())
    }

    /// Adds a step that receives the transfer in `cell` of `sender`.
    #[inline]
    pub fn receive(&mut self, sender: usize, cell: CellIndex, destination: BufferView) -> Range<usize> {
        self.add(Action::Receive { sender, cell, destination }, destination.len())
    }

    /// Adds a step that reduces `operands`, in rank order, for a slice of `len` bytes. An average is over
    /// `rank_count` ranks.
    #[inline]
    pub fn reduce(
        &mut self,
        (reducer, rank_count): (Reducer, usize),
        operands: impl IntoIterator<Item = Operand>,
        (output, len): (Output, usize),
    ) -> Range<usize> {
        let (first, element_count) = (self.operands.len(), len / reducer.size(Representation::Element));
        self.operands.extend(operands);
        let operands = first..self.operands.len();
        self.add(Action::Reduce(Reduction { reducer, element_count, rank_count, operands, output }), len)
    }

    /// Adds a step that copies `source` to `destination`. They may overlap if both are contiguous.
    pub fn copy(&mut self, destination: BufferView, source: BufferView) {
        let get_start = |view: BufferView| view.as_span().map(Span::as_ptr);
        if source.is_empty() || get_start(destination).is_some_and(|start| Some(start) == get_start(source)) {
            self.dependency = Dependency::None;
        } else {
            self.add(Action::Copy { destination, source }, source.len());
        }
    }

    /// Adds a step that unpacks `envelopes`.
    pub fn unpack(&mut self, envelopes: Envelopes) {
        self.add(Action::Unpack(envelopes), 0);
    }

    /// Whether a peer waits for more from a transfer that this rank has begun.
    pub fn is_sending(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// The kind of its oldest unfinished step, for diagnostics.
    pub fn get_phase(&self) -> &'static str {
        match self.active.first().map(|&index| &self.steps[index].action) {
            Some(Action::Send { .. }) => "Send",
            Some(Action::Receive { .. }) => "Receive",
            Some(Action::Reduce(_)) => "Reduce",
            Some(Action::Copy { .. } | Action::Unpack(_)) | None => "Copy",
        }
    }

    /// Advances each step in the window once. Returns true, once, when all have finished.
    #[inline]
    pub fn poll(&mut self, call: &mut CallContext<impl Memory>) -> Result<bool> {
        if self.table.is_none() {
            self.start(call)?;
        }
        let local_bytes = self.local_copy.remaining_bytes();
        let (mut visited_count, mut kept_count) = (0, 0);
        while kept_count < self.policy.window
            && (visited_count < self.active.len() || self.admit_step(call.memory, kept_count))
        {
            let index = self.active[visited_count];
            self.advance_step(call, index)?;
            (self.active[kept_count], visited_count) = (index, visited_count + 1);
            kept_count += usize::from(self.steps[index].progress != FINISHED);
        }
        self.active.truncate(kept_count);
        if local_bytes > 0 && local_bytes == self.local_copy.remaining_bytes() {
            self.local_copy.advance(self.select_local_chunk_len(call.memory));
            call.made_progress = true;
        }
        let is_finished = self.active.is_empty() && self.local_copy.remaining_bytes() == 0;
        self.table
            .take_if(|_| is_finished)
            .inspect(|table| table.release(call.memory, self.table_read_count));
        Ok(is_finished)
    }

    #[inline]
    fn admit_step(&mut self, memory: &impl Memory, unfinished_count: usize) -> bool {
        let has_more =
            self.steps.get(self.next_step).is_some_and(|step| !step.starts_round || unfinished_count == 0);
        if has_more {
            memory.record_work(PrivateWork::Steps(1));
            self.active.push(self.next_step);
            self.next_step += 1;
        }
        has_more
    }

    fn select_local_chunk_len(&self, memory: &impl Memory) -> usize {
        let awaits_cooperative_sender = |&index: &usize| match &self.steps[index] {
            Step { action: Action::Receive { destination, .. }, transfer: None, .. } => {
                destination.as_span().is_some_and(|span| memory.find_heap_offset(span).is_some())
            }
            _ => false,
        };
        let is_short = self.active.iter().any(awaits_cooperative_sender);
        if is_short { self.policy.short_local_chunk_bytes } else { self.policy.local_chunk_bytes }
    }

    /// Starts the sends that wait for nothing and then posts the call, so that readers get both in one cache miss.
    fn start(&mut self, call: &mut CallContext<impl Memory>) -> Result<()> {
        let head = call.get_own_cell(CellIndex::First);
        let lengths = self.steps.iter().filter_map(|step| step.action.get_table_payload_len());
        let inline_bytes = lengths
            .filter(|&len| len <= self.policy.table_inline_bytes)
            .fold(self.policy.min_table_inline_bytes, usize::max);
        let table = DescriptorTable::new(call, head, self.table_len, inline_bytes)?;
        let mut is_first_round = true;
        self.table = Some(table);
        for index in 0..self.steps.len() {
            let Step { action, dependency, starts_round, .. } = &self.steps[index];
            is_first_round &= !starts_round;
            let is_send =
                matches!(action, Action::Send { .. }) && is_first_round && index < self.policy.window;
            if is_send && dependency.compute_limit(&self.steps) == FINISHED {
                self.advance_step(call, index)?;
            } else if let Some((cell, _)) = action.get_publication() {
                locate_cell(call, &table, cell).clear(call.memory);
            }
        }
        table.publish(call);
        self.partners.take().inspect(|&partners| call.post(partners));
        if call.channel.get_partners(call.number) == Partners::Listed {
            self.listed_partners.sort_unstable();
            self.listed_partners.dedup();
            call.list_partners(&self.listed_partners);
        }
        call.memory.record_work(PrivateWork::Scratch(self.arena.peak_bytes));
        call.memory.record_work(PrivateWork::Copy(self.local_copy.remaining_bytes()));
        let receives = self.steps.iter().take(self.policy.window).filter_map(|step| match step.action {
            Action::Receive { sender, .. } => Some(sender),
            _ => None,
        });
        let mut senders = receives.chain(self.operands.iter().filter_map(Operand::get_sender)).peekable();
        if head.fits_inline(self.max_len.max(self.local_copy.remaining_bytes())) && self.outgoing.is_empty() {
            self.local_copy.advance(usize::MAX);
            call.prefetch_after_post(self.max_len, false, senders.peek().is_some());
        }
        senders.for_each(|sender| call.prefetch_peer_header(sender));
        Ok(())
    }

    #[inline]
    fn advance_step(&mut self, call: &mut CallContext<impl Memory>, index: usize) -> Result<()> {
        let limit = self.steps[index].dependency.compute_limit(&self.steps);
        let (Step { action, progress, transfer, .. }, local) = (&mut self.steps[index], &mut self.local_copy);
        let Some(table) = self.table.as_ref().filter(|_| limit > 0 && *progress != FINISHED) else {
            return Ok(());
        };
        *progress = match action {
            Action::Send { cell, source, policy } if transfer.is_none() && limit == FINISHED => {
                let cell = locate_cell(call, table, *cell);
                let Some(outgoing) = Outgoing::send(call, cell, *source, policy, local)? else {
                    *progress = FINISHED;
                    return Ok(());
                };
                let key = *transfer.insert(self.outgoing.insert(outgoing));
                self.outgoing[key].count_copied_bytes()
            }
            Action::Send { cell, source, policy } => {
                let open = || Outgoing::open(call, Some(locate_cell(call, table, *cell)), *source, policy);
                let key = get_or_open(transfer, &mut self.outgoing, open)?;
                match self.outgoing[key].advance(call, limit, local)? {
                    true => finish_transfer(&mut self.outgoing, key),
                    false => self.outgoing[key].count_copied_bytes(),
                }
            }
            Action::Receive { sender, cell, destination } => {
                if transfer.is_none() {
                    let incoming = call.poll_transfer(*sender, *cell, destination.len())?;
                    *transfer = incoming.map(|incoming| self.incoming.insert(incoming));
                }
                let Some((key, incoming)) = transfer.map(|key| (key, &mut self.incoming[key])) else {
                    return Ok(());
                };
                // The local copy precedes a shared buffer that all ranks read. Its sender can meanwhile take part in
                // the copy, or is reading the same cache lines for its own.
                let is_deferred =
                    local.remaining_bytes() > 0 && incoming.is_shared() && *cell == CellIndex::First;
                let is_finished =
                    incoming.receive_into(call, destination, if is_deferred { 0 } else { limit }, local)?;
                if is_finished { finish_transfer(&mut self.incoming, key) } else { incoming.position }
            }
            Action::Reduce(reduction) => {
                let Reduction { reducer, element_count, .. } = *reduction;
                if let Output::Stream(cell, policy, representation) = &reduction.output {
                    let len = element_count * reducer.size(*representation);
                    let open =
                        || Outgoing::open_stream(call, Some(locate_cell(call, table, *cell)), len, policy);
                    get_or_open(transfer, &mut self.outgoing, open)?;
                }
                let size = reducer.size(Representation::Element);
                let elements = *progress / size..element_count.min(limit / size);
                let operands = &mut self.operands[reduction.operands.clone()];
                let stream = transfer.map(|key| &mut self.outgoing[key]);
                match reduction.reduce_chunk(call, operands, elements.clone(), stream, &mut self.scratch)? {
                    Some(count) if elements.start + count == element_count => {
                        transfer.map_or(FINISHED, |key| finish_transfer(&mut self.outgoing, key))
                    }
                    count => *progress + count.unwrap_or(0) * size,
                }
            }
            Action::Unpack(envelopes) => envelopes.unpack(call).map(|()| FINISHED)?,
            Action::Copy { destination, source } => {
                call.memory.record_work(PrivateWork::Copy(source.len()));
                match destination.as_span().zip(source.as_span()) {
                    Some((destination, source)) => destination.copy_from(source),
                    None => destination.copy_range(source, 0, source.len()),
                }
                FINISHED
            }
        };
        Ok(())
    }
}

#[inline]
fn locate_cell(call: &CallContext<impl Memory>, table: &DescriptorTable, index: CellIndex) -> DescriptorCell {
    if let CellIndex::Table(entry) = index { table.get_cell(entry) } else { call.get_own_cell(index) }
}

#[inline]
fn get_or_open(
    key: &mut Option<usize>,
    transfers: &mut Slab<Outgoing>,
    open: impl FnOnce() -> Result<Outgoing>,
) -> Result<usize> {
    match *key {
        Some(key) => Ok(key),
        None => Ok(*key.insert(transfers.insert(open()?))),
    }
}

#[inline]
fn finish_transfer<T>(transfers: &mut Slab<T>, key: usize) -> usize {
    transfers.remove(key);
    FINISHED
}
