//! One simulated rank: its program, run on the engine's operation tables and wait step.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shmcoll::internals::{
    Backoff, Channel, Delivery, Geometry, GroupInfo, InlineOutcome, MessageMemory, OperationTable, Receive,
    ReceiveTarget, SharedMemory, Started, StepContext, Topic, WaitAction, WaitPolicy, WaitReason,
};
use shmcoll::raw::{Call, Span};
use shmcoll::{Collective, Result};

use super::View;

/// The operation of a request. Ranks are relative to its group.
pub enum Work {
    Collective(Call),
    Send { source: Span, to: Vec<usize>, multicast: bool, tag: u32 },
    Receive { target: ReceiveTarget, element_size: usize, from: Option<usize>, tag: u32 },
}

/// Runs as soon as a request completes.
pub type Check = Box<dyn FnOnce(&View, Delivery)>;

/// One statement of a rank's program.
pub enum Action {
    /// Starts a request, which later actions refer to by `id`.
    Start { id: usize, group: usize, work: Work, check: Check },
    /// Waits until a request has completed.
    Wait(usize),
    /// Waits until all requests have completed.
    WaitAll,
    /// Makes this rank the root of an any-root broadcast, with the message in this buffer.
    BecomeRoot(usize, Span),
    /// Waits until the partners in a group have finished all its calls.
    Close(usize),
}

/// The request of [`Action::Close`].
const CLOSE_ID: usize = usize::MAX;

struct Request {
    group: usize,
    started: Started,
    check: Check,
}

pub(super) struct Rank {
    pub view: View,
    pub groups: BTreeMap<usize, OperationTable>,
    pub program: VecDeque<Action>,
    first_call: u64,
    requests: BTreeMap<usize, Request>,
    backoff: Backoff,
}

impl Rank {
    pub fn new(view: View, first_call: u64) -> Self {
        let (groups, program, requests, backoff) = Default::default();
        Self { view, groups, program, first_call, requests, backoff }
    }

    pub fn world(&self) -> &GroupInfo {
        &self.groups[&0].group
    }

    /// Whether its program has ended. It is then never stepped again.
    pub fn has_exited(&self) -> bool {
        self.program.is_empty()
    }

    /// Performs the next action if it is ready, and advances every request once. Returns true on progress.
    pub fn step(&mut self) -> bool {
        let made_progress =
            self.try_step().unwrap_or_else(|error| panic!("rank {}: {error}", self.world().rank));
        if made_progress {
            self.collect();
            self.backoff.finish(&self.view);
        }
        made_progress
    }

    fn try_step(&mut self) -> Result<bool> {
        let mut made_progress = self.perform()?;
        for table in self.groups.values_mut() {
            made_progress |=
                table.advance(&self.view, None, false)? || table.advance(&self.view, None, true)?;
        }
        Ok(made_progress || self.view.lock_mailbox().set_all_aside(&self.view)?)
    }

    /// Takes one step of the wait loop, after a step without progress.
    pub fn step_towards_sleep(&mut self) {
        let context = StepContext::new(&self.view, &self.groups[&0].group);
        let action = self.backoff.step(&context, &WaitPolicy::PARK, WaitReason::Other, || Duration::ZERO);
        if let WaitAction::Park(offset, value) = action {
            self.view.machine.asleep[context.group.rank].set(self.view.load(offset, Relaxed) == value);
        }
    }

    fn perform(&mut self) -> Result<bool> {
        let is_ready = match self.program.front() {
            Some(Action::Wait(id)) => !self.requests.contains_key(id),
            Some(Action::WaitAll) => self.requests.is_empty(),
            other => other.is_some(),
        };
        match self.program.pop_front_if(|_| is_ready) {
            Some(Action::Start { id, group, work, check }) => {
                let started = self.start(group, work, id % 4 != 0)?;
                self.requests.insert(id, Request { group, started, check });
            }
            Some(Action::BecomeRoot(id, buffer)) => {
                let Request { group, started: Started::Pending(operation), .. } = self.requests[&id] else {
                    panic!("request {id} is not an any-root broadcast");
                };
                let table = get_table(&mut self.groups, group);
                table.claim_root(&self.view, operation, None)?;
                table.become_root(operation, buffer)?;
            }
            Some(Action::Close(group)) => {
                let started = Started::Pending(get_table(&mut self.groups, group).start_close());
                self.requests.insert(CLOSE_ID, Request { group, started, check: Box::new(|_, _| ()) });
                self.program.push_front(Action::Wait(CLOSE_ID));
            }
            _ => {}
        }
        Ok(is_ready)
    }

    /// If `is_blocking`, first tries the fast path of a blocking call.
    fn start(&mut self, group: usize, work: Work, is_blocking: bool) -> Result<Started> {
        let (view, table) = (&self.view, get_table(&mut self.groups, group));
        let (group, mut retry_count) = (table.group.clone(), usize::from(is_blocking));
        let context = StepContext::new(view, &group);
        let mut should_retry = || std::mem::take(&mut retry_count) > 0;
        Ok(match work {
            Work::Collective(call) if call.collective == Collective::AnyRootBroadcast => {
                let open_channel = || {
                    let (offset, _) = view.machine.allocate_range(Geometry::ANY_ROOT.ring_bytes(), true);
                    Ok(Channel::new_any_root(&context, offset, Geometry::ANY_ROOT, self.first_call))
                };
                Started::Pending(table.start_any_root(view, &call, open_channel)?)
            }
            Work::Collective(call) => {
                match table.try_run_inline(call.collective, &context, &call, |_| should_retry())? {
                    InlineOutcome::Finished => None,
                    InlineOutcome::Pending(id) => Some(id),
                    InlineOutcome::Declined => table.try_run(view, &call, 1)?,
                }
                .map_or(Started::Finished(Delivery::from_root(call.root)), Started::Pending)
            }
            Work::Send { source, to, multicast, tag } => {
                let topic = Topic::from_tag(tag);
                if is_blocking && !multicast && table.try_send_inline(view, source.into(), to[0], topic) {
                    return Ok(Started::Finished(Delivery::new(group.rank, source.len(), topic)));
                }
                Started::Pending(table.start_send(view, source.into(), (&to, multicast), topic)?)
            }
            Work::Receive { target, element_size, from, tag } => {
                let receive = Receive::new(target, element_size, from, Topic::from_tag(tag));
                match is_blocking.then(|| table.try_receive_inline(view, &receive, should_retry)).flatten() {
                    Some((label, len)) => Started::Finished(Delivery::from_label(label, len)),
                    None => Started::Pending(table.start_receive(view, receive)?),
                }
            }
        })
    }

    /// Checks and removes the completed requests.
    fn collect(&mut self) {
        let is_finished = |_: &usize, request: &mut Request| match request.started {
            Started::Finished(_) => true,
            Started::Pending(id) => self.groups[&request.group].is_finished(id),
        };
        for (id, request) in self.requests.extract_if(.., is_finished).collect::<Vec<_>>() {
            let delivery = match request.started {
                Started::Finished(delivery) => delivery,
                Started::Pending(operation) => {
                    match get_table(&mut self.groups, request.group).remove(operation) {
                        Some(Ok(delivery)) => delivery,
                        other => panic!("request {id} ended as {other:?}"),
                    }
                }
            };
            (request.check)(&self.view, delivery);
        }
    }

    /// Describes the pending requests.
    pub fn describe(&mut self) -> String {
        let world = self.world().rank;
        let state = if self.view.machine.asleep[world].get() { "sleeps" } else { "polls" };
        let requests = self.requests.iter().take(4).map(|(id, request)| {
            let Started::Pending(operation) = request.started else { return format!("{id}: finished") };
            let table = get_table(&mut self.groups, request.group);
            let activity =
                table.describe(&StepContext::new(&self.view, &table.group.clone()), operation, |_| {});
            format!("{id}: {activity}, in {}", activity.get_phase_name())
        });
        format!("rank {world} {state} on {:?}", requests.collect::<Vec<_>>())
    }
}

fn get_table(groups: &mut BTreeMap<usize, OperationTable>, group: usize) -> &mut OperationTable {
    groups.get_mut(&group).expect("a rank uses only the groups that it is in")
}
