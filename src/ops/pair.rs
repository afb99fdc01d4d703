//! A long reduce or allreduce between two ranks. If all its buffers are shared, each rank reduces one half and
//! writes it to every result buffer, so that no cache line is read by both. Otherwise the call's schedule runs.
//!
//! A rank knows only its own buffers. If they are shared, it marks its call and waits for the peer's post. A
//! rank with a private buffer starts the schedule immediately.

use std::ops::Range;

use super::{Plan, Tuning};
use crate::Result;
use crate::buffer::{BufferView, Span};
use crate::reduce::Representation::Element;
use crate::schedule::{ReductionScratch, Schedule};
use crate::topology::{compute_slice_len, truncate_to_elements};
use crate::transport::{CallContext, CellIndex, Memory, Partners, QUANTUM, status};

/// In a reduce, the root reduces this many eighths, since its peer must also send its part of the result. From
/// `Tuning::uncached_bytes` on, both ranks are bound by memory bandwidth and reduce half each.
const ROOT_EIGHTHS: usize = 5;

pub enum Pair {
    Start,
    Marked,
    /// The unreduced part of this rank's half, and the segment offsets of the peer's buffers.
    Reducing {
        remaining: Range<usize>,
        peer_input: usize,
        peer_result: Option<usize>,
    },
    Written,
}

impl Pair {
    /// Returns whether the call has finished, or `None` if `schedule` must run instead.
    pub(super) fn poll(
        &mut self,
        call: &mut CallContext<impl Memory>,
        plan: &Plan,
        tuning: &Tuning,
        schedule: &mut Schedule,
    ) -> Result<Option<bool>> {
        let (memory, peer) = (call.memory, 1 - plan.rank);
        if let Self::Start = self {
            let locate = |span: Span| if span.is_empty() { Some(0) } else { memory.find_heap_offset(span) };
            let (Some(input), Some(result)) = (locate(plan.send.span()), locate(plan.receive.span())) else {
                return Ok(None);
            };
            call.get_own_cell(CellIndex::First).clear_with_metadata(memory, [input, result]);
            call.get_own_cell(CellIndex::Second).clear(memory);
            call.post_marked(Partners::All);
            (*self, schedule.partners) = (Self::Marked, None);
        }
        if let Self::Marked = self
            && let Some(cell) = call.poll_peer_cell(peer, CellIndex::First)?
        {
            if !call.is_marked_by(peer) {
                return Ok(None);
            }
            let [input, result] =
                cell.load_metadata(memory).map(|offset| call.validate_and_map(peer, offset, plan.block, 1));
            let is_uneven = plan.shape.has_root && plan.block < tuning.uncached_bytes;
            let eighths = if is_uneven { [ROOT_EIGHTHS, 8 - ROOT_EIGHTHS][plan.root] } else { 4 };
            let middle = (compute_slice_len(plan.block, 8, plan.element) * eighths).min(plan.block);
            let remaining = if peer == 1 { 0..middle } else { middle..plan.block };
            let peer_result = (!plan.shape.has_root || plan.root == peer).then_some(result).transpose()?;
            *self = Self::Reducing { remaining, peer_input: input?, peer_result };
        }
        if let Self::Reducing { remaining, peer_input, peer_result } = self {
            let len = remaining.len().min(truncate_to_elements(QUANTUM / 2, plan.element).max(plan.element));
            let chunk = remaining.start..remaining.start + len;
            reduce_chunk(call, plan, chunk, (*peer_input, *peer_result), &mut schedule.scratch)?;
            (remaining.start, call.made_progress) = (remaining.start + len, true);
            if remaining.start == remaining.end {
                call.get_own_cell(CellIndex::Second).signal(call, 0);
                *self = Self::Written;
            }
        }
        Ok(Some(matches!(self, Self::Written) && call.poll_signal(peer)?.is_some()))
    }
}

fn reduce_chunk(
    call: &CallContext<impl Memory>,
    plan: &Plan,
    chunk: Range<usize>,
    (peer_input, peer_result): (usize, Option<usize>),
    scratch: &mut ReductionScratch,
) -> Result<()> {
    let (offset, len, peer, result) =
        (chunk.start, chunk.len(), 1 - plan.rank, BufferView::from(plan.receive.span()));
    let mut inputs =
        [plan.send.span().part(offset, len), call.memory.get_readable_span(peer_input + offset, len)];
    inputs.rotate_left(plan.rank);
    let is_direct = !result.is_empty() && (plan.in_place || !result.is_non_temporal());
    let out = if is_direct { plan.receive.span().part(offset, len) } else { scratch.get_chunk(len) };
    plan.get_reducer().reduce_inputs(out, &inputs, Element, Element, 2, &mut scratch.kernel);
    status::check_source_valid(call, peer)?;
    if let Some(start) = peer_result {
        status::write_to_peer(call, peer, start + offset, len, |into| call.memory.copy_to_shared(into, out))?;
    }
    if !is_direct && !result.is_empty() {
        result.write(offset, out);
    }
    Ok(())
}
