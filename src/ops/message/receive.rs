//! Receiving one message.

use super::topic::Label;
use super::{Envelope, Topic};
use crate::buffer::{BufferView, LocalCopy, Span};
use crate::reduce::DataType;
use crate::topology::truncate_to_elements;
use crate::transport::{GroupInfo, Incoming, Memory, StagingBuffer, StepContext, make_corruption_error};
use crate::{Error, ErrorKind, Result};

/// The result of a finished operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delivery {
    /// The rank that sent a message, or the root of a collective.
    pub source: usize,
    /// A message's length in bytes.
    pub len: usize,
    /// For [`ReceiveTarget::Borrow`]: the staging buffer that holds it, which the receiver must acknowledge.
    pub borrowed: Option<StagingBuffer>,
    /// Its tag, if that is a user's.
    pub tag: Option<u32>,
}

impl Delivery {
    /// A message of `len` bytes from `source` that is not borrowed.
    #[inline(always)]
    pub fn new(source: usize, len: usize, topic: Topic) -> Self {
        Self { source, len, borrowed: None, tag: topic.tag() }
    }

    /// The same for a message with a valid `label`.
    #[inline(always)]
    pub fn from_label(label: Label, len: usize) -> Self {
        Self::new(label.get_source().unwrap_or(0), len, label.get_topic())
    }

    /// The result of a finished collective.
    #[inline(always)]
    pub fn from_root(root: usize) -> Self {
        Self { source: root, ..Self::default() }
    }
}

/// What a receive does with its message.
#[derive(Clone, Copy)]
pub enum ReceiveTarget {
    /// Copies it to the start of a buffer.
    Into(BufferView),
    /// Leaves it in shared memory, or puts it there.
    Borrow,
    /// Only reports it, and leaves it for a later receive.
    Probe,
}

pub struct Receive {
    target: ReceiveTarget,
    /// The message must be whole elements of this size.
    element_size: usize,
    pub topic: Topic,
    /// `None` until a receive from any rank is matched.
    pub source: Option<usize>,
    /// Set once it is matched. An error means that the message does not fit, and stays queued for another receive.
    outcome: Option<Result<Delivery>>,
    /// The payload that is still arriving.
    pub incoming: Option<Incoming>,
}

impl Receive {
    #[inline(always)]
    pub fn new(target: ReceiveTarget, element_size: usize, source: Option<usize>, topic: Topic) -> Self {
        Self { target, element_size, topic, source, outcome: None, incoming: None }
    }

    /// The label of the messages that it waits for, unless one has matched it.
    #[inline]
    pub fn get_awaited_label(&self) -> Option<Label> {
        self.outcome.is_none().then(|| self.topic.label(self.source))
    }

    /// The most bytes that it takes.
    #[inline]
    pub fn get_capacity(&self) -> usize {
        if let ReceiveTarget::Into(into) = self.target { into.len() } else { usize::MAX }
    }

    /// Matches the receive with `envelope`. Returns whether that consumes the message.
    #[inline]
    pub fn accept(
        &mut self,
        context: &mut StepContext<impl Memory>,
        envelope: &mut Envelope,
    ) -> Result<bool> {
        let (memory, group, descriptor) = (context.memory, context.group, envelope.descriptor);
        let source = envelope.label.get_source().filter(|&source| source < group.size());
        let source = *self.source.insert(source.ok_or_else(|| make_corruption_error(group.rank))?);
        let mut delivery = Delivery::new(source, descriptor.len, envelope.label.get_topic());
        let check = self.check_message(envelope, source, group.rank);
        if check.is_err() || matches!(self.target, ReceiveTarget::Probe) {
            self.outcome = Some(check.map(|()| delivery));
            return Ok(false);
        }
        descriptor.map(context, source)?;
        if matches!(self.target, ReceiveTarget::Borrow) && descriptor.is_borrowable() {
            delivery.borrowed = Some(descriptor.staging_buffer);
        } else if let ReceiveTarget::Borrow = self.target {
            let copy = *delivery.borrowed.insert(allocate_view_buffer(context, descriptor.len)?);
            self.target = ReceiveTarget::Into(
                memory.get_writable_span(copy.get_payload_offset(), descriptor.len).into(),
            );
        }
        match (self.target, envelope.get_inline_bytes(memory)) {
            (ReceiveTarget::Into(into), Some(bytes)) => into.write(0, bytes),
            _ => self.incoming.insert(Incoming::new(source, descriptor)).confirm_match(context),
        }
        self.outcome = Some(Ok(delivery));
        Ok(true)
    }

    /// Copies `bytes` to the buffer if their message matches and needs no further handling. Returns whether it did.
    #[inline(always)]
    pub fn accept_inline(&self, group: &GroupInfo, label: Label, element_code: u64, bytes: Span) -> bool {
        let ReceiveTarget::Into(into) = self.target else { return false };
        let is_accepted = label.list_receive_labels().contains(&self.topic.label(self.source))
            && label.get_source().is_some_and(|source| source < group.size())
            && self.has_matching_type(element_code, bytes.len())
            && self.can_hold(bytes.len());
        if is_accepted {
            into.write(0, bytes);
        }
        is_accepted
    }

    /// Advances a matched receive. Returns its outcome once it has finished.
    #[inline]
    pub fn poll(&mut self, context: &mut StepContext<impl Memory>) -> Result<Option<Result<Delivery>>> {
        let Some(incoming) = &mut self.incoming else { return Ok(self.outcome.clone()) };
        let local = &mut LocalCopy::default();
        let is_finished = match &self.target {
            ReceiveTarget::Into(into) => incoming.receive_into(context, into, usize::MAX, local)?,
            _ => incoming.poll_available_bytes(context.memory, usize::MAX) == incoming.descriptor.len,
        };
        Ok(if is_finished { self.outcome.clone() } else { None })
    }

    #[inline(always)]
    fn has_matching_type(&self, element_code: u64, len: usize) -> bool {
        let codes = [element_code, self.topic.element_code()];
        DataType::codes_match(codes[0], codes[1]) || codes.contains(&DataType::U8.code()) || len == 0
    }

    #[inline(always)]
    fn can_hold(&self, len: usize) -> bool {
        len <= self.get_capacity() && truncate_to_elements(len, self.element_size) == len
    }

    #[inline(always)]
    fn check_message(&self, envelope: &Envelope, source: usize, rank: usize) -> Result<()> {
        let (len, codes) = (envelope.descriptor.len, [envelope.element_code, self.topic.element_code()]);
        if !self.has_matching_type(envelope.element_code, len) {
            return Err(make_type_error([source, rank], envelope.label.get_topic(), codes));
        }
        if !self.can_hold(len) {
            return Err(self.make_length_error(source, envelope.label.get_topic(), len));
        }
        Ok(())
    }

    #[cold]
    fn make_length_error(&self, source: usize, topic: Topic, len: usize) -> Error {
        let (capacity, size) = (self.get_capacity(), self.element_size);
        let (kind, reason) = match len > capacity {
            true => (ErrorKind::Truncated, format!("but the buffer has only {capacity} bytes")),
            false => {
                (ErrorKind::InvalidArgument, format!("which is not a multiple of the element size {size}"))
            }
        };
        let message = format!("the message from rank {source} with {topic} has {len} bytes, {reason}");
        Error::naming(kind, [source], message)
    }
}

#[cold]
fn make_type_error([source, rank]: [usize; 2], topic: Topic, codes: [u64; 2]) -> Error {
    let name_type =
        |code| DataType::from_code(code).map_or("an unknown type".into(), |known| known.to_string());
    let [sent, expected] = codes.map(name_type);
    let ranks = if source == rank { vec![rank] } else { vec![source.min(rank), source.max(rank)] };
    let message = format!(
        "the message from rank {source} with {topic} holds {sent}, but rank {rank} expects {expected}"
    );
    Error::naming(ErrorKind::Mismatch, ranks, message)
}

/// Allocates a staging buffer for a view's own copy of a message. One ack frees it.
fn allocate_view_buffer(context: &StepContext<impl Memory>, len: usize) -> Result<StagingBuffer> {
    let mut pool = context.memory.lock_pool();
    let staging_buffer = pool.allocate(context, len)?;
    pool.enable_reader_discard(context.memory, staging_buffer, len, 1);
    staging_buffer.release(context.memory, 1);
    Ok(staging_buffer)
}
