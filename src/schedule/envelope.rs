//! Blocks of any length in cells of one length, which ranks can forward without knowing the counts.
//!
//! An envelope has a block's length, and the block itself if that fits.

use crate::Result;
use crate::buffer::{Buffer, BufferView, Span};
use crate::transport::{CallContext, Memory};

pub const ENVELOPE_BYTES: usize = 64;
const HEADER_BYTES: usize = size_of::<usize>();

/// Whether a block of `len` bytes travels in its envelope.
pub fn fits_envelope(len: usize) -> bool {
    len <= ENVELOPE_BYTES - HEADER_BYTES
}

/// Fills `envelope` for `block`.
pub fn pack_envelope(envelope: Span, block: BufferView) {
    envelope.write_usize(block.len());
    if fits_envelope(block.len()) {
        BufferView::from(envelope.part(HEADER_BYTES, block.len())).copy_range(&block, 0, block.len());
    }
}

/// The envelopes of consecutive ranks, and the buffer that their blocks belong in.
pub struct Envelopes {
    pub bytes: Span,
    pub first_sender: usize,
    pub blocks: Buffer,
    pub element: usize,
}

impl Envelopes {
    /// Checks the length of every peer's block, and copies those that are in their envelopes.
    pub(super) fn unpack(&self, call: &CallContext<impl Memory>) -> Result<()> {
        let offsets = (0..self.bytes.len()).step_by(ENVELOPE_BYTES);
        for (sender, offset) in
            (self.first_sender..).zip(offsets).filter(|&(sender, _)| sender != call.group.rank)
        {
            let (envelope, block) =
                (self.bytes.part(offset, ENVELOPE_BYTES), self.blocks.get_block(sender, self.element));
            match envelope.read_usize() {
                len if len != block.len() => return Err(call.make_length_error(sender, len, block.len())),
                len if fits_envelope(len) => block.write(0, envelope.part(HEADER_BYTES, len)),
                _ => {}
            }
        }
        Ok(())
    }
}
