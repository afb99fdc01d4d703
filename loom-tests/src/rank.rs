//! One rank: its buffers, and the engine's operation table and wait step.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shmcoll::internals::layout::control;
use shmcoll::internals::{
    Backoff, Channel, Delivery, GroupInfo, InlineOutcome, Member, MessageMemory, OperationId, OperationTable,
    Partners, Receive, ReceiveTarget, SharedMemory, StepContext, Topic, Tuning, WaitAction, WaitPolicy,
    WaitReason, doorbell, status,
};
use shmcoll::raw::{Buffer, Call, Span};
use shmcoll::{Error, Place, Result};

use crate::arena::WORD;
use crate::view::Job;
use crate::{Model, View, Wait};

/// The location of a caller's buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BufferKind {
    Private,
    Shared,
}

/// A caller's buffer of `u64`.
#[derive(Clone, Copy)]
pub struct TestBuffer {
    at: usize,
    pub span: Span,
}

impl TestBuffer {
    /// As one side of a call.
    pub fn whole(self) -> Buffer {
        Buffer::whole(self.span)
    }

    fn offsets(self) -> impl Iterator<Item = usize> {
        (self.at..self.at + self.span.len()).step_by(WORD)
    }
}

/// `words` nonzero values that are unique to `seed`.
pub fn generate_pattern(seed: usize, words: usize) -> Vec<u64> {
    (1..=words as u64).map(|index| (seed as u64 + 1) << 16 | index).collect()
}

/// The state of one rank's thread.
pub struct Rank {
    pub id: usize,
    pub memory: View,
    pub group_info: Arc<GroupInfo>,
    pub table: OperationTable,
    moved: bool,
}

impl Rank {
    pub(crate) fn new(model: &Model, job: Rc<Job>, id: usize) -> Self {
        let memory = View::new(job, id);
        let members = (0..model.ranks)
            .map(|world| Member { world_rank: world, control_offset: memory.control(world).start });
        let places = model.caches.map(|cache| Place { cache, node: 0 });
        let group_info = Arc::new(GroupInfo::new(0, id, members.collect(), &places[..model.ranks], false));
        let ring = memory.control(id).start + control::RING;
        Channel::init_ring(ring, model.geometry, model.first_call, |at, value| {
            memory.store(at, value, Relaxed)
        });
        let mut tuning = Tuning::new(model.ranks, false, true);
        (tuning.algorithm, tuning.way, tuning.ring_bytes) = (model.algorithm, model.way, model.ring);
        tuning.recycled_threshold = if model.recycled_buffers.0 > 0 { 0 } else { usize::MAX };
        tuning.pair_inline_bytes =
            if model.recycled_buffers.0 > 0 { 2 * model.recycled_buffers.1 } else { 0 };
        let channel = Channel::new_main(&group_info, model.geometry, model.first_call);
        Self {
            table: OperationTable::new(group_info.clone(), channel, tuning),
            moved: false,
            id,
            memory,
            group_info,
        }
    }

    pub fn size(&self) -> usize {
        self.group_info.size()
    }

    pub fn context(&self) -> StepContext<'_, View> {
        StepContext::new(&self.memory, &self.group_info)
    }

    /// A new buffer that holds `values`.
    pub fn data(&self, kind: BufferKind, values: &[u64]) -> TestBuffer {
        let (at, len) = (
            self.memory.allocate_range(kind == BufferKind::Shared, size_of_val(values)),
            size_of_val(values),
        );
        let data = TestBuffer { at, span: self.memory.arena().span(at, len) };
        self.fill(data, values);
        self.memory.arena().watch(at, len);
        data
    }

    /// A new buffer of zeros.
    pub fn alloc_zeroed(&self, kind: BufferKind, words: usize) -> TestBuffer {
        self.data(kind, &vec![0; words])
    }

    /// A new buffer that [`View::overwrite_withdrawn`] changes under its readers.
    pub fn withdrawable(&self, kind: BufferKind, values: &[u64]) -> TestBuffer {
        let data = self.data(kind, values);
        self.memory.make_withdrawable(data.at..data.at + data.span.len());
        data
    }

    pub fn fill(&self, data: TestBuffer, values: &[u64]) {
        let arena = self.memory.arena();
        arena.record_write(data.at, data.span.len());
        data.offsets().zip(values).for_each(|(at, &value)| arena.content(at).set(value));
    }

    /// Overwrites a buffer, as a caller may once its call has returned.
    pub fn reuse(&self, data: TestBuffer) {
        self.fill(data, &vec![u64::MAX; data.span.len() / WORD]);
    }

    /// Checks that a buffer has the expected contents, and then overwrites it.
    #[track_caller]
    pub fn expect(&self, data: TestBuffer, values: &[u64]) {
        assert_eq!(self.read(data.at, data.span.len() / WORD), values, "on rank {}", self.id);
        self.reuse(data);
    }

    /// The payload at an offset.
    pub fn read(&self, at: usize, words: usize) -> Vec<u64> {
        let arena = self.memory.arena();
        arena.record_read(at, words * WORD);
        (0..words).map(|index| arena.content(at + index * WORD).get()).collect()
    }

    /// Runs `action` on a step context, and records for [`Self::poll_until`] whether it made progress.
    pub fn step<T>(&mut self, action: impl FnOnce(&mut StepContext<View>) -> T) -> T {
        let mut context = StepContext::new(&self.memory, &self.group_info);
        let outcome = action(&mut context);
        self.moved |= context.made_progress;
        outcome
    }

    /// Polls until there is a result. After a poll without progress, waits as the model's [`Wait`] specifies.
    pub fn poll_until<T>(&mut self, mut poll: impl FnMut(&mut Self) -> Option<T>) -> T {
        let policy = match self.memory.wait() {
            Wait::Spin => WaitPolicy { awake_duration: Duration::MAX, ..WaitPolicy::PARK },
            Wait::Sleep => WaitPolicy::PARK,
        };
        let mut backoff = Backoff::default();
        loop {
            self.memory.begin_poll();
            self.moved = false;
            if let Some(outcome) = poll(self) {
                backoff.finish(&self.memory);
                return outcome;
            }
            if self.moved {
                backoff.reset();
                continue;
            }
            match backoff.step(&self.context(), &policy, WaitReason::Other, || Duration::ZERO) {
                WaitAction::Spin | WaitAction::Yield => self.memory.spin(),
                WaitAction::PollAll => {}
                WaitAction::Park(offset, value) => self.memory.sleep(offset, value),
            }
        }
    }

    /// As [`Self::poll_until`], for a condition.
    pub fn wait(&mut self, mut is_over: impl FnMut(&mut Self) -> bool) {
        self.poll_until(|rank| is_over(rank).then_some(()));
    }

    /// Advances every operation once.
    pub fn advance(&mut self) -> Result<()> {
        self.moved |= self.table.advance(&self.memory, None, true)?;
        Ok(())
    }

    /// Queues a collective.
    pub fn start(&mut self, call: &Call) -> OperationId {
        self.table.start_collective(&self.memory, call).unwrap()
    }

    /// Waits for a collective.
    pub fn finish(&mut self, id: OperationId) -> Result<Delivery> {
        self.poll_until(|rank| {
            rank.advance().map(|()| rank.table.is_finished(id).then_some(())).transpose()
        })?;
        self.table.remove(id).expect("the operation has finished")
    }

    /// A blocking collective that must succeed.
    pub fn run(&mut self, call: &Call) {
        let context = StepContext::new(&self.memory, &self.group_info);
        let pending = match self.table.try_run_inline(call.collective, &context, call, |_| false).unwrap() {
            InlineOutcome::Finished => None,
            InlineOutcome::Pending(id) => Some(id),
            InlineOutcome::Declined => self.table.try_run(&self.memory, call, 1).unwrap(),
        };
        if let Some(id) = pending {
            self.finish(id).unwrap();
        }
    }

    /// Starts a message, or a multicast if it goes to several ranks.
    pub fn start_send(&mut self, data: TestBuffer, to: &[usize], tag: u32) -> OperationId {
        self.table
            .start_send(&self.memory, data.span.into(), (to, to.len() > 1), Topic::from_tag(tag))
            .unwrap()
    }

    pub fn start_receive(&mut self, target: ReceiveTarget, from: Option<usize>, tag: u32) -> OperationId {
        self.table
            .start_receive(&self.memory, Receive::new(target, WORD, from, Topic::from_tag(tag)))
            .unwrap()
    }

    /// Advances the table and empties the inbox once, and returns whether a message has finished.
    pub fn poll_message(&mut self, id: OperationId) -> bool {
        let Self { table, memory, moved, .. } = self;
        *moved |= table.advance(memory, Some(id), true).unwrap()
            || !table.is_finished(id) && memory.lock_mailbox().set_all_aside(memory).unwrap();
        table.is_finished(id)
    }

    /// Waits for a message that must succeed.
    pub fn finish_message(&mut self, id: OperationId) -> Delivery {
        self.wait(|rank| rank.poll_message(id));
        self.table.remove(id).expect("the message has finished").unwrap()
    }

    /// Fails the group, which returns the rank's buffers to its caller.
    pub fn fail(&mut self, error: &Error) {
        status::publish_failure(&self.context(), error);
        doorbell::wake_partners(&self.context(), Partners::All);
        for peer in self.group_info.iter_peers() {
            self.memory.begin_poll();
            while status::is_writing(&self.context(), peer) {
                self.memory.spin();
                self.memory.begin_poll();
            }
        }
    }
}
