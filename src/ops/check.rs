//! The buffer checks that the collectives share.

use super::{Call, Partition, Plan};
use crate::buffer::{BlockOwners, Buffer, BufferScratch, BufferView, Span};
use crate::topology::truncate_to_elements;
use crate::transport::GroupInfo;
use crate::{Error, Result};

/// The values of `side`, which names a buffer in error messages.
pub const SEND: &str = "send";
pub const RECEIVE: &str = "receive";

/// A plan whose buffers are being validated and filled in.
pub struct BufferCheck<'a> {
    pub plan: &'a mut Plan,
    pub group: &'a GroupInfo,
    pub scratch: &'a mut BufferScratch,
}

impl BufferCheck<'_> {
    /// For a rank that only sends: stores the single block `buffer` in the plan and returns its length.
    #[inline(always)]
    pub fn set_send_buffer(&mut self, buffer: &Buffer) -> Result<usize> {
        self.plan.send = Buffer::whole(self.check_single_block(SEND, buffer)?);
        Ok(buffer.span().len())
    }

    /// As [`Self::set_send_buffer`], for a rank that has only a receive buffer.
    #[inline(always)]
    pub fn set_receive_buffer(&mut self, buffer: &Buffer) -> Result<usize> {
        self.plan.receive = Buffer::whole(self.check_single_block(RECEIVE, buffer)?);
        Ok(buffer.span().len())
    }

    /// Returns the span of `buffer`, which must be one block of whole elements.
    #[inline(always)]
    pub fn check_single_block(&self, side: &str, buffer: &Buffer) -> Result<Span> {
        let (span, element) = (buffer.span(), self.plan.element);
        let is_valid = buffer.is_whole() && truncate_to_elements(span.len(), element) == span.len();
        if is_valid { Ok(span) } else { Err(make_single_block_error(side, buffer, self.plan.rank)) }
    }

    /// Returns `buffer` with one block per rank: by its counts or layouts in the v and w forms, else equal ones.
    #[inline(always)]
    pub fn divide_into_blocks(&mut self, side: &str, buffer: &Buffer) -> Result<Buffer> {
        self.divide_among(side, buffer, (self.plan.size, "rank"))
    }

    /// As [`Self::divide_into_blocks`], with one block for each of `owners`.
    #[inline(always)]
    pub fn divide_among(&mut self, side: &str, buffer: &Buffer, owners: BlockOwners) -> Result<Buffer> {
        if self.plan.shape.has_counts() {
            return self.check_counts(side, *buffer, owners);
        }
        let (span, element, (count, _)) = (self.check_single_block(side, buffer)?, self.plan.element, owners);
        let block = span.len().checked_div(count * element).unwrap_or(0) * element;
        if block * count != span.len() {
            return Err(make_unequal_blocks_error(side, span.len() / element, count));
        }
        Ok(Buffer::with_equal_blocks(span, block))
    }

    /// Validates the counts or layouts of `buffer`. Receive blocks must also be disjoint.
    #[inline(always)]
    pub fn check_counts(&mut self, side: &str, mut buffer: Buffer, owners: BlockOwners) -> Result<Buffer> {
        if buffer.is_in_place() {
            return Err(make_single_block_error(side, &buffer, self.plan.rank));
        }
        if buffer.has_layouts() != (self.plan.shape.partition == Partition::Layouts) {
            let required = if buffer.has_layouts() { "counts" } else { "layouts" };
            return Err(Error::invalid(format!("the {side} buffer needs {required}")));
        }
        buffer.validate_blocks(side, owners, self.plan.element, self.scratch)?;
        if side == RECEIVE {
            buffer.check_disjoint(owners, self.scratch)?;
        }
        Ok(buffer)
    }

    /// Returns the span of the single block `buffer`, which must be as long as `block`, this rank's block in the
    /// other buffer. In place, it is `block` itself.
    #[inline(always)]
    pub fn check_own_block(&mut self, side: &str, buffer: &Buffer, block: BufferView) -> Result<Span> {
        let block = block.as_span().unwrap_or(Span::EMPTY);
        if buffer.is_in_place() {
            self.plan.in_place = true;
            return Ok(block);
        }
        let span = self.check_single_block(side, buffer)?;
        self.check_length(side, span.len(), block.len())?;
        check_no_overlap(span, block).map(|()| span)
    }

    /// Fails if a send block overlaps a receive block. An in-place buffer has an empty span.
    #[inline(always)]
    pub fn check_overlap(&mut self, call: &Call) -> Result<()> {
        let Plan { shape, send, receive, element, .. } = *self.plan;
        let overlaps = call.send.span().overlaps(call.receive.span())
            && (!shape.has_counts() || send.blocks_overlap(receive, element, self.scratch));
        if overlaps { Err(make_overlap_error()) } else { Ok(()) }
    }

    #[inline(always)]
    pub fn check_length(&self, side: &str, len: usize, expected: usize) -> Result<()> {
        let Plan { element, rank, .. } = *self.plan;
        if len == expected { Ok(()) } else { Err(make_length_error(side, [len, expected], element, rank)) }
    }
}

/// Stores the input and result of a reduction in the plan and returns their common length.
#[inline(always)]
pub fn check_reduction_buffers(check: &mut BufferCheck, call: &Call) -> Result<usize> {
    let result = check.check_single_block(RECEIVE, &call.receive)?;
    check.plan.send = Buffer::whole(check.check_own_block(SEND, &call.send, result.into())?);
    check.plan.receive = Buffer::whole(result);
    Ok(result.len())
}

#[cold]
fn make_single_block_error(side: &str, buffer: &Buffer, rank: usize) -> Error {
    Error::invalid(match (buffer.is_whole(), buffer.is_in_place()) {
        (true, _) => format!(
            "the {side} buffer's {} bytes are not a multiple of the element size",
            buffer.span().len()
        ),
        (_, true) => format!("the {side} buffer of rank {rank} cannot be in place"),
        _ => format!("the {side} buffer takes no counts or layouts"),
    })
}

#[cold]
fn make_unequal_blocks_error(side: &str, len: usize, size: usize) -> Error {
    Error::invalid(format!("the {side} buffer's {len} elements do not divide into {size} equal blocks"))
}

#[cold]
fn make_length_error(side: &str, bytes: [usize; 2], element: usize, rank: usize) -> Error {
    let [len, expected] = bytes.map(|bytes| bytes / element);
    Error::invalid(format!(
        "the {side} block of rank {rank} has {len} elements, but its other buffer requires {expected}"
    ))
}

/// Safe Rust cannot pass overlapping buffers, but other languages can.
#[inline(always)]
pub fn check_no_overlap(a: Span, b: Span) -> Result<()> {
    if a.overlaps(b) { Err(make_overlap_error()) } else { Ok(()) }
}

#[cold]
fn make_overlap_error() -> Error {
    Error::invalid("the send and receive buffers overlap; use separate buffers or the in-place form")
}
