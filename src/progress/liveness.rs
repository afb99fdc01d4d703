//! Detects peers that have exited, failed or made a mismatched call, and fails the group.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::group::{Group, Poll};
use super::state::{CloseStage, ProbeSchedule};
use super::table::{Dependencies, Need, OperationId, OperationKind};
use crate::segment::MAX_RANKS;
use crate::sys::stopwatch::Stopwatch;
use crate::topology::add_modulo;
use crate::transport::status::{self, CloseReason, MemberState};
use crate::transport::{Partners, doorbell};
use crate::{Error, ErrorKind, Result};

/// Liveness locks probed per check interval by all sleepers together. Each probe walks the list of all locks.
/// A rank that finds a dead peer notifies the others, so they share the work.
const MAX_TOTAL_PROBES: usize = 256;
const MAX_PROBES_PER_RANK: usize = 64;

impl Group {
    /// Fails the group, unless it has failed already, and returns the error that all calls now give.
    /// No peer touches this rank's buffers afterwards.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        if let Err(error) = self.check() {
            return error;
        }
        let (context, endpoint, segment) = (self.create_context(), self.endpoint(), &self.endpoint().segment);
        let failure = self.failure.get_or_init(|| {
            let error = self.lock_state().first_error.get_or_insert(error).clone();
            if let (ErrorKind::PeerDied, &[dead]) = (error.kind(), error.ranks())
                && let Some(member) = context.group.members.get(dead)
            {
                // A rank that exited because of another is not the cause.
                let find_cause =
                    || segment.get_first_dead_rank(member.world_rank).unwrap_or(member.world_rank);
                segment.record_dead_rank(*endpoint.first_dead_rank.get_or_init(find_cause));
            }
            segment.pin_extents(context.group.id);
            status::publish_failure(&context, &convert_error_for_peers(&error, context.group.rank));
            doorbell::wake_partners(&context, Partners::All);
            let mut stopwatch = Stopwatch::start();
            for rank in context.group.iter_peers() {
                while status::is_writing(&context, rank) && self.is_alive(rank) {
                    let (waited, writer) = (stopwatch.read(), context.group.members[rank].world_rank);
                    let message = format_args!("for rank {writer} to stop writing to its buffer");
                    endpoint.report_stall(waited, message);
                    let duration =
                        (waited / 16).clamp(Duration::from_micros(50), endpoint.get_check_interval());
                    std::thread::sleep(duration);
                }
            }
            error
        });
        doorbell::wake_partners(&context, Partners::Empty);
        failure.clone()
    }

    fn is_alive(&self, rank: usize) -> bool {
        self.endpoint().segment.is_alive(self.info().members[rank].world_rank)
    }

    /// Tells the peers that this rank is closing, once that is requested and possible. Returns whether the program can
    /// start nothing more.
    pub(super) fn publish_closing(&self) -> bool {
        // Under the lock, so that it cannot overwrite a failure.
        let (context, mut state) = (self.create_context(), self.lock_state());
        let is_requested = state.close_stage == CloseStage::Requested && state.first_error.is_none();
        if is_requested && state.table.can_begin_closing() {
            status::begin_closing(&context, state.table.main.get_next_number());
            doorbell::wake_partners(&context, Partners::All);
            state.close_stage = CloseStage::Published;
        }
        state.close_stage != CloseStage::Open
    }

    /// Fails each group whose operation can never be ready, and returns whether any has failed or is
    /// worth polling again. Unless `is_forced`, it checks at most once per interval.
    pub(super) fn check_liveness(entries: &[(&Group, OperationId)], is_forced: bool) -> bool {
        let mut should_poll = false;
        for same_group in entries.chunk_by(|a, b| std::ptr::eq(a.0, b.0)) {
            let group = same_group[0].0;
            let probe_range = group.take_probe_range(same_group);
            if is_forced || probe_range.is_some() {
                let outcome = group.check_dependencies(same_group, probe_range);
                should_poll |= outcome.map_err(|error| group.fail(error)).unwrap_or(true);
            }
        }
        should_poll
    }

    /// The rank to start probing at and the number of probes, unless `entries` were checked in this interval.
    fn take_probe_range(&self, entries: &[(&Group, OperationId)]) -> Option<(usize, usize)> {
        let (state, context, now, size) =
            (&mut *self.lock_state(), self.create_context(), Instant::now(), self.info().size());
        let ProbeSchedule { next_due, first_rank, probe_count, checked } = &mut state.probe_schedule;
        if next_due.is_none_or(|next_due| now >= next_due) {
            // A little early, so that a sleep of one interval never just misses it.
            *next_due = Some(now + self.endpoint().get_check_interval() * 3 / 4);
            let sleepers = doorbell::count_sleepers(context.memory).clamp(1, MAX_RANKS);
            *probe_count = (MAX_TOTAL_PROBES / sleepers).clamp(1, MAX_PROBES_PER_RANK);
            // A stride that shares a factor with the size could skip some ranks forever.
            let stride = (sleepers..).find(|&stride| are_coprime(stride, size)).unwrap_or(1);
            *first_rank = (*first_rank + *probe_count * stride) % size;
            checked.fill(0);
        }
        let previous = *checked;
        let mut mark_checked = |subject: usize| checked[subject / 64] |= 1 << (subject % 64);
        for &(_, id) in entries {
            let kind = state.table.get_kind(id);
            if kind != OperationKind::Message
                || !state.table.visit_awaited_ranks(&context, id, |rank, _| mark_checked(rank))
            {
                mark_checked(MAX_RANKS + kind as usize);
            }
        }
        (*checked != previous)
            .then(|| ((*first_rank + *probe_count * context.group.rank) % size, *probe_count))
    }

    /// A group that is closing also depends on the peers of all its messages, and on some peer to claim each of its
    /// unclaimed broadcasts. Also returns whether any of the operations is a message.
    fn find_dependencies(&self, entries: &[(&Group, OperationId)], is_closing: bool) -> (Dependencies, bool) {
        let (context, table) = (self.create_context(), &mut self.lock_state().table);
        let messages: Vec<_> = if is_closing { table.list_active_messages().collect() } else { Vec::new() };
        let mut ids = entries.iter().map(|entry| entry.1).chain(messages.iter().copied());
        let mut dependencies = table.find_dependencies(&context, ids.clone());
        dependencies.needs_any_rank |= is_closing && ids.clone().any(|id| table.lacks_root(&context, id));
        (dependencies, ids.any(|id| table.get_kind(id) == OperationKind::Message))
    }

    fn check_dependencies(
        &self,
        entries: &[(&Group, OperationId)],
        probe_range: Option<(usize, usize)>,
    ) -> Result<bool> {
        let (context, endpoint) = (self.create_context(), self.endpoint());
        let (rank, size) = (context.group.rank, context.group.size());
        let check_histories = || self.lock_state().table.main.channel.check_call_histories(&context);
        check_histories()?;
        if probe_range.is_some() {
            endpoint.segment.check_descriptor()?;
        }
        let is_closing = self.publish_closing();
        let (dependencies, has_messages) = self.find_dependencies(entries, is_closing);
        let (first, mut probe_count) = probe_range.unwrap_or_default();
        let (mut closed_count, mut has_viable_message, mut peer_failure) = (0, false, None);
        // The next rank is always probed, which finds a death at once when all the others wait.
        let next = probe_range.and_then(|_| {
            (1..size).map(|step| add_modulo(rank, step, size)).find(|&peer| dependencies.contains(peer))
        });
        for peer in (0..size).map(|step| add_modulo(first, step, size)).filter(|&peer| peer != rank) {
            let dependency = dependencies.needs[peer];
            let should_probe = dependencies.contains(peer) && probe_count > 0;
            probe_count -= usize::from(should_probe);
            // The lock first: a rank that closes and exits between the two reads is not dead.
            let is_dead = (should_probe || next == Some(peer)) && !self.is_alive(peer);
            let mut is_last_candidate = || {
                closed_count += 1;
                dependencies.needs_any_rank && closed_count + 1 == size
            };
            let error = match status::read_member_state(&context, peer) {
                MemberState::Failed(error) if error.kind() == ErrorKind::Mismatch => return Err(error),
                _ if !dependencies.contains(peer) => continue,
                MemberState::Failed(error) => error,
                MemberState::Closed(CloseReason { panicking: false, first_dead_rank: None })
                    if dependency == Need::default() && !is_last_candidate() =>
                {
                    continue;
                }
                MemberState::Closed(close_reason) => {
                    self.make_close_error(peer, close_reason, dependencies.describe_for(peer))
                }
                _ if is_dead => self.make_exit_error(peer, dependencies.describe_for(peer)),
                MemberState::Closing(next_call)
                    if is_last_candidate() || dependencies.needs_new_operation(peer, next_call) =>
                {
                    self.make_close_error(peer, CloseReason::default(), dependencies.describe_for(peer))
                }
                MemberState::Closing(_) | MemberState::Live => {
                    has_viable_message |= dependency.start || dependency.transfer;
                    continue;
                }
            };
            peer_failure.get_or_insert((peer, error));
        }
        // Failing would withdraw the messages that other peers can still take.
        if is_closing && has_viable_message {
            return Ok(false);
        }
        let is_drained = !has_messages
            || endpoint.mailbox.lock().is_drained(endpoint, |sender| endpoint.segment.is_alive(sender));
        let Some((peer, error)) = peer_failure.filter(|_| is_drained) else { return Ok(false) };
        // Poll again: `peer` may have completed before exiting.
        let (first, others) = (self.poll(entries[0].1, true), &entries[1..]);
        if !matches!(first, Poll::Idle(_))
            || others.iter().any(|&(_, id)| self.is_ready(id))
            || self.find_dependencies(entries, is_closing).0.needs[peer] != dependencies.needs[peer]
        {
            return Ok(true);
        }
        check_histories().and(Err(error))
    }

    fn make_exit_error(&self, rank: usize, operation: impl Display) -> Error {
        let (segment, world) = (&self.endpoint().segment, self.info().members[rank].world_rank);
        // A program may exit on an error without dropping anything.
        if let first_dead_rank @ Some(_) = segment.get_first_dead_rank(world) {
            return self.make_close_error(rank, CloseReason { panicking: false, first_dead_rank }, operation);
        }
        let message =
            format!("rank {rank} (pid {}) exited before completing {operation}", segment.pid(world));
        Error::naming(ErrorKind::PeerDied, [rank], message)
    }

    fn make_close_error(&self, rank: usize, close_reason: CloseReason, operation: impl Display) -> Error {
        let find_group_rank =
            |world| self.info().members.iter().position(|member| member.world_rank == world);
        let message = match close_reason {
            CloseReason { first_dead_rank: Some(world), .. } => {
                let failed_rank = find_group_rank(world).unwrap_or(rank);
                let message =
                    format!("rank {world} of the world died, and rank {rank} of this group left after it");
                return Error::naming(ErrorKind::PeerDied, [failed_rank], message);
            }
            CloseReason { panicking: true, .. } => {
                format!("rank {rank} panicked before completing {operation}")
            }
            _ => format!("rank {rank} dropped its communicator before completing {operation}"),
        };
        Error::naming(ErrorKind::PeerDied, [rank], message)
    }
}

fn are_coprime(a: usize, b: usize) -> bool {
    if b == 0 { a == 1 } else { are_coprime(b, a % b) }
}

/// Attributes a local error to `rank` for its peers. One that names its ranks is passed on as it is, and so
/// is a timeout, which is never the fault of the rank that waited.
fn convert_error_for_peers(error: &Error, rank: usize) -> Error {
    if !error.ranks().is_empty() || error.kind() == ErrorKind::Timeout {
        return error.clone();
    }
    Error::naming(error.kind(), [rank], format!("rank {rank} gave up: {error}"))
}
